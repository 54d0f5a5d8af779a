from respool._common.precisions import PRECISIONS
from respool._loader.load import engine


def test_the_precisions_are_numbered_as_in_the_engine():
    numbers = {name: int(value) for name, value in engine().kernels.Precision.__members__.items()}
    assert numbers == {name: number for number, name in enumerate(PRECISIONS)}
