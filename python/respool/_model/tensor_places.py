"""A tensor's places: the memory under it, and how it views that."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from respool._loader import load
from respool._model import reach
from respool._model.places import Fields, Place
from respool._model.reach import is_a

_UNREAD = object()  # stands for values that have changed, where there is no need or no room to know how
_CHECKSUM_COLUMNS = 1021


class Memory(Place):
    """A storage. It is copied to the host, or else only has a checksum until an op is about to write it."""

    is_memory = True

    def __init__(self, name: str, tensor: torch.Tensor, copy: torch.Tensor | None) -> None:
        self._alias = _bytes_under(tensor)
        self._checksum = _checksum_of(self._alias) if copy is None else None
        super().__init__(name, tensor, lambda: copy, self.write, _same_values)

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, is_copied: bool) -> "Memory":
        return cls(name, tensor, _bytes_under(tensor).to("cpu", copy=True) if is_copied else None)

    @property
    def problem(self) -> str | None:
        return None if self._saved is not None else f"writes to the large tensor `{self.name}` without an op"

    def offer(self, before: torch.Tensor) -> None:
        """Takes what the storage held before an op's write, unless something else had written first."""
        if self._saved is None and _checksum_of(before.view(torch.uint8)) == self._checksum:
            self._saved = before.view(torch.uint8)

    def save_again(self) -> None:
        self._checksum = _checksum_of(_bytes_under(self._alias))

    def changes(self) -> Fields:
        now = _bytes_under(self._alias)
        if self._saved is None:
            return {} if _checksum_of(now[: len(self._alias)]) == self._checksum else {None: _UNREAD}
        if _same_values(self._saved, now[: len(self._saved)].cpu()):
            return {}
        return {None: now.to("cpu", copy=True)}

    def assumed_changes(self) -> Fields:
        return {None: _UNREAD}

    def write(self, fields: Fields) -> None:
        values = fields[None]
        if len(_bytes_under(self._alias)) < len(values):
            self._alias.untyped_storage().resize_(len(values))
        _bytes_under(self._alias)[: len(values)].copy_(values)


class SharedMemory(Place):
    """A storage that an op has written and other processes map. Putting it back could undo their writes."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tensor, lambda: None, None)

    @property
    def problem(self) -> str:
        return f"writes to the shared memory of {f'`{self.name}`' if self.name else 'a tensor'}"

    def changes(self) -> Fields:
        return {None: _UNREAD}


def places_of(name: str, tensor: torch.Tensor) -> Iterator[Place]:
    """All of a tensor's places but its memory."""
    if layout := _layout_of(name, tensor):
        yield layout
    for field in reach.AUTOGRAD_FIELDS:
        read = functools.partial(reach.read_autograd_field, tensor, field)
        yield Place(f"{name}.{field}", tensor, read, functools.partial(_write_autograd_field, tensor, field))


def _write_autograd_field(tensor: torch.Tensor, field: str, value: object) -> None:
    with torch._C.DisableTorchFunction():
        getattr(torch._C.TensorBase, field).__set__(tensor, value)


def _layout_of(name: str, tensor: torch.Tensor) -> Place | None:
    engine = load.engine().profiling
    if engine.is_dense(tensor):
        return _Layout(name, tensor)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_inference() and not tensor.is_meta:
        return Place(name, tensor, lambda: tensor._version, None, lambda a, b: a == b)  # such as a sparse one
    return None


def addresses_of(value: Any) -> range | None:
    """The address range of a tensor's whole storage, or from an array's first byte to its last."""
    engine, numpy = load.engine().profiling, sys.modules.get("numpy")
    if is_a(value, torch.Tensor) and engine.is_dense(value) and not engine.is_paged(value):
        values = _bytes_under(value)
        return range(values.data_ptr(), values.data_ptr() + len(values))
    if numpy and is_a(value, numpy.ndarray):
        utilities = getattr(numpy.lib, "array_utils", numpy)  # NumPy 1 has none
        return range(*utilities.byte_bounds(numpy.ndarray.view(value, numpy.ndarray)))
    return None


class _Layout(Place):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        view = load.engine().profiling.TensorView
        super().__init__(name, tensor, lambda: view(tensor), lambda saved: saved.give_to(tensor), view.equals)

    def changes(self) -> Fields:
        return {} if self._saved.fits(self.owner) else {None: self._read()}


def _bytes_under(tensor: torch.Tensor) -> torch.Tensor:
    words: torch.Tensor = load.engine().profiling.bytes_under(tensor)
    return words.view(torch.uint8)


def _split(values: torch.Tensor, unit: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole units as words, which are eight times as quick to go through, and the remaining bytes."""
    end = len(values) // unit * unit
    return values[:end].view(torch.int64), values[end:]


def _same_values(a: Any, b: Any) -> bool:
    if a is _UNREAD or b is _UNREAD or a is None or b is None or len(a) != len(b):
        return False
    return a is b or all(map(torch.equal, _split(a, 8), _split(b, 8)))


def _checksum_of(values: torch.Tensor) -> int:
    """Sums of rows and of columns, so that values which change places count too."""
    words, rest = _split(values, 8 * _CHECKSUM_COLUMNS)
    table = words.view(-1, _CHECKSUM_COLUMNS)
    return hash(tuple(tuple(part.tolist()) for part in (table.sum(0), table.sum(1), rest)))
