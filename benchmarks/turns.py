"""Lets processes set up side by side, and be timed one at a time while all the others are stopped."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

WANTS_TURN, ENDS_TURN = "wants turn", "ends turn"

_DRAIN_SECONDS = 0.25  # for what a stopped process has already sent to the GPU
_HELPER_NICENESS = 10


@contextlib.contextmanager
def turn(parent: Connection) -> Iterator[None]:
    """A worker's side."""
    parent.send(WANTS_TURN)
    parent.recv()
    try:
        yield
    finally:
        parent.send(ENDS_TURN)


class Turns:
    """The parent's side. Runs that name the same lock file keep out of each other's turns."""

    def __init__(self, lock: Path | None) -> None:
        self.lock = lock.open("a") if lock else None
        self._hold(fcntl.LOCK_SH)

    @contextlib.contextmanager
    def without(self, groups: Collection[int]) -> Iterator[None]:
        """Stops these process groups for a while."""
        signal_groups(groups, signal.SIGSTOP)
        try:
            time.sleep(_DRAIN_SECONDS if groups else 0)
            self._hold(fcntl.LOCK_EX)
            yield
            self._hold(fcntl.LOCK_SH)
        finally:
            signal_groups(groups, signal.SIGCONT)

    def _hold(self, kind: int) -> None:
        if self.lock:
            fcntl.flock(self.lock, kind)


def signal_groups(groups: Collection[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


def favour_leaders(groups: Collection[int]) -> None:
    """The longest compilation is one thread of Python, which the other workers' pools of compilers would starve."""
    for process in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):
            if process not in groups and os.getpgid(process) in groups:
                os.setpriority(os.PRIO_PROCESS, process, _HELPER_NICENESS)
