import gc

import pytest

from respool._accelerate import budget


@pytest.fixture(autouse=True)
def _slow_link(monkeypatch):
    """On the CPU each upload is late, and its destination holds NaNs until then."""
    monkeypatch.setattr(budget, "testing", budget.TestSettings(upload_delay=50, reads_driver=False, seals_cpu=True))
    yield
    gc.collect(1)


@pytest.fixture
def unsealed(_slow_link):
    """The CPU as users have it. In other tests it stands in for a GPU, and for weights that are in a file."""
    budget.testing.seals_cpu = False


@pytest.fixture(params=["sealed", "unsealed"])
def either_way(request, _slow_link):
    budget.testing.seals_cpu = request.param == "sealed"
