import pytest

from factories import installed


@pytest.fixture(autouse=True)
def _nothing_stays_installed():
    before = installed()
    yield
    assert installed() == before
