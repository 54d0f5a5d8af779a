"""Stands in for Triton's `JITFunction.run` while a call is recorded, and makes each launch an operator's call.

So a launch is a step like any other operator that is vouched for. Its kernel gives the arguments back to Triton, which
picks the code for each size as it does in eager.
"""

import dataclasses
import threading
from typing import Any

import torch
from torch import Tensor

from respool._accelerate.triton_writes import written_parameters

_TENSOR, _NUMBER = object(), object()  # in a form, for what the operator is given
_library = torch.library.Library("respool_steps", "FRAGMENT")
_library.define("triton_launch(int form, int[] grid, Tensor(a!)[] written, Tensor[] read, Scalar[] numbers) -> ()")
_operator = torch.ops.respool_steps.triton_launch.default
_calls: Any = None  # the engine's module of that name
_last = threading.local()


@dataclasses.dataclass(frozen=True, eq=False)
class _Form:
    """A kernel with the names and kinds of its arguments, and the values of those that are no tensors or numbers."""

    kernel: Any
    arguments: dict[str, object]
    written: frozenset[str]


_forms: list[_Form] = []
_newest: dict[object, int] = {}  # the index of each kernel's and arguments' form
_writes: dict[Any, frozenset[str] | None] = {}  # by compiled kernel


def install(engine: Any) -> None:
    global _calls
    if _calls is None:
        _calls = engine.calls
        engine.stand_in_for("triton.runtime.jit", "JITFunction", "run", _run)


def _original(kernel: Any, /, **arguments: Any) -> Any:
    return _run.__wrapped__(kernel, **arguments)  # type: ignore[attr-defined]


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    names = kernel.arg_names
    given = dict(zip(names, args, strict=False)) | kwargs
    is_usual = not warmup and not kernel.pre_run_hooks and len(given) == len(args) + len(kwargs)
    # The function keeps the numbers out of the engine's sight, which would pin them.
    found = _calls.unwatched(lambda: _find_form(kernel, given)) if is_usual and _calls.is_taking_ops() else None
    if found is None:
        return _run.__wrapped__(kernel, *args, grid=grid, warmup=warmup, **kwargs)  # type: ignore[attr-defined]
    index, written, read, numbers, defaults = found
    if callable(grid):
        grid = grid({name: given[name] if name in given else defaults[name] for name in names})
    _operator(index, list(grid), *([given[name] for name in kind] for kind in (written, read, numbers)))
    return _calls.unwatched(lambda: getattr(_last, "compiled", None))


def _kind_of(value: object) -> object:
    """Raises TypeError for what a form cannot hold."""
    import triton  # type: ignore[import-untyped,import-not-found,unused-ignore]

    if type(value) in (Tensor, torch.nn.Parameter):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise TypeError("autograd would see the operator")
        return _TENSOR
    if type(value) in (bool, float) or (type(value) is int and isinstance(value, int) and -(2**63) <= value < 2**63):
        return _NUMBER
    if value is None or isinstance(value, str | triton.language.dtype | triton.JITFunction):
        return value
    raise TypeError(f"{type(value)} is no argument of an operator's")


def _names(form: _Form) -> tuple[list[str], list[str], list[str]]:
    """Of the tensors that it writes, the other tensors, and the numbers."""
    tensors = [name for name, kind in form.arguments.items() if kind is _TENSOR]
    return (
        [name for name in tensors if name in form.written],
        [name for name in tensors if name not in form.written],
        [name for name, kind in form.arguments.items() if kind is _NUMBER],
    )


def _find_form(kernel: Any, given: dict[str, Any]) -> tuple[Any, ...] | None:
    """A mock run repeats a recording, and its numbers are not for Triton."""
    try:
        kinds = {name: _kind_of(value) for name, value in given.items()}
        key = (kernel, *kinds.items())
        known = _newest.get(key)
        if not _calls.is_mock():
            written = _written_by(_original(kernel, grid=None, warmup=True, **given))
            if written is None:
                return None
            if known is None or not written <= _forms[known].written:
                form = _Form(kernel, kinds, written if known is None else written | _forms[known].written)
                _forms.append(form)
                _newest[key] = _forms.index(form)
        index = _newest[key]
    except Exception:  # Triton's own launch follows, and raises what it would have
        return None
    defaults = {name: parameter.default for name, parameter in kernel.signature.parameters.items()}
    return index, *_names(_forms[index]), defaults


def _written_by(compiled: Any) -> frozenset[str] | None:
    """The arguments that compiled code may store through. None if it may reach other memory, or print."""
    if compiled not in _writes:
        names = [name for name, kind in compiled.src.signature.items() if kind != "constexpr"]
        positions = written_parameters(compiled.asm["ttir"])
        written = (names[position] for position in positions or ())
        pointers = frozenset(name for name in written if compiled.src.signature[name].startswith("*"))
        _writes[compiled] = None if positions is None else pointers
    return _writes[compiled]


def _launch(index: int, grid: list[int], *lists: list[Any]) -> None:
    form = _forms[index]
    given = dict(form.arguments)
    for names, values in zip(_names(form), lists, strict=True):
        given.update(zip(names, values, strict=True))
    # Triton compiles anew for some numbers, and that code may write more. Python then takes the call.
    written = _written_by(_original(form.kernel, grid=None, warmup=True, **given))
    if written is None or not written <= form.written:
        raise RuntimeError(f"the Triton kernel {form.kernel.__name__} writes other arguments than when it was recorded")
    _last.compiled = _original(form.kernel, grid=tuple(grid), warmup=False, **given)


_library.impl("triton_launch", _launch, "CompositeExplicitAutograd")
