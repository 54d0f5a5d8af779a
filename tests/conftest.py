import gc
import os

import pytest
import torch

from respool._accelerate import budget
from respool._accelerate.api import _keys

# A call then waits for its plan, so tests can count calls. Those of the background thread ask for it.
os.environ.setdefault("RESPOOL_BACKGROUND", "0")


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def slow_link(monkeypatch):
    """For budgets. On the CPU each upload is late, and its destination holds NaNs until then. On a GPU, what other
    processes take does not count."""
    monkeypatch.setattr(budget, "testing", budget.TestSettings(upload_delay=50, reads_driver=False, seals_cpu=True))
    yield
    gc.collect(1)


@pytest.fixture(autouse=True)
def _inference_defaults():
    """Every test starts seeded, without grad and without the keys of other tests."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    _keys.clear()
