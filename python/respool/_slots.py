"""Every place in a model that holds a tensor."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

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
    table: dict[str, Any] | None = None  # where it is kept, under `key`; None for a part of another slot's tensor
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
    """Under each of their names, in the order of a state dict."""
    modules = list(model.named_modules(remove_duplicate=False))
    paths = Counter(id(module) for _, module in modules)
    return [
        Slot(f"{path}.{key}" if path else key, tensor, role, table, key, paths[id(m)] == 1, table is m._parameters)
        for path, m in modules
        for table, key, tensor, role in _held_by(m)
    ]


def _held_by(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor, Role]]:
    table: dict[str, Any]
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is not None:
                yield table, key, tensor, Role.UNSAVED if key in module._non_persistent_buffers_set else Role.STATE
    for key, value in vars(module).items():
        if issubclass(type(value), Tensor) and is_plain(value) and not _is_remade(module, key):
            yield vars(module), key, value, Role.ATTRIBUTE


def _is_remade(module: nn.Module, key: str) -> bool:
    """The hooks of weight_norm, spectral_norm and pruning make their attribute anew before each call."""
    hooks = module._forward_pre_hooks.values()
    return any(getattr(hook, field, None) == key for hook in hooks for field in _HOOK_FIELDS)
