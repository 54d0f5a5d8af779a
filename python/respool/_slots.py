"""Every place in a model that holds a tensor."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS, _DEEPEST_CONTAINER = (list, tuple, dict), 3
_SCALARS = (bool, int, float, str, type(None))
_TORCHS_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights"}  # which an RNN keeps up to date by itself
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


def slots_of(model: nn.Module) -> list[Slot]:
    """Under each of their names, in the order of a state dict.

    Of the tensors in lists, tuples and dicts, which come last, only views of the others and meta ones count.
    """
    modules = list(model.named_modules(remove_duplicate=False))
    paths = Counter(id(module) for _, module in modules)
    slots, contained = [], []
    for path, module in modules:
        for table, key, tensor, role in _held_by(module):
            name, can_untie = f"{path}.{key}" if path else key, paths[id(module)] == 1
            if table is None:
                contained.append(Slot(name, tensor, role))
            else:
                slots.append(Slot(name, tensor, role, table, key, can_untie, table is module._parameters))
    return slots + _bound_up_with(contained, slots) if contained else slots


def _bound_up_with(candidates: list[Slot], slots: list[Slot]) -> list[Slot]:
    known = {id(slot.tensor) for slot in slots}
    storages = {slot.tensor.untyped_storage() for slot in slots if is_plain(slot.tensor)}
    return [
        slot
        for slot in candidates
        if id(slot.tensor) not in known and (slot.tensor.is_meta or slot.tensor.untyped_storage() in storages)
    ]


def _held_by(module: nn.Module) -> Iterator[tuple[dict[str, Any] | None, str, Tensor, Role]]:
    table: dict[str, Any]
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is not None:
                yield table, key, tensor, Role.UNSAVED if key in module._non_persistent_buffers_set else Role.STATE
    table = vars(module)
    for key in [key for key in table if key not in _TORCHS_ATTRIBUTES and type(table[key]) not in _SCALARS]:
        if issubclass(type(value := table[key]), _CONTAINERS):
            yield from ((None, name, tensor, Role.ATTRIBUTE) for name, tensor in _tensors_in(key, value))
        elif issubclass(type(value), Tensor) and is_plain(value) and not _is_remade(module, key):
            yield table, key, value, Role.ATTRIBUTE


def _tensors_in(name: str, container: Any, depth: int = _DEEPEST_CONTAINER) -> Iterator[tuple[str, Tensor]]:
    for key, item in dict.items(container) if isinstance(container, dict) else enumerate(container):
        if issubclass(type(item), _CONTAINERS) and depth > 1:
            yield from _tensors_in(f"{name}.{key}", item, depth - 1)
        elif issubclass(type(item), Tensor) and is_plain(item):
            yield f"{name}.{key}", item


def _is_remade(module: nn.Module, key: str) -> bool:
    """The hooks of weight_norm, spectral_norm and pruning make their attribute anew before each call."""
    hooks = module._forward_pre_hooks.values()
    return any(getattr(hook, field, None) == key for hook in hooks for field in _HOOK_FIELDS)
