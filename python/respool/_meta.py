"""meta_init and to_meta."""

import functools
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from respool import _loader
from respool._api import _name
from respool._reach import Reach
from respool._slots import Role, dressed_as, is_plain, slots_of

_Target = TypeVar("_Target", bound=nn.Module | Tensor)


class _MetaCopies:
    """Makes meta tensors that share storages as their originals do. It keeps no original alive."""

    def __init__(self) -> None:
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]
        self._storages = weakref.WeakKeyDictionary()
        self._parameters = WeakIdKeyDictionary()

    def has_originals(self) -> bool:
        return bool(self._storages)

    def has_storage_of(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def tensor(self, original: Tensor) -> Tensor:
        storage = original.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
        with torch.inference_mode(original.is_inference()):
            copy = torch.empty(0, dtype=original.dtype, device="meta")
            return copy.set_(self._storages[storage], original.storage_offset(), original.shape, original.stride())

    def parameter(self, original: nn.Parameter) -> Tensor:
        if original not in self._parameters:
            self._parameters[original] = dressed_as(original, self.tensor(original))
        found: Tensor = self._parameters[original]
        return found


class _Building:
    """What the outermost meta_init of a thread has seen."""

    def __init__(self) -> None:
        self.copies = _MetaCopies()
        self.modules = WeakIdKeyDictionary()  # that were given a parameter or a submodule

    def warn_of_originals(self) -> None:
        """A constructor may have kept a parameter as it was before it was registered, or a view of that."""
        if not self.copies.has_originals():
            return
        reach = Reach(("model", module) for module in self.modules)
        parameters = (p for found in reach.modules for p in found.module.parameters(recurse=False))
        lent = {parameter.untyped_storage() for parameter in parameters if is_plain(parameter)}  # by another model
        originals = (tensor for tensor in reach.tensors if is_plain(tensor) and self.copies.has_storage_of(tensor))
        if any(tensor.untyped_storage() not in lent for tensor in originals):
            warnings.warn(
                "respool.meta_init: besides a parameter, the model keeps the tensor that it was made from, which "
                "loading will not reach. If the model uses that, build it as usual and free it with respool.to_meta.",
                stacklevel=4,
            )


class _Thread(threading.local):
    building: _Building | None = None  # inside meta_init


_thread = _Thread()


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    # The parameter is replaced and not changed: it may belong to another model as well.
    if _thread.building is None or not is_plain(parameter) or parameter.is_meta:
        return None
    _thread.building.modules[module] = None
    return _thread.building.copies.parameter(parameter)


def _on_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if _thread.building is not None:
        _thread.building.modules[module] = None


@functools.cache
def _watch_registrations() -> None:
    # For good: taking a hook out would break the loop of another thread that is calling it.
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


@contextmanager
def meta_init() -> Iterator[None]:
    """Modules that this thread builds get their parameters on the meta device, and real buffers.

    So building takes neither memory nor time, and the tables that no checkpoint holds are still computed.
    """
    _watch_registrations()
    outer = _thread.building
    building = _thread.building = outer or _Building()
    try:
        yield
    finally:
        _thread.building = outer
    if outer is None:
        building.warn_of_originals()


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
        raise TypeError(f"respool.to_meta takes a torch.nn.Module, a parameter or a tensor, not {_name(target)}")

    copies = _MetaCopies()
    parts = {id(part): part for name, tensor in moving for part in _parts_with_values(name, tensor)}
    rebinds = [(part, copies.tensor(part)) for part in parts.values() if part.layout == torch.strided]
    # Any other view would keep the storage alive.
    views = {id(view): view for view in following if id(view) not in parts and copies.has_storage_of(view)}
    rebinds += [(view, copies.tensor(view)) for view in views.values()]
    commit = _loader.load().commit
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
