"""The Python state that a call can reach, saved so that it can be put back. The engine keeps the tensors' values."""

import contextlib
import dis
import functools
import operator
import os
import random
import site
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from respool._entries import SLOT

_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType, torch.dtype, torch.device)
_SEQUENCES = (list, deque, set)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_UNSET = object()


class FoundModule(NamedTuple):
    name: str  # of the variable, attribute or key that first led to it
    module: nn.Module
    is_held: bool  # by another module


class SavedState:
    """Follows attributes, containers and closures from the roots, and the globals that the root functions name.

    The forward hooks that the program itself defines count as root functions.
    """

    def __init__(self, roots: Iterable[tuple[str, object]]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[FoundModule] = []
        self.others: list[object] = []
        self._undos: list[Callable[[], bool]] = []  # each tells whether it found a change
        self._needed: set[int] = set()  # the indices of those that ever did
        seen: dict[int, object] = {}
        queue = deque((name, root, True, False) for name, root in roots)
        while queue:
            name, value, is_root, is_held = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, nn.Module):
                self.modules.append(FoundModule(name, value, is_held))
                is_root, is_held = False, True
            # What a function or a method is made of is as much the caller's as it is itself.
            is_root = is_root and callable(value)
            parts = self._save(name, value, is_root)
            queue.extend((key, part, is_root, is_held) for key, part in parts if not isinstance(part, _ATOMS))

    def restore(self) -> None:
        self._needed.update(index for index, undo in enumerate(self._undos) if undo())

    def restore_usual(self) -> None:
        """Only what an earlier `restore` has found changed, which is far quicker."""
        for index in sorted(self._needed):
            self._undos[index]()

    def _save(self, name: str, value: Any, is_root: bool) -> Iterator[tuple[str, object]]:
        if isinstance(value, _ATOMS):
            return
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return  # asking for its `__dict__` would make one, which its model's guards would see
        if isinstance(value, torch.Generator):
            self._undos.append(functools.partial(_restore_generator, value, value.get_state()))
        elif isinstance(value, dict):
            saved = _items(value)
            self._undos.append(functools.partial(_restore_dict, value, saved))
            yield from ((key if isinstance(key, str) else name, item) for key, item in saved)
        elif isinstance(value, (tuple, frozenset, *_SEQUENCES)):
            if isinstance(value, _SEQUENCES):
                self._undos.append(functools.partial(_restore_sequence, value, list(value)))
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
        elif isinstance(value, types.FunctionType):
            yield from self._save_function(value, is_root or (name in _HOOK_TABLES and _is_programs(value.__code__)))
        elif isinstance(value, types.MethodType):
            yield from ((name, value.__self__), (name, value.__func__))
        elif isinstance(value, functools.partial):
            yield from ((name, value.func), (name, value.args), (name, value.keywords))
        else:
            self.others.append(value)
        # Loggers, threads and queues are not the model's state.
        if (
            str(type(value).__module__).partition(".")[0] not in sys.stdlib_module_names
            or type(value) is types.SimpleNamespace
        ):
            yield from self._save_attributes(name, value)

    def _save_attributes(self, name: str, value: object) -> Iterator[tuple[str, object]]:
        with contextlib.suppress(AttributeError):
            yield name, object.__getattribute__(value, "__dict__")
        for slot in _slots_of(type(value)):  # type: ignore[arg-type]
            yield slot.__name__, self._save_slot(slot, value)

    def _save_function(self, function: types.FunctionType, is_root: bool) -> Iterator[tuple[str, object]]:
        contents = vars(types.CellType)["cell_contents"]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield name, self._save_slot(contents, cell)
        yield "argument", function.__defaults__
        for name in _names_in(function.__code__) if is_root else ():
            value = function.__globals__.get(name)
            if not isinstance(value, types.FunctionType) or value.__globals__ is function.__globals__:
                yield name, value

    def _save_slot(self, slot: Any, owner: object) -> object:
        saved = _read_slot(slot, owner)
        self._undos.append(functools.partial(_restore_slot, slot, owner, saved))
        return saved


def save_generators() -> Callable[[], None]:
    """Returns what puts back the default generators of torch, Python and NumPy."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    undos = [functools.partial(generator.set_state, generator.get_state()) for generator in generators]
    undos.append(functools.partial(random.setstate, random.getstate()))  # type: ignore[arg-type]
    if numpy_random := sys.modules.get("numpy.random"):
        undos.append(functools.partial(numpy_random.set_state, numpy_random.get_state(legacy=False)))

    def restore() -> None:
        for undo in undos:
            undo()

    return restore


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    ours = [os.path.dirname(file) for file in (torch.__file__, __file__)]
    folders = (*ours, *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return ("<frozen", *(folder + os.sep for folder in folders))


def _is_programs(code: types.CodeType) -> bool:
    return not code.co_filename.startswith(_library_folders())


@functools.lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[Any]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in classes for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def _read_slot(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):
        return _UNSET


def _restore_generator(generator: torch.Generator, saved: torch.Tensor) -> bool:
    generator.set_state(saved)
    return True


def _restore_slot(slot: Any, owner: object, saved: object) -> bool:
    if _read_slot(slot, owner) is saved:
        return False
    slot.__delete__(owner) if saved is _UNSET else slot.__set__(owner, saved)
    return True


def _dict_base(value: dict[Any, Any]) -> Any:
    """A subclass may forbid changes, as transformers' outputs do."""
    return OrderedDict if isinstance(value, OrderedDict) else dict


def _items(value: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Without a module's entry, which is the profile's to manage."""
    return [item for item in _dict_base(value).items(value) if item[0] is not SLOT] if dict.__len__(value) else []


def _restore_dict(value: dict[Any, Any], saved: list[tuple[Any, Any]]) -> bool:
    now = _items(value)
    if len(now) == len(saved) and all(a[0] is b[0] and a[1] is b[1] for a, b in zip(now, saved, strict=True)):
        return False
    base = _dict_base(value)
    entry = [item for item in base.items(value) if item[0] is SLOT]
    base.clear(value)
    for key, item in saved + entry:
        base.__setitem__(value, key, item)
    return True


def _restore_sequence(value: Any, saved: list[object]) -> bool:
    if len(value) == len(saved) and all(map(operator.is_, value, saved)):
        return False
    base: Any = next(kind for kind in _SEQUENCES if isinstance(value, kind))
    base.clear(value)
    (base.update if base is set else base.extend)(value, saved)
    return True
