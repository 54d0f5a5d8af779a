"""Files of torch.save. torch finds their tensors, and the engine reads those like any others."""

import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from respool._model.tensor_slots import is_plain
from respool._weights.errors import CheckpointError

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module")
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: it ends with the lengths of the two fields after it


class Unpickler:
    """The engine calls it for each such file. It keeps alive the tensors that cannot be read from there."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def __call__(self, raw_path: bytes) -> list[tuple[str, Tensor, int | None]]:
        """Each name, a contiguous tensor, and its offset in the file if it lies there so."""
        path = os.fsdecode(raw_path)
        try:
            return list(self._list(path))
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:  # of any type, for a damaged pickle
            raise CheckpointError(f"respool: {path}: {_cause(error)}") from error

    def _list(self, path: str) -> Iterator[tuple[str, Tensor, int | None]]:
        records = _plain_records(path)
        try:
            outline = _outline_of(path, records) if records else {}
        except NotImplementedError:  # newer versions of torch read a sparse tensor's values to check it
            outline, records = {}, {}
        offsets = {name: _offset_of(tensor, records) for name, tensor in outline.items()}
        is_enough = records and None not in offsets.values()
        for name, tensor in (outline if is_enough else _tensors_in(path, "cpu", mmap=bool(records))).items():
            if (offset := offsets.get(name)) is not None:
                yield name, outline[name], offset
            else:
                # A copy of what is mapped, so that a change to the file cannot reach the engine's threads.
                values = tensor.detach().resolve_conj().resolve_neg()
                self._held.append(values.to(memory_format=torch.contiguous_format, copy=bool(records)).contiguous())
                yield name, self._held[-1], None


def _plain_records(path: str) -> dict[int, int]:
    """The size of each storage by its offset, if the archive is as torch writes it on a little-endian machine."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            return {}
        with zipfile.ZipFile(file) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
                return {}
            if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
                return {}
        storages = {name: entry for name, entry in entries.items() if name.startswith("data/")}
        # Where the archive has a version, torch works offsets out from the storages' order.
        in_order = sorted(storages, key=lambda name: storages[name].header_offset)
        if ".format_version" in entries and in_order != [f"data/{index}" for index in range(len(storages))]:
            return {}
        records = {}
        for entry in storages.values():
            file.seek(entry.header_offset)
            fields = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
            records[file.tell() + fields] = entry.file_size
        return records if all(offset % 64 == 0 for offset in records) else {}


def _outline_of(path: str, records: dict[int, int]) -> dict[str, Tensor]:
    """Meta tensors whose storages know their offsets. No values are read."""
    if torch.__version__ >= "2.11":
        return _tensors_in(path, "meta")
    # Torch 2.10 would read every storage and tell no offset. Their addresses in a mapping of the file tell it.
    found: list[tuple[int, Any]] = []

    def to_meta(mapped: torch.UntypedStorage, _: str) -> Any:
        found.append((mapped.data_ptr(), torch.UntypedStorage(mapped.nbytes(), device="meta")))
        return found[-1][1]

    outline = _tensors_in(path, "meta", mmap=True, restore=to_meta)
    addresses = {address for address, _ in found}
    start = min(addresses) - min(records)
    if {address - start for address in addresses} == records.keys():
        for address, storage in found:
            storage._checkpoint_offset = address - start
    return outline


def _offset_of(tensor: Tensor, records: dict[int, int]) -> int | None:
    storage = tensor.untyped_storage()
    start: int = getattr(storage, "_checkpoint_offset", -1)
    if records.get(start) != storage.nbytes() or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return start + int(tensor.storage_offset()) * tensor.element_size()


def _tensors_in(
    path: str, device: str, mmap: bool = False, restore: Callable[..., Any] | None = None
) -> dict[str, Tensor]:
    saved = torch.load(path, map_location=restore or device, weights_only=True, mmap=mmap)
    tensors: dict[str, Tensor] = {}
    for name, tensor in _flattened(_unwrapped(saved), set()):
        if name in tensors:
            raise CheckpointError(f"respool: {path}: tensor {name}: the file has two of that name")
        if not is_plain(tensor) or tensor.device.type != device:
            raise CheckpointError(f"respool: {path}: tensor {name}: it is not a plain strided tensor with values")
        tensors[name] = tensor
    if not tensors:
        raise CheckpointError(f"respool: {path}: it holds no tensors by name, only a {type(saved).__name__}")
    return tensors


def _flattened(saved: object, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """The keys of nested dicts are joined by dots. An optimizer's state is left out, since its keys are numbers."""
    if not isinstance(saved, dict) or id(saved) in seen:
        return
    seen.add(id(saved))
    for key, value in saved.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            yield key, value
        elif isinstance(key, str):
            yield from ((f"{key}.{name}", tensor) for name, tensor in _flattened(value, seen))


def _unwrapped(saved: Any) -> object:
    """The state dict in a trainer's checkpoint. Not if another entry, such as an EMA, might be meant as well."""
    entries = saved.items() if isinstance(saved, dict) else ()
    names = {key: {name for name, _ in _flattened(value, set())} for key, value in entries}
    wrappers = [key for key in _WRAPPERS if names.get(key)]
    if len(wrappers) != 1:
        return saved
    own = names.pop(wrappers[0])
    others = {name for group in names.values() for name in group}
    return saved if _endings(own) & others or _endings(others) & own else saved[wrappers[0]]


def _endings(names: set[str]) -> set[str]:
    return {name.split(".", dots)[-1] for name in names for dots in range(name.count(".") + 1)}


def _cause(error: Exception) -> str:
    if wanted := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"it needs {wanted[1]} to be unpickled, and no code of a checkpoint is run. If you trust the file, load "
            "it yourself and save its state dict"
        )
    if "not in the zipfile format" in str(error):
        return (
            "it is truncated, or has the format of torch 1.5 and older, which this torch does not read safely. If you "
            "trust the file, load it yourself and save its state dict"
        )
    # torch's own text begins with the advice to run the file's code.
    detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].partition(". ")[0]
    return f"it is truncated, damaged or not a state dict of torch.save ({type(error).__name__}: {detail})"
