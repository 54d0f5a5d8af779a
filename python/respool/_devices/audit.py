"""audit_default_device, and the log that it writes."""

import os
import reprlib
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, BinaryIO

import torch

from respool._common.paths import PACKAGE_ROOT
from respool._loader import load

LogPath = str | os.PathLike[str]

_SKIPPED_FOLDERS = [folder + os.sep for folder in (os.path.dirname(torch.__file__), PACKAGE_ROOT)]
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


@dataclass(frozen=True)
class FactorySite:
    """A line that called a factory, such as "torch.zeros", `count` times without a device."""

    file: str
    line: int
    function: str
    factory: str
    count: int


class DeviceAudit:
    """What `audit_default_device` has counted so far."""

    def __init__(self, label: str, native: Any) -> None:
        self.label = label
        self._native = native

    @property
    def sites(self) -> list[FactorySite]:
        """The calls that rely on the default device, the most frequent first."""
        return self._sites(take_default=True)

    @property
    def unaffected(self) -> list[FactorySite]:
        """The calls of constructors that ignore the default, such as `torch.from_numpy` and `torch.Tensor`."""
        return self._sites(take_default=False)

    def _sites(self, *, take_default: bool) -> list[FactorySite]:
        counts: Counter[tuple[str, int, str, str]] = Counter()
        for code, line, factory, takes_default, count in self._native.rows():
            if takes_default == take_default:
                file, function = (code.co_filename, code.co_name) if code else ("<unknown>", "<unknown>")
                counts[file, line, function, factory] += count
        return [FactorySite(*place, counts[place]) for place in sorted(counts, key=lambda p: (-counts[p], p))]

    def __str__(self) -> str:
        return "\n".join([self._summary(), *self._rows()])

    def _summary(self) -> str:
        subject = f"{self.label.translate(_ESCAPES)}: " if self.label else ""
        summary = f"respool: {subject}{_total(self.sites)} relied on the default device"
        return summary + (f", and {_total(self.unaffected)} ignored it" if self.unaffected else "")

    def _rows(self) -> list[str]:
        return [
            _row(kind, site.count, site.factory, f"{site.file}:{site.line}", site.function)
            for kind, sites in (("default", self.sites), ("unaffected", self.unaffected))
            for site in sites
        ]


@contextmanager
def audit_default_device(log: LogPath | None = None, label: str = "") -> Iterator[DeviceAudit]:
    """Counts the factory calls that give no device, on every thread, by the line that made them.

    The default device stays in force, and accelerated models run their Python. With a `log`, a block is appended to
    that file and a summary goes to stderr, also if the body raises.
    """
    if not isinstance(label, str):
        raise TypeError(f"label must be a string, not {reprlib.repr(label)}")
    engine = load.engine()
    file = None if log is None else open_log(log)
    started = datetime.now().astimezone()
    native = engine.DeviceAudit(_SKIPPED_FOLDERS)
    audit = DeviceAudit(label, native)
    outcome = "ok"
    try:
        yield audit
    except BaseException as error:
        outcome = f"raised {type(error).__name__}"
        raise
    finally:
        native.close()
        if file:
            heading = _row("audit", started.isoformat(timespec="seconds"), outcome, label)
            note = _append(file, [heading, *audit._rows()])
            print(f"{audit._summary()} ({note})", file=sys.stderr)


def open_log(path: LogPath, source: str = "the audit's log") -> BinaryIO:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"log must name a file, not {reprlib.repr(path)}")
    try:
        return open(os.path.expanduser(path), "ab", buffering=0)
    except OSError as error:
        raise OSError(error.errno, f"respool: {source} cannot be written: {error.strerror}", error.filename) from None


def _append(file: BinaryIO, lines: list[str]) -> str:
    """Says where the block went. A full disk must cost neither the body's result nor its exception."""
    block = "\n".join([*lines, "", ""]).encode(errors="backslashreplace")
    try:
        with file:
            while block:  # one write as a rule, so that the blocks of several processes do not mix
                block = block[file.write(block) :]
    except OSError as error:
        return f"{file.name} could not be written: {error.strerror}"
    return f"see {file.name}"


def _row(*fields: object) -> str:
    return "\t".join(str(field).translate(_ESCAPES) for field in fields)


def _total(sites: list[FactorySite]) -> str:
    calls = sum(site.count for site in sites)
    return f"{calls} call{'s' * (calls != 1)} at {len(sites)} site{'s' * (len(sites) != 1)}"
