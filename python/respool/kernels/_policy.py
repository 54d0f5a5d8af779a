"""policy and register."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from respool._common.arguments import check_choice
from respool._common.precisions import PRECISIONS
from respool.kernels import _catalog, _dispatch
from respool.kernels._catalog import KERNELS
from respool.kernels._checks import FLOATS
from respool.kernels._implementation import Implementation

Precision = Literal["exact", "strict", "fast"]
_Function = TypeVar("_Function", bound=Callable[..., Tensor])


@contextlib.contextmanager
def policy(precision: Precision | None = None, families: Sequence[str] | None = None) -> Iterator[None]:
    """On this thread, for a while: the precision that named kernels must meet, and the families to try, in order.

    What is not given stays as it is. `pytorch` takes the calls that no listed family can.
    """
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    if families is not None and (isinstance(families, str) or not families):
        raise ValueError(f"families must be a list of one or more names, not {families!r}")
    order = []
    for family in families or ():
        check_choice("a family", family, tuple(_catalog.families))
        order.append(_catalog.families.index(family))
    if not (engine := _dispatch.engine()):
        yield
        return
    outer = engine.get_policy()
    engine.set_policy(outer[0] if precision is None else PRECISIONS.index(precision), order or outer[1])
    try:
        yield
    finally:
        engine.set_policy(*outer)


def register(
    name: str,
    function: _Function,
    /,
    *,
    family: str,
    precision: Precision,
    dtypes: Iterable[torch.dtype] | None = None,
    capability: tuple[int, int] | None = None,
    hip: bool = False,
    approximate_on: Iterable[tuple[int, int]] = (),
    supports: Callable[..., bool] | None = None,
) -> _Function:
    """Adds an implementation of a named kernel, for the rest of the process. Returns `function`.

    `function` and `supports` get the arguments of torch.ops.respool.NAME by position. `function` returns a new tensor
    and changes no argument. `supports` says, from shapes, strides and numbers alone, whether it takes the call.
    `capability` is its lowest CUDA compute capability; with one, it is not offered on the CPU. On the capabilities in
    `approximate_on` it counts as `fast`.
    """
    kernels = {kernel.name: kernel for kernel in KERNELS}
    check_choice("name", name, tuple(kernels))
    check_choice("precision", precision, PRECISIONS)
    if not isinstance(family, str) or family in ("", "native", "pytorch"):
        raise ValueError(f"family must be a name other than 'native' and 'pytorch', not {family!r}")
    if not callable(function) or not (supports is None or callable(supports)):
        raise TypeError(f"respool.kernels.register takes functions, not {function!r} with supports={supports!r}")
    types = FLOATS if dtypes is None else (dtypes,) if isinstance(dtypes, torch.dtype) else tuple(dtypes)
    if not types or any(dtype not in FLOATS for dtype in types):
        raise ValueError(f"dtypes must be one or more of {FLOATS}, not {dtypes!r}")
    floor = None if capability is None else _capability(capability)
    rounding = tuple(map(_capability, approximate_on))
    _dispatch.add(Implementation(kernels[name], function, family, precision, types, floor, hip, rounding, supports))
    return function


def _capability(value: Any) -> tuple[int, int]:
    match value:
        case (int(major), int(minor)) if 0 <= major < 100 and 0 <= minor < 10:
            return major, minor
    raise ValueError(f"a compute capability is a pair such as (8, 0), not {value!r}")
