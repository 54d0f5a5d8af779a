import pytest

from respool.kernels import _dispatch


@pytest.fixture(autouse=True)
def _no_plans():
    """Plans that other tests made and hardly ran would make this test's wait for more calls."""
    _dispatch.engine().forget_plans()
