"""Rebuilt engines on disk, safe between processes.

An entry is a folder that holds the engine and its SHA-256. It is built aside under a lock and renamed in.
"""

import fcntl
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from respool._loader.build import build_engine, progress
from respool._loader.bundle import ENGINE_FILE, Bundle
from respool._loader.cache_paths import engines_dir
from respool._loader.key import EngineUnavailable, TorchBuild, engine_key

_DIGEST_FILE = "sha256"


def cached_engine(key: str) -> Path | None:
    """The entry's engine if it is intact. Check before loading: dlopen of a truncated file kills the process."""
    entry = engines_dir() / key
    try:
        intact = (entry / _DIGEST_FILE).read_bytes() == _digest(entry / ENGINE_FILE)
    except OSError:
        return None
    return entry / ENGINE_FILE if intact else None


def ensure_engine(bundle: Bundle, torch: TorchBuild, *, force: bool = False) -> Path:
    """The cached engine for this torch, built first if it is missing or damaged, or if `force` is set."""
    key = engine_key(torch, bundle.source_hash)
    if not force and (engine := cached_engine(key)):
        return engine
    folder = engines_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder / f"{key}.lock"):
            if not force and (engine := cached_engine(key)):
                return engine
            if not force and (folder / key).exists():
                progress(f"the cached engine in {folder / key} is damaged")
            return _build_entry(bundle, torch, folder / key)
    except OSError as error:
        raise EngineUnavailable(
            f"cannot build the engine in {folder} ({error}). Set RESPOOL_CACHE_DIR to a writable folder with room."
        ) from error


def _build_entry(bundle: Bundle, torch: TorchBuild, entry: Path) -> Path:
    staging, log = entry.with_name(f"{entry.name}.building"), entry.with_name(f"{entry.name}.log")
    _remove(staging)  # left by a build that was killed
    _remove(log)
    staging.mkdir()
    try:
        build_engine(bundle, torch, staging / ENGINE_FILE, log)
        (staging / _DIGEST_FILE).write_bytes(_digest(staging / ENGINE_FILE))
        _remove(entry)
        staging.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return entry / ENGINE_FILE


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel drops an flock when its holder dies, so a killed build leaves no stale lock."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress("waiting for another process that is building the engine")
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process forked meanwhile


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
