"""Every place in a model that holds a tensor."""

import gc
import logging
import types
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, cast

import torch
from torch import Tensor, nn

_SCALARS = frozenset((bool, int, float, str, bytes, type(None)))
# These lead out of a model, to the rest of the program.
_BORDERS = (nn.Module, type, types.ModuleType, types.FrameType, types.CodeType, logging.Logger)
ORIGINALS = "_respool_originals"  # the attribute in which `_originals` keeps its records
# An RNN keeps `_flat_weights` up to date by itself.
_TORCHS_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights", "_compiled_call_impl", ORIGINALS}
_TORCHS_ATTRIBUTES -= {"_forward_hooks", "_forward_pre_hooks"}
_HOOK_FIELDS = ("name", "_tensor_name")  # where torch's hooks keep the name of the attribute that they set


class Role(IntEnum):
    """As in src/weights/assignment.h."""

    STATE = 0
    OPTIONAL_STATE = 1
    UNSAVED = 2
    ATTRIBUTE = 3


@dataclass(slots=True)
class Slot:
    name: str
    tensor: Tensor
    role: Role
    table: dict[str, Any] | None = None  # where it is kept, under `key`; None for a part of a tensor, or in a container
    key: str = ""
    can_untie: bool = False
    is_parameter: bool = False
    is_read: bool = True  # these four as in src/weights/assignment.h
    is_needed: bool = True
    is_aliased: bool = False
    is_tile: bool = False
    stands_for: Tensor | None = None  # the model's own tensor, if that is to get the dtype of this meta one

    @property
    def own(self) -> Tensor:
        return self.tensor if self.stands_for is None else self.stands_for


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and strides describe it fully."""
    return not (
        tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or nn.parameter.is_lazy(tensor)
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def dressed_as(original: Tensor, contents: Tensor) -> Tensor:
    """A new tensor with the class, the attributes and the `requires_grad` of `original`."""
    # A subclass's own constructor may take anything.
    tensor = Tensor._make_subclass(type(original), contents, original.requires_grad)
    vars(tensor).update(vars(original))
    return tensor


def view_on(storage: torch.UntypedStorage, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The view that `like` is of its own storage, but of this one."""
    with torch.inference_mode(like.is_inference()):
        view = torch.empty(0, dtype=dtype or like.dtype, device=storage.device)
        return view.set_(storage, like.storage_offset(), like.shape, like.stride())


def slots_of(model: nn.Module, *, unrelated: bool = False) -> list[Slot]:
    """Under each of their names, in the order of a state dict.

    Those inside containers, closures and other objects come last. Of them only views of the others and meta ones count,
    unless the `unrelated` are wanted too.
    """
    modules = list(model.named_modules(remove_duplicate=False))
    paths = Counter(id(module) for _, module in modules)
    slots, contained = [], []
    seen: dict[int, object] = {}
    for path, module in modules:
        for table, key, tensor, role in _held_by(module, seen):
            name, can_untie = f"{path}.{key}" if path else key, paths[id(module)] == 1
            if table is None:
                contained.append(Slot(name, tensor, role))
            else:
                slots.append(Slot(name, tensor, role, table, key, can_untie, table is module._parameters))
    if unrelated:
        return slots + contained
    # A module that is not registered may be loaded by itself, so its own meta tensors do not count.
    unregistered = list(_in_unregistered_modules(model, set(paths), seen))
    if not contained and not unregistered:
        return slots
    known = {id(slot.tensor) for slot in slots}
    storages = {slot.tensor.untyped_storage() for slot in slots if is_plain(slot.tensor)}
    bound = [slot for slot in contained if slot.tensor.is_meta or slot.tensor.untyped_storage() in storages]
    bound += [slot for slot in unregistered if slot.tensor.untyped_storage() in storages]
    return slots + [slot for slot in bound if id(slot.tensor) not in known]


def by_storage(slots: list[Slot]) -> dict[torch.UntypedStorage, list[Slot]]:
    sharing: dict[torch.UntypedStorage, list[Slot]] = {}
    for slot in slots:
        sharing.setdefault(slot.tensor.untyped_storage(), []).append(slot)
    return sharing


def _in_unregistered_modules(model: nn.Module, visited: set[int], seen: dict[int, object]) -> Iterator[Slot]:
    """The tensors of the modules among the `seen` objects, such as one in a plain list, but not of a parent."""
    while found := [held for key, held in seen.items() if key not in visited and issubclass(type(held), nn.Module)]:
        for outer in cast(list[nn.Module], found):
            visited.add(id(outer))
            if "_modules" not in vars(outer) or any(module is model for module in outer.modules()):
                continue
            for path, module in outer.named_modules(prefix=f"<{type(outer).__name__}>"):
                for _, key, tensor, _ in _held_by(module, seen):
                    if is_plain(tensor):
                        yield Slot(f"{path}.{key}", tensor, Role.ATTRIBUTE)


def _held_by(module: nn.Module, seen: dict[int, object]) -> Iterator[tuple[dict[str, Any] | None, str, Tensor, Role]]:
    table: dict[str, Any]
    holders: list[tuple[str, object]] = []
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is not None:
                yield table, key, tensor, Role.UNSAVED if key in module._non_persistent_buffers_set else Role.STATE
                holders += _parts_of(key, tensor)
    table = vars(module)
    for key in [key for key in table if key not in _TORCHS_ATTRIBUTES and type(table[key]) not in _SCALARS]:
        if not issubclass(type(value := table[key]), Tensor):
            holders.append((key, value))
        elif is_plain(value) and not _is_remade(module, key):
            yield table, key, value, Role.ATTRIBUTE
    for name, holder in holders:  # which grows
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if issubclass(type(holder), Tensor) and is_plain(view := cast(Tensor, holder)):
            yield None, name, view, Role.ATTRIBUTE
        holders += _parts_of(name, holder)


def _parts_of(name: str, holder: Any) -> list[tuple[str, object]]:
    """What an object refers to. It runs none of the object's code, and makes no `__dict__`, which a guard would see."""
    kind = type(holder)
    if issubclass(kind, Tensor):
        return [(name, part) for part in gc.get_referents(holder) if type(part) is dict and part and is_plain(holder)]
    if issubclass(kind, _BORDERS) or str(kind.__module__).startswith("respool."):
        return []
    if kind is types.FunctionType:
        return [(name, part) for part in (holder.__closure__, holder.__defaults__, holder.__kwdefaults__) if part]
    if issubclass(kind, dict):
        items = list(dict.items(holder))
    elif kind in (list, tuple):
        items = list(enumerate(holder))
    else:
        items = [(None, part) for part in gc.get_referents(holder)]
    named = ((key, part) for key, part in items if gc.is_tracked(part))  # all else holds no tensor
    return [(f"{name}.{key}" if type(key) in (str, int) else name, part) for key, part in named]


def _is_remade(module: nn.Module, key: str) -> bool:
    """The hooks of weight_norm, spectral_norm and pruning make their attribute anew before each call."""
    hooks = module._forward_pre_hooks.values()
    return any(getattr(hook, field, None) == key for hook in hooks for field in _HOOK_FIELDS)
