"""The index of a profile's traces and notes, from which src/report/readers/capture.cpp makes the report."""

import contextlib
import enum
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from respool._common.measure import device_name
from respool._loader.load import engine
from respool._profile import peaks

Json = dict[str, Any]


class Mode(enum.Enum):
    """What the engine does during a call. src/engine/profile/profile.h describes each."""

    FOLLOW = enum.auto()
    LOG_WRITES = enum.auto()
    MARK_CALL = enum.auto()
    MARK = enum.auto()
    MARK_STEPS = enum.auto()
    MARK_PYTHON = enum.auto()

    @property
    def native(self) -> object:
        return getattr(engine().profiling.Mode, self.name)


@contextlib.contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it outlasts the exit of a forked child."""
    folder, process = tempfile.mkdtemp(prefix="respool-profile-", dir=parent), os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)


def write_index(folder: Path, index: Json) -> Path:
    path = folder / "capture.json"
    path.write_text(json.dumps(index, ensure_ascii=False), encoding="utf-8", errors="replace")
    return path


def describe_device(device: torch.device, sections: list[Json]) -> Json:
    notes = (note for section in sections for note in (section.get("ops") or section.get("steps") or section)["notes"])
    types = {note["results"][0]["type"] for note in notes if note.get("results") and len(note["inputs"]) > 1}
    with torch.autocast(device.type, enabled=False):
        rates = [
            {"type": name, "flops_per_us": peaks.flops_per_us(device, dtype)}
            for name, dtype in peaks.FLOAT_TYPES.items()
            if name in types
        ]
    bandwidth = peaks.bytes_per_us(device)
    return {"device": device_name(device), "device_type": device.type, "bytes_per_us": bandwidth, "matmul_rates": rates}
