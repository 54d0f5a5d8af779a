import gc

import pytest

from respool import _budget


@pytest.fixture(autouse=True)
def _slow_link(monkeypatch):
    """On the CPU each upload is late, and its destination holds NaNs until then (W1)."""
    monkeypatch.setattr(_budget, "testing", _budget.TestSettings(upload_delay=50, reads_driver=False))
    yield
    gc.collect(1)
