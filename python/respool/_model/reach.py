"""What Python objects lead to, found without running their code."""

import contextlib
import dis
import functools
import gc
import os
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from respool._common.paths import PACKAGE_ROOT
from respool._model.entries import SLOT

Part = tuple[str, object]  # with the name of the variable, attribute or key that leads to it

UNSET: Any = object()
SEQUENCES = (list, deque, set)
AUTOGRAD_FIELDS = ("grad", "_backward_hooks")
CELL_CONTENTS = vars(types.CellType)["cell_contents"]

_ATOMS = (str, bytes, int, float, type(None), types.ModuleType, types.CodeType, torch.dtype, torch.device)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# The standard library's other objects, such as loggers, threads and queues, are not a model's state.
_CONTAINER_MODULES = {"types", "argparse", "collections", "weakref", "_weakrefset", "functools", "contextlib"}
_OUR_HOLDERS = {"AcceleratedFunction", "_LabelledObject"}
_CACHE = type(functools.cache(print))


class FoundModule(NamedTuple):
    name: str  # of the variable, attribute or key that first led to it
    module: nn.Module
    is_held: bool  # by another module


class Reach:
    """Follows attributes, containers and closures from the roots, and the globals that the root functions name.

    The forward hooks that the program itself defines count as root functions.
    """

    def __init__(self, roots: Iterable[Part]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[FoundModule] = []
        self.others: list[object] = []
        seen: dict[int, object] = {}
        queue = deque((name, root, True, False) for name, root in roots)
        while queue:
            name, value, is_root, is_held = queue.popleft()
            if id(value) in seen or is_a(value, (type, *_ATOMS)):
                continue
            seen[id(value)] = value
            if is_a(value, torch.Tensor):
                self.tensors.append(value)  # type: ignore[arg-type]
                continue
            if is_a(value, nn.Module):
                self.modules.append(FoundModule(name, value, is_held))  # type: ignore[arg-type]
                is_root, is_held = False, True
            else:
                self.others.append(value)
            # What a function or a method is made of is as much the caller's as it is itself.
            is_root = is_root and callable(value)
            parts = list(_parts_of(name, value))
            if has_state(value):
                with contextlib.suppress(AttributeError):
                    parts.append((name, object.__getattribute__(value, "__dict__")))
            if type(value) is types.FunctionType and (
                is_root or (name in _HOOK_TABLES and is_programs(value.__code__))
            ):
                parts += _named_globals(value)
            queue.extend((key, part, is_root, is_held) for key, part in parts)


class Walk:
    """Follows all that can hold state: also classes, the attributes of tensors, caches and iterators."""

    def __init__(self, attributes_of: Callable[[object], dict[str, Any] | None]) -> None:
        self.seen: dict[int, object] = {}
        self._attributes_of = attributes_of

    def onward(self, roots: Iterable[Part]) -> Iterator[Part]:
        """Each object that it has not met before. It does not enter classes and Python modules."""
        queue = deque(roots)
        while queue:
            name, value = queue.popleft()
            if id(value) in self.seen or (is_a(value, _ATOMS) and not is_a(value, types.ModuleType)):
                continue
            if is_namespace(value):
                continue
            self.seen[id(value)] = value
            yield name, value
            if is_a(value, (type, types.ModuleType)):
                continue
            queue.append((name, type(value)))
            queue.extend(_parts_of(name, value))
            queue.extend(hidden_parts_of(name, value))
            if has_state(value) and (attributes := self.attributes_of(value)):
                self.seen[id(attributes)] = attributes
                queue.extend(_entries_of(name, attributes))

    def attributes_of(self, value: Any) -> dict[str, Any] | None:
        return vars(value) if is_a(value, threading.local) else self._attributes_of(value)


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance` it asks no proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def is_cache(value: object) -> bool:
    return type(value) is _CACHE


def is_iterator(value: object) -> bool:
    """True for an iterator whose position is kept in C. Files are left out."""
    return _is_iterator_type(type(value))  # type: ignore[arg-type]


def is_namespace(value: object) -> bool:
    """The globals of a module, which are followed only by the names that code uses."""
    return type(value) is dict and "__builtins__" in value and "__name__" in value


def package_of(value: Any) -> str:
    """Of a class, a function or a Python module."""
    name = vars(value).get("__name__") if is_a(value, types.ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def is_foundation(package: str) -> bool:
    """What the foundation packages keep for themselves, such as "CUDA is initialised", must never be put back."""
    return package in sys.stdlib_module_names or package in ("torch", "numpy", "respool")


def has_state(value: object) -> bool:
    """Whether the object's attributes are the program's to change."""
    kind = type(value)
    package = package_of(kind)
    if package == "respool":
        return kind.__name__ in _OUR_HOLDERS
    is_holder = kind is types.FunctionType or kind is threading.local or package in _CONTAINER_MODULES
    return is_holder or package not in sys.stdlib_module_names


def is_programs(code: types.CodeType) -> bool:
    return not is_library_file(code.co_filename)


def is_library_file(path: str) -> bool:
    """An environment may be laid over another, as by `uv run --with`, whose packages `site` does not list."""
    return path.startswith(_library_folders()) or f"{os.sep}site-packages{os.sep}" in path


def items_of(table: Any) -> list[tuple[Any, Any]]:
    """Without a module's entry, which is the profile's to manage."""
    base = dict_base(table)
    return [item for item in list(base.items(table)) if item[0] is not SLOT] if dict.__len__(table) else []


def dict_base(table: dict[Any, Any]) -> Any:
    """A subclass may forbid changes, as transformers' outputs do."""
    return OrderedDict if is_a(table, OrderedDict) else dict


def members_of(sequence: Any) -> list[object]:
    base: Any = next(kind for kind in (tuple, frozenset, *SEQUENCES) if is_a(sequence, kind))
    return list(base.__iter__(sequence))


@functools.lru_cache(maxsize=256)
def slots_of(kind: type) -> list[Any]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in classes for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def read_slot(slot: Any, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):
        return UNSET


def read_autograd_field(tensor: Any, field: str) -> object:
    """Only a leaf's autograd fields outlast the graph that it is in."""
    with torch._C.DisableTorchFunction():
        return getattr(torch._C.TensorBase, field).__get__(tensor) if tensor.is_leaf else None


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals that the code or a function inside it reads."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def hidden_parts_of(name: str, value: Any) -> Iterator[Part]:
    if is_cache(value) or is_iterator(value):
        for part in gc.get_referents(value):
            # A cache's own table is tied to its list of links.
            yield from _entries_of(name, part) if is_cache(value) and type(part) is dict else [(name, part)]
    elif is_a(value, torch.Tensor):
        yield from ((f"{name}.{field}", read_autograd_field(value, field)) for field in AUTOGRAD_FIELDS)
    elif is_a(value, (staticmethod, classmethod)):
        yield name, value.__func__
    elif is_a(value, property):
        yield from ((name, value.fget), (name, value.fset))
    elif is_a(value, (types.BuiltinFunctionType, types.MethodWrapperType)):
        yield name, value.__self__
    elif is_a(value, weakref.ref):
        yield name, weakref.ref.__call__(value)
    elif is_a(value, (memoryview, types.MappingProxyType)):
        yield from ((name, part) for part in gc.get_referents(value))


def _parts_of(name: str, value: Any) -> Iterator[Part]:
    if is_a(value, dict):
        yield from _entries_of(name, value)
    elif is_a(value, (tuple, frozenset, *SEQUENCES)):
        members = enumerate(members_of(value))
        yield from ((f"{name}.{index}", member) for index, member in members if not is_a(member, _ATOMS))
    elif type(value) is types.FunctionType:
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield variable, read_slot(CELL_CONTENTS, cell)
        yield from (("argument", value.__defaults__), ("argument", value.__kwdefaults__))
    elif type(value) is types.MethodType:
        yield from ((name, value.__self__), (name, value.__func__))
    elif is_a(value, functools.partial):
        yield from ((name, value.func), (name, value.args), (name, value.keywords))
    if has_state(value):
        yield from ((slot.__name__, read_slot(slot, value)) for slot in slots_of(type(value)))  # type: ignore[arg-type]


def _entries_of(name: str, table: dict[Any, Any]) -> Iterator[Part]:
    return ((key if type(key) is str else name, item) for key, item in items_of(table))


def _named_globals(function: types.FunctionType) -> Iterator[Part]:
    for name in names_in(function.__code__):
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType) or value.__globals__ is function.__globals__:
            yield name, value


@functools.lru_cache(maxsize=256)
def _is_iterator_type(kind: type) -> bool:
    members = [vars(base) for base in kind.__mro__]
    step = next((each["__next__"] for each in members if "__next__" in each), None)
    return (
        type(step) is types.WrapperDescriptorType
        and not any("readable" in each for each in members)
        and (kind not in weakref.ProxyTypes)
    )


@functools.cache
def _library_folders() -> tuple[str, ...]:
    ours = [os.path.dirname(torch.__file__), PACKAGE_ROOT]
    folders = (*ours, *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return ("<frozen", *(folder + os.sep for folder in folders))
