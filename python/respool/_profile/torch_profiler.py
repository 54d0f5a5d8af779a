"""Starts and stops torch's profiler, for the engine's marks, and shares it with a script."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from respool._common.locks import ForkSafeLock
from respool._common.patches import Patches
from respool._loader import load

_LONGEST_WAIT_SECONDS = 60  # for a call that may itself be waiting for this thread


class Tracing:
    """Takes kernels, their launches and the engine's marks. Leaving out all else is what keeps it light.

    `controls` has torch's `_prepare_profiler`, `_enable_profiler` and `_disable_profiler`.
    """

    _lock = ForkSafeLock()
    _running: "Tracing | None" = None

    def __init__(self, controls: Any, on_gpu: bool, sees_launches: bool = True) -> None:
        self._controls, self._on_gpu = controls, on_gpu
        settings: Any = torch.autograd.profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True)
        self._options, self._thread = (settings.config(), settings.kineto_activities), threading.get_ident()
        with self._lock:
            controls._prepare_profiler(*self._options)
            controls._enable_profiler(*self._options, {torch._C._profiler.RecordScope.STATIC_RUNTIME_OP})
            Tracing._running = self
        if on_gpu:
            engine = load.engine().profiling
            engine.trace_only_launches() if sees_launches else engine.trace_no_calls()

    def stop(self, path: Path | None) -> None:
        with self._lock:
            Tracing._running = None
            result = self._controls._disable_profiler()
        if self._on_gpu:
            load.engine().profiling.trace_no_calls()
        if path:
            with self._lock:
                result.save(str(path))

    @classmethod
    def stop_in_child(cls) -> None:
        """A trace whose thread a fork has left behind blocks all others. Only a thread that joins it can stop it."""
        if (running := cls._running) and running._thread != threading.get_ident() and not running._on_gpu:
            cls._running = None
            torch._C._autograd._enable_profiler(*running._options)
            torch._C._autograd._disable_profiler()


os.register_at_fork(after_in_child=Tracing.stop_in_child)


class SharedProfiler:
    """Torch has one profiler for the process. This lends it out only while the script has no use for it."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._borrower: tuple[int, Callable[[], None]] | None = None  # its thread, and what makes it give way
        self._is_scripts = False
        patches = Patches()
        for name in ("_prepare_profiler", "_enable_profiler"):
            patches.wrap(torch.autograd.profiler, name, self._start_scripts)
        patches.wrap(torch.autograd.profiler, "_disable_profiler", self._stop_scripts)
        os.register_at_fork(after_in_child=self._forget)

    def borrow(self, give_way: Callable[[], None]) -> bool:
        if not self._turn.acquire(blocking=False):
            return False
        if self._is_scripts or torch._C._autograd._profiler_enabled():
            self._turn.release()
            return False
        self._borrower = threading.get_ident(), give_way
        return True

    def give_back(self) -> None:
        if self._borrower:
            self._borrower = None
            self._turn.release()

    def _start_scripts(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_scripts = True
        if (borrower := self._borrower) and borrower[0] == threading.get_ident():
            borrower[1]()
        elif self._turn.acquire(timeout=_LONGEST_WAIT_SECONDS):  # only its own thread can stop a profiler
            self._turn.release()
        return original(*args, **kwargs)

    def _stop_scripts(self, original: Callable[[], Any]) -> Any:
        try:
            return original()
        finally:
            self._is_scripts = False

    def _forget(self) -> None:
        """In a forked child. A call that has itself forked goes on there, and keeps its turn."""
        if not self._borrower or self._borrower[0] != threading.get_ident():
            self._turn, self._borrower = threading.Lock(), None
