"""Finds the tensors of a model that a budget holds, and moves those that only their own class can move."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from respool._model.tensor_slots import Role, is_plain, slots_of


@dataclass
class Tensors:
    weights: list[Tensor] = field(default_factory=list)  # each is described by a storage and strides
    followers: list[Tensor] = field(default_factory=list)  # plain attributes, which may view a weight


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor itself, or those that it wraps if it is a subclass such as torchao's."""
    if is_plain(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, attribute), Tensor):
                yield from parts_of(inner)


def tensors_of(models: Iterable[nn.Module]) -> Tensors:
    found = Tensors()
    for model in models:
        for slot in slots_of(model):
            (found.followers if slot.role == Role.ATTRIBUTE else found.weights).extend(parts_of(slot.tensor))
    return found


def move_special(model: nn.Module, device: torch.device, arrived: Callable[[list[Tensor]], object]) -> None:
    """Moves, one at a time, what `.to()` may pack anew for the device: quantised weights, and an RNN's."""
    moved: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and any(weight.device != device for weight in module.parameters()):
            arrived(list(module.to(device).parameters()))
    for slot in slots_of(model):
        old = slot.tensor
        is_special = not is_plain(old) or type(old).to is not Tensor.to
        if not is_special or old.device == device or slot.table is None or nn.parameter.is_lazy(old):
            continue
        if id(old) not in moved:
            with torch.no_grad():
                new = old.to(device)
            needs_wrapping = slot.is_parameter and not isinstance(new, nn.Parameter)
            moved[id(old)] = old, nn.Parameter(new, old.requires_grad) if needs_wrapping else new
            arrived(list(parts_of(moved[id(old)][1])))
        slot.table[slot.key] = moved[id(old)][1]
