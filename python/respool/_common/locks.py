"""Locks that a fork leaves usable in the child, along with the state that they guard."""

import os
import threading
import time
import weakref

_LONGEST_WAIT_SECONDS = 30  # a holder may be building the engine, or waiting for the thread that forks


class ForkSafeLock:
    """Reentrant. A fork waits until no other thread holds it, so the child inherits no half-made change."""

    def __init__(self) -> None:
        self.inner = threading.RLock()
        _locks.append(weakref.ref(self))

    def __enter__(self) -> None:
        self.inner.acquire()

    def __exit__(self, *_: object) -> None:
        self.inner.release()


class _Fork(threading.local):
    def __init__(self) -> None:
        self.held: list[ForkSafeLock] = []


_locks: list[weakref.ref[ForkSafeLock]] = []
_fork = _Fork()


def _live_locks() -> list[ForkSafeLock]:
    return [lock for reference in list(_locks) if (lock := reference())]


def _take_all() -> None:
    """Waits for one lock at a time with no other held, so threads may nest them in any order."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while busy := _take_until_busy():
        _release_all()
        if not busy.inner.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return
        _fork.held.append(busy)


def _take_until_busy() -> ForkSafeLock | None:
    for lock in _live_locks():
        if not lock.inner.acquire(blocking=False):
            return lock
        _fork.held.append(lock)
    return None


def _release_all() -> None:
    while _fork.held:
        _fork.held.pop().inner.release()


def _reset_in_child() -> None:
    """A lock that the forking thread holds stays with it. Any other is new, since its holder and waiters are gone."""
    _release_all()
    for lock in _live_locks():
        if not lock.inner._is_owned():  # type: ignore[attr-defined]
            lock.inner = threading.RLock()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_reset_in_child)
