"""The places in which objects keep state. Each has fields, and remembers what they held when it was first seen."""

import array
import contextvars
import ctypes
import enum
import functools
import gc
import io
import operator
import pickle
import queue
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from respool._model import reach
from respool._model.reach import UNSET, is_a

Fields = dict[Any, Any]

ORDER = object()  # a field of each table: the order of its keys

_LARGEST_COPIED_ARRAY = 256 << 20
_C_DATA = ctypes.Array.__mro__[1]


class Origin(enum.Enum):
    """By which way a place was first reached."""

    ARGUMENT = enum.auto()
    PROGRAM = enum.auto()
    LIBRARY = enum.auto()  # the globals or the classes of an installed package


class Place:
    """Has one field, whose key is None. Without `write` a change can be noticed and not undone."""

    origin = Origin.PROGRAM
    is_generator = False
    is_setting = False
    is_memory = False  # which other tensors and arrays can view too
    is_born = False  # one of the profile's calls made its object

    def __init__(
        self,
        name: str,
        owner: object,
        read: Callable[[], Any],
        write: Callable[[Any], object] | None,
        same: Callable[[Any, Any], bool] = operator.is_,
    ) -> None:
        self.name, self.owner, self.same = name, owner, same
        self._read, self._write = read, write
        self._saved = read()

    @property
    def problem(self) -> str | None:
        """What a change that cannot be undone amounts to."""
        if self._write:
            return None
        verb = "advances the" if reach.is_iterator(self.owner) else "changes the"
        return f"{verb} {type(self.owner).__name__} `{self.name}`"

    @property
    def holds_objects(self) -> bool:
        """Whether its values are the program's own objects, and not copies."""
        return self.same in (operator.is_, _same_members, _same_entry)

    def saved(self, key: object) -> Any:
        return self._saved

    def save_again(self) -> None:
        self._saved = self._read()

    def changes(self) -> Fields:
        value = self._read()
        return {} if self.same(self._saved, value) else {None: value}

    def write(self, fields: Fields) -> None:
        if self._write:
            self._write(fields[None])

    def title(self, key: object) -> str:
        return self.name


class Table(Place):
    """A dict, or the attributes of an object, a class or a Python module. Each key is a field of its own."""

    def __init__(self, name: str, owner: object, read: Callable[[], Any], holds_attributes: bool) -> None:
        self.holds_attributes, self._table = holds_attributes, read
        super().__init__(name, owner, self._items, self.write, _same_entry)
        self._values = dict(self._saved)

    def saved(self, key: object) -> Any:
        return _Keys(self._values) if key is ORDER else self._values.get(key, UNSET)

    def changes(self) -> Fields:
        items = self._items()
        if len(items) == len(self._saved) and all(
            a[0] is b[0] and a[1] is b[1] for a, b in zip(items, self._saved, strict=True)
        ):
            return {}
        now = dict(items)
        fields = {key: value for key, value in items if self._values.get(key, UNSET) is not value}
        fields |= {key: UNSET for key in self._values if key not in now}
        # Only a dict's order is state. A key that is put back would come last.
        if not self.holds_attributes and not _same_members(list(now)[: len(self._values)], list(self._values)):
            fields[ORDER] = _Keys(now)
        return fields

    def write(self, fields: Fields) -> None:
        if is_a(self.owner, type):
            return self._write_class(fields)
        table = self._table()
        base = reach.dict_base(table)
        for key, value in fields.items():
            if key is ORDER:
                continue
            if value is not UNSET:
                base.__setitem__(table, key, value)
            elif dict.__contains__(table, key):
                base.__delitem__(table, key)
        for key in fields.get(ORDER, ()):
            if dict.__contains__(table, key):
                base.move_to_end(table, key) if base is not dict else dict.__setitem__(table, key, dict.pop(table, key))

    def title(self, key: object) -> str:
        return key if self.holds_attributes and isinstance(key, str) else self.name

    def _items(self) -> list[tuple[Any, Any]]:
        table = self._table()
        return [] if table is None else reach.items_of(table)

    def _write_class(self, fields: Fields) -> None:
        kind: Any = self.owner
        for key, value in fields.items():
            if value is not UNSET:
                type.__setattr__(kind, key, value)
            elif key in vars(kind):
                type.__delattr__(kind, key)


class _Keys(list[object]):
    pass


def places_of(name: str, value: Any, attributes_of: Callable[[Any], Any]) -> Iterator[Place]:
    """All but the memory and the layout of a tensor."""
    if is_a(value, dict):
        yield Table(name, value, lambda: value, holds_attributes=False)
    elif is_a(value, reach.SEQUENCES):
        yield Place(name, value, lambda: reach.members_of(value), functools.partial(_refill, value), _same_members)
    elif type(value) is types.FunctionType:
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield _slot(variable, reach.CELL_CONTENTS, cell)
    elif generator := _generator(name, value):
        generator.is_generator = True
        yield generator
        return
    elif place := _native(name, value):
        yield place
    if not reach.has_state(value):
        return
    if type(value).__dictoffset__ or attributes_of(value) is not None:
        yield Table(name, value, lambda: attributes_of(value), holds_attributes=True)
    yield from (_slot(slot.__name__, slot, value) for slot in reach.slots_of(type(value)))  # type: ignore[arg-type]
    if type(value) is not types.FunctionType:
        yield Place(name, value, lambda: type(value), lambda kind: vars(object)["__class__"].__set__(value, kind))


def default_generators() -> Iterator[tuple[str, object]]:
    """Each with the package whose functions draw from it."""
    yield from (("torch", generator) for generator in (torch.default_generator, *torch.cuda.default_generators))
    yield "random", random.getstate.__self__  # type: ignore[attr-defined]
    if numpy_random := sys.modules.get("numpy.random"):
        yield "numpy", numpy_random.mtrand._rand


def _slot(name: str, slot: Any, owner: object) -> Place:
    def write(value: object) -> None:
        if value is not UNSET:
            slot.__set__(owner, value)
        elif reach.read_slot(slot, owner) is not UNSET:
            slot.__delete__(owner)

    return Place(name, owner, lambda: reach.read_slot(slot, owner), write)


def _generator(name: str, value: Any) -> Place | None:
    if is_a(value, torch.Generator):
        return Place(name, value, value.get_state, value.set_state, torch.equal)
    if is_a(value, random.Random) and not is_a(value, random.SystemRandom):
        return Place(name, value, value.getstate, value.setstate, operator.eq)
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and is_a(value, numpy_random.RandomState):
        return Place(name, value, lambda: value.get_state(legacy=False), value.set_state, _same_pickle)
    if numpy_random and is_a(value, (numpy_random.Generator, numpy_random.BitGenerator)):
        bits = getattr(value, "bit_generator", value)
        return Place(name, value, lambda: bits.state, functools.partial(setattr, bits, "state"), _same_pickle)
    return None


def _native(name: str, value: Any) -> Place | None:
    """State that an object keeps in C."""
    numpy = sys.modules.get("numpy")
    if numpy and is_a(value, numpy.ndarray) and not is_a(value, numpy.memmap) and value.flags.writeable:
        return _array(name, value, numpy)
    if is_a(value, (bytearray, array.array)):
        return Place(name, value, lambda: value[:], functools.partial(value.__setitem__, slice(None)), _same_bytes)
    if is_a(value, _C_DATA):
        address = ctypes.addressof(value)
        return Place(
            name, value, lambda: bytes(value), lambda data: ctypes.memmove(address, data, len(data)), operator.eq
        )
    if is_a(value, contextvars.ContextVar):
        can_be_reset = value.get(UNSET) is not UNSET  # only the token of its first `set` takes a value away
        return Place(name, value, lambda: value.get(UNSET), value.set if can_be_reset else None)
    if is_a(value, (io.BytesIO, io.StringIO)) and not value.closed:
        return Place(name, value, lambda: _contents_of(value), functools.partial(_set_contents, value), _same_if_open)
    if is_a(value, (io.BufferedReader, io.TextIOWrapper, io.FileIO)) and _position_in(value) is not None:
        return Place(name, value, lambda: _position_in(value), value.seek, _same_if_open)
    if is_a(value, (queue.Queue, queue.SimpleQueue)):
        return Place(name, value, value.qsize, None, operator.le)  # what is put there has left, like a line of a log
    if reach.is_iterator(value):
        return Place(
            name, value, lambda: _progress_of(value), None, lambda a, b: a[0] == b[0] and _same_members(a[1], b[1])
        )
    return None


def _array(name: str, value: Any, numpy: Any) -> Place:
    plain = numpy.ndarray.view(value, numpy.ndarray)
    if plain.nbytes > _LARGEST_COPIED_ARRAY and not plain.dtype.hasobject:
        place = Place(name, value, lambda: zlib.crc32(plain.ravel("K").view("B")), None, operator.eq)
    else:
        place = Place(name, value, plain.copy, functools.partial(numpy.copyto, plain), _same_bytes)
    place.is_memory = True
    return place


def _position_in(file: Any) -> int | None:
    try:
        return None if file.writable() else int(file.tell())
    except (OSError, ValueError):
        return None


def _contents_of(stream: Any) -> tuple[Any, int] | None:
    return None if stream.closed else (stream.getvalue(), stream.tell())


def _set_contents(stream: Any, saved: tuple[Any, int]) -> None:
    contents, position = saved
    if stream.getvalue() != contents:
        stream.seek(0)
        stream.write(contents)
        stream.truncate()
    stream.seek(position)


def _same_if_open(saved: object, now: object) -> bool:
    return now is None or saved == now


def _progress_of(iterator: Any) -> tuple[object, list[object]]:
    """No interface gives an iterator's position, but it cannot move without a change in its own bytes or referents."""
    if type(iterator) is types.GeneratorType:
        frame = iterator.gi_frame
        return frame and frame.f_lasti, gc.get_referents(iterator)
    kind = next(base for base in type(iterator).__mro__ if "__next__" in vars(base))
    header = object.__basicsize__
    return ctypes.string_at(id(iterator) + header, kind.__basicsize__ - header), gc.get_referents(iterator)


def _refill(sequence: Any, members: list[object]) -> None:
    base: Any = next(kind for kind in reach.SEQUENCES if is_a(sequence, kind))
    base.clear(sequence)
    (base.update if base is set else base.extend)(sequence, members)


def _same_members(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _same_entry(a: object, b: object) -> bool:
    return a is b or (type(a) is _Keys and type(b) is _Keys and _same_members(a, b))


def _same_bytes(a: Any, b: Any) -> bool:
    return bool(a.tobytes() == b.tobytes()) if hasattr(a, "tobytes") else bool(a == b)


def _same_pickle(a: object, b: object) -> bool:
    return pickle.dumps(a) == pickle.dumps(b)
