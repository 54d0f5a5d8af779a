"""The model's own code for loading: hooks, and overrides of `_load_from_state_dict` and `load_state_dict`."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from respool._loader.load import load
from respool._model.tensor_slots import Role, Slot, by_storage, view_on
from respool._weights import conventions

# What the engine does by itself. The norms only add or drop counters and statistics that old checkpoints differ in.
_PLAIN = {
    "torch.nn.modules.module.Module.load_state_dict",
    "torch.nn.modules.module.Module._load_from_state_dict",
    "torch.nn.modules.batchnorm._NormBase._load_from_state_dict",
    "torch.nn.modules.instancenorm._InstanceNorm._load_from_state_dict",
}
_WEIGHT_NORMS_HOOK = "torch.nn.utils.parametrizations.weight_norm.<locals>._weight_norm_compat_hook"
_TORCHS_REFUSAL = "Error(s) in loading state_dict"
_WRAPPERS = ("module.", "_orig_mod.")


class Outcome(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


class LoadHooks:
    """A module whose code sees the state dict is loaded through it, with all below. The engine reads the rest."""

    def __init__(self, model: nn.Module, slots: list[Slot]) -> None:
        self._model = model
        self._library = conventions.library_of(model)
        self._overrides_all = self._is_custom(model.load_state_dict)
        self._by_prefix = {_prefix(path): module for path, module in model.named_modules(remove_duplicate=False)}
        before = [""] if self._overrides_all else [p for p, m in self._by_prefix.items() if self._sees_state(m)]
        self._after = [prefix for prefix, module in self._by_prefix.items() if module._load_state_dict_post_hooks]
        self.exist = bool(before or self._after)
        self._prefixes = (*before, *self._tied_across(before + self._after, slots)) if self.exist else ()
        self.see_all_keys = "" in before
        self._modules = [module for prefix, module in self._by_prefix.items() if prefix.startswith(self._prefixes)]

    def _sees_state(self, module: nn.Module) -> bool:
        hooks = list(module._load_state_dict_pre_hooks.values())
        if hooks and list(getattr(module._modules.get("parametrizations"), "_modules", ())) == ["weight"]:
            hooks = [hook for hook in hooks if _full_name(hook) != _WEIGHT_NORMS_HOOK]  # the engine knows `weight_g`
        return any(map(self._is_custom, (module._load_from_state_dict, *hooks)))

    def _tied_across(self, hooked: list[str], slots: list[Slot]) -> Iterator[str]:
        """The owners of tensors that torch loads both within a hooked module and outside it, so that order matters."""
        for group in by_storage([s for s in slots if s.role < Role.UNSAVED and s.table is not None]).values():
            names = [slot.name for slot in group]
            if len(names) > 1 and any(len({name.startswith(prefix) for name in names}) > 1 for prefix in hooked):
                yield from map(self._owner_of, names)

    def _owner_of(self, key: str) -> str:
        """The prefix of the innermost module that a key leads to."""
        while (prefix := _prefix(key := key.rpartition(".")[0])) not in self._by_prefix:
            pass
        return prefix

    def _is_custom(self, function: object) -> bool:
        name = _full_name(function)
        # from_pretrained does not run its library's hooks, and has rules for names in their place.
        return name not in _PLAIN and name.partition(".")[0] != self._library

    def defer(self, slots: list[Slot]) -> None:
        """Tells the engine what to leave to the hooks, and not to miss what they may yet fill."""
        if not self.exist:
            return
        tables = {id(table) for module in self._modules for table in (module._parameters, module._buffers)}
        for slot in slots:
            slot.is_read &= not (slot.name.startswith(self._prefixes) or id(slot.table) in tables)
        storages = {slot.tensor.untyped_storage() for slot in slots if not slot.is_read and slot.role < Role.UNSAVED}
        for slot in slots:
            is_hooked = slot.tensor.untyped_storage() in storages
            slot.is_needed &= slot.role < Role.UNSAVED and not is_hooked and not self._after
            slot.is_read &= not (is_hooked and slot.table is None)  # a part, such as one expert

    def keys_for(self, stored: list[str], renamed: dict[str, str]) -> dict[str, str]:
        """By stored name, the key under which the hooks get a tensor."""
        keys = [renamed.get(name, name) for name in stored] if self._prefixes else []
        wrappers = [wrapper for wrapper in _WRAPPERS if wrapper[:-1] not in self._model._modules]
        while keys and (shared := [w for w in wrappers if all(key.startswith(w) for key in keys)]):
            keys = [key.removeprefix(shared[0]) for key in keys]
        return {name: key for name, key in zip(stored, keys, strict=False) if key.startswith(self._prefixes)}

    def run(self, state: dict[str, Tensor], rest: Outcome, strict: bool, prepare: Callable[[Tensor], None]) -> Outcome:
        """Calls `prepare` with each tensor just before torch copies values into it.

        `rest` is the engine's outcome. The hooks learn of each of its keys when torch would have come to it.
        """
        outcome, key = Outcome([], [], []), object()
        direct: defaultdict[str, Outcome] = defaultdict(lambda: Outcome([], [], []))
        for index, names in enumerate(rest):
            for name in names:
                direct[self._owner_of(name)][index].append(name)
        tables: list[Any] = [module._load_state_dict_pre_hooks for module in self._modules]
        try:
            for table, module in zip(tables, self._modules, strict=True):
                table[key] = functools.partial(_announce, prepare, module)
            if self._overrides_all:
                self._call_override(state, strict, outcome)
            else:
                self._load(self._model, state, "", direct, outcome)
        finally:
            for table in tables:
                table.pop(key, None)
        return outcome

    def _call_override(self, state: dict[str, Tensor], strict: bool, outcome: Outcome) -> None:
        try:
            keys = self._model.load_state_dict(state) if strict else self._model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            if not str(error).startswith(_TORCHS_REFUSAL):
                raise
            outcome.errors.append(str(error))
        else:
            outcome.unexpected.extend(getattr(keys, "unexpected_keys", ()))

    def _load(
        self, module: nn.Module, state: dict[str, Tensor], prefix: str, direct: dict[str, Outcome], outcome: Outcome
    ) -> None:
        if prefix.startswith(self._prefixes):
            module._load_from_state_dict(state, prefix, {}, True, *outcome)  # only pickles hold metadata
        if prefix in direct:
            outcome.missing.extend(direct[prefix].missing)
            outcome.unexpected.extend(direct[prefix].unexpected)
        for name, child in module._modules.items():
            if child is not None:
                below = f"{prefix}{name}."
                part = {key: value for key, value in state.items() if key.startswith(below)}
                self._load(child, part, below, direct, outcome)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, _IncompatibleKeys(outcome.missing, outcome.unexpected))


class Filling:
    """Knows which tensors have been given values, and gives meta ones memory when theirs arrive."""

    def __init__(
        self,
        slots: list[Slot],
        unfilled: set[int],
        device: torch.device,
        rebind: Callable[[list[tuple[Tensor, Tensor]]], None],
    ) -> None:
        self._slots, self._device, self._rebind = slots, device, rebind
        self._filled = {id(slot.own) for index, slot in enumerate(slots) if index not in unfilled}
        self._groups = {id(slot.own): (slot, group) for group in by_storage(slots).values() for slot in group}

    def names(self) -> set[str]:
        return {slot.name for slot in self._slots if id(slot.own) in self._filled}

    def prepare(self, tensor: Tensor) -> None:
        if id(tensor) in self._filled or id(tensor) not in self._groups:
            return
        slot, group = self._groups[id(tensor)]
        size = slot.tensor.untyped_storage().nbytes()
        covered = group if slot.tensor.nbytes == size else [other for other in group if other.own is tensor]
        # A part of a meta storage stays there, since the other views would hold junk.
        if slot.tensor.is_meta and len(covered) == len(group):
            storage = torch.UntypedStorage(size, device=self._device)
            self._rebind([(other.own, view_on(storage, other.tensor)) for other in group])
        self._filled.update(id(other.own) for other in covered)


def _full_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _announce(prepare: Callable[[Tensor], None], module: nn.Module, state: Any, prefix: str, *_: object) -> None:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        value = None if name in module._non_persistent_buffers_set else state.get(prefix + name)
        if tensor is not None and isinstance(value, Tensor) and not value.is_meta:
            prepare(tensor)


@contextmanager
def undone_on_error(model: nn.Module, tensors: list[Tensor], replaced: set[int]) -> Iterator[None]:
    """Puts back the modules' attributes, and the tensors' memory and values. The `replaced` ids are not written."""
    owned = (table for m in model.modules() for table in (vars(m), m._parameters, m._buffers, m._modules))
    tables: list[tuple[Any, Any]] = [(table, dict(table)) for table in owned if isinstance(table, dict)]
    before = list({id(tensor): (tensor, tensor.detach()) for tensor in tensors}.values())
    written = [alias for tensor, alias in before if id(tensor) not in replaced and not alias.is_meta]
    values = [(alias, alias.to("cpu", copy=True)) for alias in written if torch._debug_has_internal_overlap(alias) != 1]
    try:
        yield
    except BaseException:
        for table, items in tables:
            table.clear()
            table.update(items)
        load().commit([(tensor, alias) for tensor, alias in before if _place(tensor) != _place(alias)], [])
        with torch.inference_mode():
            for alias, value in values:
                alias.copy_(value)
        raise


def _place(tensor: Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
