import pytest
from torch.utils._device import _device_constructors

from tests.support.factories import installed


@pytest.fixture(autouse=True)
def _nothing_stays_installed():
    _device_constructors.cache_clear()  # it may have been filled while transformers had replaced a factory
    before = installed()
    yield
    assert installed() == before
