"""Reports: reading, writing and comparing them. The work is done in src/report, which needs no torch."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from respool._loader.bundle import find_bundle
from respool._loader.key import EngineUnavailable
from respool._loader.libstdcxx import load_advice
from respool._loader.load import import_extension

GROUPINGS = ("op", "memory", "category")
MIN_PERCENTAGE = 0.5
NO_LIMIT = 2**31 - 1

_FILE = "_report.so"
_FORMATS = {".trace.json": "trace", ".json": "json", ".html": "html", ".md": "md", ".csv": "csv"}


class ReportError(ValueError):
    """A file is not a report or a trace, or lacks what was asked of it."""


@dataclass(frozen=True)
class Layout:
    min_percentage: float = MIN_PERCENTAGE
    group_by: str = GROUPINGS[0]
    signposts: bool = False
    is_full: bool = False


class Report:
    """Where the time went. Print it, `save` it, or call `to_dict()`."""

    def __init__(self, handle: object, layout: Layout | None = None) -> None:
        self._handle = handle
        self._layout = layout or Layout()

    def __str__(self) -> str:
        return render(self, "text").rstrip("\n")

    __repr__ = __str__

    def full(self) -> "Report":
        """The same report, which prints all of its tables. A profile otherwise prints what fits on a screen."""
        return Report(self._handle, replace(self._layout, is_full=True))

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes as JSON."""
        result: dict[str, Any] = json.loads(render(self, "json"))
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report by the name's ending: .html, .json, .md, .csv, or .trace.json for Perfetto."""
        Path(path).write_text(render(self, format_of(path)), encoding="utf-8")


def format_of(path: str | os.PathLike[str]) -> str:
    name = Path(path).name.lower()
    for ending, kind in _FORMATS.items():
        if name.endswith(ending):
            return kind
    raise ValueError(f"cannot tell the format of {path}: its name must end with one of {', '.join(_FORMATS)}")


def with_tag(path: Path, tag: str) -> Path:
    """With ".tag" before the ending that gives its format."""
    length = max(len(ending) for ending in _FORMATS if path.name.lower().endswith(ending))
    return path.with_name(f"{path.name[:-length]}.{tag}{path.name[-length:]}")


def render(report: Report, kind: str) -> str:
    layout = report._layout
    options = layout.min_percentage, GROUPINGS.index(layout.group_by), layout.signposts, layout.is_full
    return str(_call(native().render, report._handle, kind, *options))


def read(
    paths: Sequence[str | os.PathLike[str]],
    layout: Layout | None = None,
    *,
    start_signpost: str = "",
    end_signpost: str = "",
    ignore_signposts: bool = False,
    tracing_mode: bool = False,
    merge_devices: bool = True,
    host_ops: bool = True,
    id_range: tuple[int, int] = (0, NO_LIMIT),
    depth: int = NO_LIMIT,
) -> Report:
    files = [os.fsencode(path) for path in paths]
    window = os.fsencode(start_signpost), os.fsencode(end_signpost), ignore_signposts
    return Report(_call(native().load, files, *window, tracing_mode, merge_devices, host_ops, *id_range, depth), layout)


def assemble(capture: Path) -> Report:
    return Report(_call(native().assemble, os.fsencode(capture)))


def compare(before: Report, after: Report, fail_over: float | None, min_percentage: float) -> tuple[str, bool]:
    """The comparison as text, and whether it failed."""
    limit = -1.0 if fail_over is None else fail_over
    text, failed = _call(native().diff, before._handle, after._handle, limit, min_percentage)
    return text, failed


@functools.cache
def native() -> ModuleType:
    # A CMake build leaves it beside its engine.
    path = Path(os.environ.get("RESPOOL_ENGINE", "")).absolute().parent / _FILE
    if not (os.environ.get("RESPOOL_ENGINE") and path.is_file()):
        path = find_bundle().root / _FILE
    try:
        return import_extension("respool._report", path)
    except ImportError as error:
        advice = load_advice(error, "Install respool again.")
        raise EngineUnavailable(f"{path} does not load ({error}). {advice}") from error


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except native().Error as error:
        raise ReportError(str(error)) from None
