"""Stands in for the methods of process groups in a recording, and makes each blocking collective an operator's call.

Torch's own operators for these hold objects, and do not declare what they write.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

_MODULE = "torch._C._distributed_c10d"
# Each writes its first argument, and takes its options last.
_METHODS = (
    *("allreduce", "broadcast", "allgather"),
    *("_allgather_base", "_reduce_scatter_base", "alltoall_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),  # those three, as newer versions name them
)
_OPTIONS = ("reduceOp", "rootRank", "rootTensor", "timeout", "asyncOp")

_library = torch.library.Library("respool_steps", "FRAGMENT")
_library.define("collective(int form, Tensor(a!)[] written, Tensor[] read) -> ()")
_operator = torch.ops.respool_steps.collective.default
_calls: Any = None  # the engine's module of that name
_last = threading.local()


class _Finished:
    """The work of a collective that has been waited for. Gloo repeats a part of some for each wait."""

    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self, timeout: object = None) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        _calls.refuse("it uses the work of a collective")
        return getattr(self._work, name)


class _Form(NamedTuple):
    """A call without its tensors."""

    group: weakref.ref[Any]
    method: str
    structure: TreeSpec
    leaves: tuple[int | None, ...]  # None for a tensor
    options_type: type
    options: tuple[tuple[str, object], ...]


_forms: list[_Form] = []
_indices: dict[_Form, int] = {}


def install(engine: Any) -> None:
    global _calls
    if _calls is None:
        _calls = engine.calls
        for name in _METHODS:
            engine.stand_in_for(_MODULE, "ProcessGroup", name, _stand_in(name))


def _stand_in(name: str) -> Callable[..., Any]:
    def method(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = (
            _calls.unwatched(lambda: _find_form(group, name, args)) if _calls.is_taking_ops() and not kwargs else None
        )
        if found is None:
            return method.__wrapped__(group, *args, **kwargs)  # type: ignore[attr-defined]
        _calls.unwatched(lambda: setattr(_last, "work", None))
        _operator(*found)
        return _calls.unwatched(_take_work)

    return method


def _take_work() -> _Finished | None:
    work = vars(_last).pop("work")
    return None if work is None else _Finished(work)


def _is_plain(leaf: object) -> bool:
    if type(leaf) in (Tensor, torch.nn.Parameter) and isinstance(leaf, Tensor):
        return not (leaf.requires_grad and torch.is_grad_enabled())
    return type(leaf) is int


def _find_form(group: Any, method: str, arguments: tuple[Any, ...]) -> tuple[int, list[Tensor], list[Tensor]] | None:
    if len(arguments) < 2 or getattr(arguments[-1], "asyncOp", True):
        return None
    if getattr(arguments[-1], "config", None) is not None:  # any object that a back end takes
        return None
    options = {name: getattr(arguments[-1], name) for name in _OPTIONS if hasattr(arguments[-1], name)}
    if "reduceOp" in options:
        options["reduceOp"] = options["reduceOp"].op
        if options["reduceOp"].name == "PREMUL_SUM":  # which has a factor too
            return None
    leaves, structure = tree_flatten(arguments[:-1])
    if not all(map(_is_plain, leaves)):
        return None
    numbers = tuple(None if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    form = _Form(weakref.ref(group), method, structure, numbers, type(arguments[-1]), tuple(options.items()))
    if form not in _indices:
        _forms.append(form)
        _indices[form] = _forms.index(form)
    tensors, written = [leaf for leaf in leaves if isinstance(leaf, Tensor)], len(tree_leaves(arguments[0]))
    return _indices[form], tensors[:written], tensors[written:]


def _communicate(index: int, written: list[Tensor], read: list[Tensor]) -> None:
    form, tensors = _forms[index], iter(written + read)
    arguments = tree_unflatten([next(tensors) if leaf is None else leaf for leaf in form.leaves], form.structure)
    options = form.options_type()
    for name, value in form.options:
        setattr(options, name, value)
    work = getattr(form.group(), form.method)(*arguments, options)
    if work is not None:
        work.wait()
    if hasattr(_last, "work"):  # the stand-in asks for it
        _last.work = work


_library.impl("collective", _communicate, "CompositeExplicitAutograd")
