"""Runs a call by the implementation that the engine chooses, or by its definition where there is no engine."""

import logging
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from respool._common.holders import take
from respool._common.locks import ForkSafeLock
from respool._common.precisions import PRECISIONS
from respool._loader import load
from respool._loader.load import EngineUnavailable, is_disabled
from respool.kernels._adapters import ADAPTERS
from respool.kernels._catalog import KERNELS, Kernel, families
from respool.kernels._implementation import Implementation

_log = logging.getLogger("respool.kernels")
_lock = ForkSafeLock()

_engine: Any = None  # its `kernels` module; False if there is none
_implementations: list[Implementation] = []  # by the engine's numbers


def engine() -> Any:
    """The engine's part of this package, loaded on first use, or False."""
    global _engine
    if _engine is None:
        with _lock:
            if _engine is None:
                _engine = _attach()
    return _engine


def add(implementation: Implementation) -> None:
    with _lock:
        if implementation.family not in families:
            families.append(implementation.family)
        if engine():
            _add(_engine, implementation)


def call(kernel: Kernel, x: Any, *others: Any, in_place: bool = False) -> Tensor:
    """The entry of the public functions. `x` is a tensor or a holder."""
    compiling = torch.compiler.is_compiling()
    if not isinstance(x, Tensor):
        # A weak reference would see the new values, where it expects the old ones or nothing.
        if not compiling and isinstance(x, list) and engine() and _engine.can_overwrite(x):
            in_place = in_place or not (weakref.getweakrefcount(x[0]) or vars(x[0]) or torch.is_grad_enabled())
        x = unwrap(kernel, x)
    if not compiling:
        return run(kernel, (x, *others), in_place)
    result: Tensor = getattr(torch.ops.respool, kernel.name + "_" if in_place else kernel.name)(x, *others)
    return x if in_place else result


def unwrap(kernel: Kernel, x: Any) -> Tensor:
    tensor = x if isinstance(x, Tensor) else take(x)
    if not isinstance(tensor, Tensor):
        x.append(tensor)
        raise ValueError(f"respool.kernels.{kernel.name}: the holder has a {type(tensor).__name__}, not a tensor")
    return tensor


def run(kernel: Kernel, arguments: tuple[Any, ...], in_place: bool) -> Tensor:
    definition = kernel.definition_in_place if in_place else kernel.definition
    loaded = _engine or engine()
    outcome: Tensor | int | None = loaded.dispatch(kernel.number, in_place, definition, arguments) if loaded else None
    if outcome is None:
        return definition(*arguments)
    if not isinstance(outcome, int):
        return outcome
    # Called from here, so that a model's guards reach the function and what it reads.
    result = _implementations[outcome].run(arguments)
    return Tensor.copy_(arguments[0], result) if in_place else result


def _attach() -> Any:
    if is_disabled():
        return False
    try:
        loaded = load.engine().kernels
    except EngineUnavailable as error:
        warnings.warn(f"respool: named kernels run as plain PyTorch: {error}", RuntimeWarning, stacklevel=2)
        return False
    loaded.set_hooks(_on_choice, _on_problem, _on_trial)
    for adapter in ADAPTERS:
        _add(loaded, adapter)
    return loaded


def _add(loaded: Any, new: Implementation) -> None:
    _implementations.append(new)
    loaded.add_implementation(
        new.kernel.number,
        families.index(new.family),
        len(_implementations) - 1,
        PRECISIONS.index(new.precision),
        new.dtypes,
        None if new.capability is None else 10 * new.capability[0] + new.capability[1],
        new.hip,
        [10 * major + minor for major, minor in new.approximate_on],
    )


def _on_choice(kernel: int, family: int, precision: int) -> None:
    _log.info("%s runs on the %s family (%s)", KERNELS[kernel].name, families[family], PRECISIONS[precision])


def _on_problem(kernel: int, problem: str) -> None:
    _log.warning("%s has no native kernel for these arguments: %s", KERNELS[kernel].name, problem)


def _on_trial(number: int, precision: int, arguments: tuple[Any, ...]) -> bool | None:
    tried, wanted = _implementations[number], PRECISIONS[precision]
    met = tried.trial(wanted, arguments)
    if met is False:
        text = "%s of the %s family is not %s on %s, and is no longer used there under that precision"
        _log.warning(text, tried.kernel.name, tried.family, wanted, arguments[0].device)
    return met
