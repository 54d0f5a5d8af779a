"""Tensors that would be parameters or their views but for `meta_init`, since a constructor kept them as they were.

The records are in an attribute of the module that registered the parameter, so that a copy of the module has its own.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from respool._model.tensor_slots import ORIGINALS, Role, Slot, is_plain
from respool._weights.meta_ops import MetaCopies

Original = tuple[str, Tensor, Tensor]  # its name, itself, and the meta copy that it is to follow


class _Candidate:
    """A parameter that a running constructor may yet keep. In a copy of its module it is an `Original`, or empty."""

    def __init__(self, name: str, parameter: Tensor, copy: Tensor) -> None:
        self._name, self._parameter, self._copy = name, weakref.ref(parameter), copy

    def __reduce__(self) -> tuple[Any, ...]:
        parameter = self._parameter()
        return tuple, (() if parameter is None else (self._name, parameter, self._copy),)


def note(module: nn.Module, name: str, parameter: Tensor, copy: Tensor) -> None:
    vars(module).setdefault(ORIGINALS, []).append(_Candidate(name, parameter, copy))


def settle(model: nn.Module, slots: list[Slot], copies: MetaCopies) -> None:
    """Leaves records of just those that the model holds."""
    saved = {slot.tensor.untyped_storage() for slot in slots if slot.role == Role.STATE}  # loaded by their names
    held = {id(slot.tensor) for slot in slots if slot.tensor.untyped_storage() not in saved}
    found: dict[torch.UntypedStorage, list[Original]] = {}
    for slot in slots:
        if id(slot.tensor) in held and copies.has_storage_of(slot.tensor):
            copy = copies.known_or_new(slot.tensor)
            found.setdefault(copy.untyped_storage(), []).append((slot.name, slot.tensor, copy))
    held_before = {id(slot.tensor) for slot in slots} - {id(each[1]) for group in found.values() for each in group}
    for module in model.modules():
        records = [record for record in _records_of(module) if id(record[1]) in held_before]
        vars(module).pop(ORIGINALS, None)
        storages = (parameter.untyped_storage() for parameter in module.parameters(False) if is_plain(parameter))
        if records := records + [record for storage in storages for record in found.get(storage, ())]:
            vars(module)[ORIGINALS] = records


def of(model: nn.Module) -> list[Original]:
    return [record for module in model.modules() for record in _records_of(module)]


def _records_of(module: nn.Module) -> list[Original]:
    return [record for record in vars(module).get(ORIGINALS, ()) if isinstance(record, tuple) and record]
