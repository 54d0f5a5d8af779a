"""Folders for our output. Only what an earlier run wrote, and nobody has touched since, is ever replaced."""

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Names:
    """What a kind of output has at the top of its folder."""

    first: str  # a file that is made when the folder is claimed, and keeps other runs out
    others: tuple[str, ...]
    listing: str  # of what was written


def claim(folder: Path, names: Names, spared: Iterable[Path] = ()) -> Path:
    """Returns the folder, cleared of the last run. If our names in it are taken, returns a `run-N` inside it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        candidate, number = folder, 1
        in_use = {path.parent.resolve() for path in spared if path.name == names.first}
        while candidate.resolve() in in_use or not _clear(candidate, names):
            number += 1
            candidate = folder / f"run-{number}"
        return candidate
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(error.errno, f"respool cannot write to {folder}: {reason}") from None


def remember(folder: Path, names: Names, written: Iterable[str]) -> None:
    stamps = {name: _stamp(folder / name) for name in (names.first, *written)}
    (folder / names.listing).write_text(json.dumps({"format_version": 1, "files": stamps}), encoding="utf-8")


def _clear(folder: Path, names: Names) -> bool:
    if os.path.lexists(folder) and not folder.is_dir():
        return False
    folder.mkdir(exist_ok=True)
    found = [
        path
        for name in (names.first, *names.others, names.listing)
        if os.path.lexists(folder / name)
        for path in _tree(folder / name)
    ]
    if found:
        ours = _listed(folder / names.listing)
        files = [path for path in found if path.name != names.listing and (path.is_symlink() or not path.is_dir())]
        if not ours or any(ours.get(str(path.relative_to(folder))) != _stamp(path) for path in files):
            return False
    with contextlib.suppress(FileExistsError, FileNotFoundError):  # another run came first
        for path in found:
            path.rmdir() if path.is_dir() else path.unlink()
        (folder / names.first).touch(exist_ok=False)
        return True
    return False


def _tree(path: Path) -> Iterator[Path]:
    """A folder comes after what is in it."""
    if path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            yield from _tree(child)
    yield path


def _listed(path: Path) -> dict[str, list[int]]:
    try:
        return dict(json.loads(path.read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]
