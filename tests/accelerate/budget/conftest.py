import pytest

from respool._accelerate import budget


@pytest.fixture(autouse=True)
def _slow_link(slow_link):
    pass


@pytest.fixture
def unsealed(_slow_link):
    """The CPU as users have it. In other tests it stands in for a GPU, and for weights that are in a file."""
    budget.testing.seals_cpu = False


@pytest.fixture(params=["sealed", "unsealed"])
def either_way(request, _slow_link):
    budget.testing.seals_cpu = request.param == "sealed"
