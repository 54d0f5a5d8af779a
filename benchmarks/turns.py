"""Lets processes set up side by side, and then be timed one at a time."""

import fcntl
from pathlib import Path
from typing import IO


def join(lock: Path) -> IO[str]:
    """No turn starts until this file is closed, or takes its own."""
    file = lock.open("a")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def take_turn(descriptor: int | None) -> None:
    """Waits until all are set up and no other has the turn."""
    if descriptor is not None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def end_turn(descriptor: int | None) -> None:
    if descriptor is not None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
