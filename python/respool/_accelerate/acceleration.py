"""Acceleration: for a model that other code uses too."""

from typing import Any

from torch import nn

from respool._accelerate import methods
from respool._accelerate.api import accelerate
from respool._common.arguments import name_of
from respool._model import entries


class Acceleration:
    """Accelerates a module only inside `with` blocks, and keeps its plans from one block to the next.

    Between blocks the module has no trace of respool. A block does nothing to a module that is accelerated already, in
    whole or in part, so blocks nest. Deleting the object frees the plans.
    """

    def __init__(self, model: nn.Module, *, background: bool | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"respool.Acceleration takes a torch.nn.Module, not {name_of(model)}")
        self._model = model
        self._background = background
        self._entries: list[Any] = []  # the root's first
        self._has_installed: list[bool] = []  # for each open block

    def __enter__(self) -> None:
        is_free = not any(map(entries.entry_of, self._model.modules()))
        if is_free and self._are_entries_current():
            for entry in self._entries:
                vars(entry.module)[entries.SLOT] = entry
            entries.accelerated.add(self._model)
        elif is_free:
            accelerate(self._model, background=self._background)
            methods.remove(self._model)  # their wrappers stand in classes, where a new one would fail every guard
            self._entries = self._installed_entries()
        self._has_installed.append(is_free)

    def __exit__(self, *error: object) -> None:
        if not self._has_installed.pop():
            return
        earlier, self._entries = self._entries, self._installed_entries()
        # A submodule may have been taken out of the model meanwhile.
        for module in (*self._model.modules(), *(entry.module for entry in earlier if entry.module is not None)):
            entries.remove_own(module)
        entries.accelerated.discard(self._model)

    def _installed_entries(self) -> list[Any]:
        return [entry for module in self._model.modules() if (entry := entries.entry_of(module)) is not None]

    def _are_entries_current(self) -> bool:
        """False once a submodule has been replaced, or given another call of its own, as by `Module.compile`."""
        modules = {id(module) for module in self._model.modules()}
        return bool(self._entries) and all(
            id(entry.module) in modules and vars(entry.module).get(entries.SLOT) is entry.inner
            for entry in self._entries
        )
