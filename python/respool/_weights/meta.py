"""meta_init and to_meta."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from respool._common.arguments import name_of
from respool._loader.load import load
from respool._model.tensor_slots import Role, dressed_as, is_plain, slots_of
from respool._weights import originals
from respool._weights.meta_ops import MetaCopies, MixedOps

_Target = TypeVar("_Target", bound=nn.Module | Tensor)


class _Building:
    """What the outermost meta_init of a thread has seen."""

    def __init__(self) -> None:
        self.copies = MetaCopies()
        self.ops = MixedOps(self.copies)
        self.modules = WeakIdKeyDictionary()  # that were given a parameter, a buffer or a submodule

    def settle(self) -> None:
        children = {id(child) for module in self.modules for child in module.children()}
        with torch._C.DisableTorchFunction():
            for model in [module for module in self.modules if id(module) not in children]:
                slots = [slot for slot in slots_of(model, unrelated=True) if is_plain(slot.tensor)]
                if unknown := [slot.tensor for slot in slots if self.ops.is_overwritten(slot.tensor)]:
                    load().commit([(tensor, self.copies.tensor(tensor)) for tensor in unknown], [])
                originals.settle(model, slots, self.copies)


def originals_in(model: nn.Module) -> list[originals.Original]:
    if _thread.building is not None:
        _thread.building.settle()
    return originals.of(model)


class _Thread(threading.local):
    building: _Building | None = None  # inside meta_init


_thread = _Thread()


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    # The parameter is replaced and not changed: it may belong to another model as well.
    if _thread.building is None:
        return None
    _thread.building.modules[module] = None
    with torch._C.DisableTorchFunction():
        if not is_plain(parameter) or parameter.is_meta:
            return None
        copy = _thread.building.copies.parameter(parameter)
    originals.note(module, name, parameter, copy)
    return copy


def _on_part(module: nn.Module, name: str, part: nn.Module | Tensor | None) -> None:
    if _thread.building is not None:
        _thread.building.modules[module] = None


@functools.cache
def _watch_registrations() -> None:
    # For good: taking a hook out would break the loop of another thread that is calling it.
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    nn.modules.module.register_module_buffer_registration_hook(_on_part)
    nn.modules.module.register_module_module_registration_hook(_on_part)


@contextmanager
def meta_init() -> Iterator[None]:
    """Modules that this thread builds get their parameters on the meta device, and real buffers.

    So building takes neither memory nor time, and the tables that no checkpoint holds are still computed.
    """
    _watch_registrations()
    outer = _thread.building
    building = _thread.building = outer or _Building()
    try:
        with building.ops if outer is None else nullcontext():
            yield
    finally:
        _thread.building = outer
        if outer is None:
            building.settle()
    if outer is None:
        building.ops.refuse_lost_writes()


def to_meta(target: _Target, *, keep_buffers: bool = False) -> _Target:
    """Moves a module, a parameter or a tensor to the meta device in place, which frees its memory. Returns it.

    Ties, strides, `requires_grad` and attributes stay. With `keep_buffers`, a module keeps the values of its buffers,
    as under `meta_init`, so that `load_weights` can bring it back.
    """
    moving: list[tuple[str, Tensor]]
    if isinstance(target, Tensor):
        moving, following = [("it", target)], []
    elif isinstance(target, nn.Module):
        slots = slots_of(target)
        moving = [(s.name, s.tensor) for s in slots if s.is_parameter or not (keep_buffers or s.role == Role.ATTRIBUTE)]
        following = [slot.tensor for slot in slots if is_plain(slot.tensor)]
    else:
        raise TypeError(f"respool.to_meta takes a torch.nn.Module, a parameter or a tensor, not {name_of(target)}")

    copies = MetaCopies()
    parts = {id(part): part for name, tensor in moving for part in _parts_with_values(name, tensor)}
    rebinds = [(part, copies.tensor(part)) for part in parts.values() if part.layout == torch.strided]
    # Any other view would keep the storage alive.
    views = {id(view): view for view in following if id(view) not in parts and copies.has_storage_of(view)}
    rebinds += [(view, copies.tensor(view)) for view in views.values()]
    commit = load().commit
    for part in parts.values():
        if part.is_sparse:
            torch.utils.swap_tensors(part, dressed_as(part, part.detach().to("meta")))
    commit(rebinds, [])
    return target


def _parts_with_values(name: str, tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and those that it wraps if it is a subclass such as torchao's."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, attribute), Tensor):
                yield from _parts_with_values(name, inner)
    elif not is_plain(tensor) and not tensor.is_sparse:
        raise TypeError(f"respool.to_meta: {name} is a {tensor.type()} ({type(tensor).__name__}), with no meta form")
    yield tensor
