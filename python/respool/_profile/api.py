"""profile and Profiler. They make the calls; the engine marks them, torch's profiler times them, src/report reads."""

import contextlib
import os
import reprlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from respool._loader.load import engine
from respool._model import entries
from respool._model.reach import Reach
from respool._profile import signposts
from respool._profile.capture import Mode, describe_device, temporary_folder, write_index
from respool._profile.compiled import CompiledCalls
from respool._profile.rewind import MOST_SETTLING_CALLS, Rewinder
from respool._profile.shadow_entries import ShadowEntries
from respool._profile.torch_profiler import Tracing
from respool._reports.report import NO_LIMIT, Report, assemble

_MAX_WARM_UP_CALLS = 24
_MAX_TIMED_CALLS = 7
_TIMING_SECONDS = 0.2
# A kernel whose launch is not traced belongs to the call that it ran in, and the device's clock can be off.
_CLOCK_MARGIN_SECONDS = 3e-4


def profile(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Where the time of `model(*args, **kwargs)` goes, by module: in an eager call, and in a replay."""
    return Profiler().run(model, *args, **kwargs)


class Profiler:
    """Profiles `replays` calls in each section, and reports their mean. `depth` limits the levels of modules."""

    def __init__(self, replays: int = 3, eager: bool = True, depth: int | None = None) -> None:
        _check_count("replays", replays)
        if depth is not None:
            _check_count("depth", depth)
        if not replays and not eager:
            raise ValueError("with replays=0 and eager=False there is nothing to profile")
        self.replays, self.eager, self.depth = replays, eager, depth

    def run(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """Calls a module, a pipeline, a method or a function many times, without grad, and puts all state back."""
        with temporary_folder() as folder:
            return assemble(self.capture(folder, model, *args, **kwargs))

    def capture(self, folder: Path, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Path:
        """Leaves the raw traces and notes that `run` makes its report from in a folder. Returns their index."""
        if not callable(model) or isinstance(model, type):
            raise TypeError(
                f"respool.profile takes a torch.nn.Module, a pipeline or a function, not {reprlib.repr(model)}"
            )
        with _turn.taken(), torch.no_grad():
            calls = _turn.calls = _Calls(model, args, kwargs, folder)
            sections = []
            with calls.undone():
                if self.eager:
                    sections.append(calls.eager_section(max(self.replays, 1)))
                if self.replays:
                    calls.warm_up()
                    sections.append(calls.replay_section(self.replays))
                fallbacks = calls.shadows.fallbacks()
            index = {
                "title": entries.title_of(model),
                "depth": NO_LIMIT if self.depth is None else min(self.depth, NO_LIMIT),
                "scopes": calls.engine.scopes(),
                "fallbacks": fallbacks,
                "warnings": calls.warnings,
                **({"rank": torch.distributed.get_rank()} if calls.has_peers else {}),
                "sections": sections,
                **describe_device(calls.device, sections),
            }
            calls.compiled.attribute(index)
        return write_index(folder, index)


class _Calls:
    """One call, made again and again from the same state."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], folder: Path) -> None:
        self._model, self._args, self._kwargs, self._folder = model, args, kwargs, folder
        self._gpus: list[torch.device] = []
        self._undo = contextlib.ExitStack()
        self._rewinder: Rewinder
        self.engine = engine().profiling.Profile()
        self.shadows = ShadowEntries(model, Reach([("model", model), ("argument", args), ("argument", kwargs)]))
        self.compiled = CompiledCalls()
        self.device = torch.device("cpu")
        self.warnings: list[str] = []
        # Ranks must make the same number of calls, whatever their times and verdicts, or a collective would hang.
        self.has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        for path, module in self.shadows.named_modules():
            self.engine.name_module(module, path)
        with self._undo:
            self._undo.enter_context(signposts.heard_by(engine().profiling))
            self.shadows.install(self._undo)
            self._rewinder = Rewinder(self._model, self._args, self._kwargs, self.engine)
            self._undo.enter_context(self.compiled.held_back(self.shadows))
            try:
                self._settle()
                yield
            finally:
                self._rewinder.finish()
        self.warnings += self._rewinder.warnings()

    def abandon(self) -> None:
        """In a forked child, which lacks the profile's thread. It can neither use nor free what is on a GPU."""
        if not self._gpus:
            with self._undo:
                if hasattr(self, "_rewinder"):
                    self._rewinder.finish_in_child()

    def warm_up(self) -> None:
        if self.compiled.is_used:
            return self.compiled.warm_up(lambda: self._call(Mode.FOLLOW))
        self.shadows.set_phase("WARMING")
        progress, idle_calls = None, 0
        for _ in range(_MAX_WARM_UP_CALLS):
            self._call(Mode.FOLLOW)
            idle_calls = idle_calls + 1 if progress == (progress := self.shadows.progress()) else 0
            if idle_calls > int(self.shadows.has_unused_script()) and not self.has_peers:
                break
        self.shadows.set_phase("SETTLED")

    def eager_section(self, count: int) -> dict[str, Any]:
        with self.shadows.lifted():
            section, leads_in = self._time("eager")
            if self._gpus:  # marks slow the host, and kernels can do without: one more call tells what launches which
                section |= self._trace("eager", Mode.MARK_CALL, count, leads_in)
        if self._gpus:
            return section | {"ops": self._trace("ops", Mode.MARK, 1, leads_in)}
        return section | self._trace("eager", Mode.MARK, count, leads_in)

    def replay_section(self, count: int) -> dict[str, Any]:
        section, leads_in = self._time("replay")
        section |= self._trace("replay", Mode.MARK, count, leads_in)
        has_graphs = self.compiled.is_captured or any(note["kind"] == "graph" for note in section["notes"])
        if has_graphs or self.has_peers:
            self._call(Mode.MARK_STEPS)  # so that the allocator has the steps' memory at hand
            self.engine.take_notes()
            steps = self._trace("steps", Mode.MARK_STEPS, 1, leads_in)
            section |= {"steps": steps} if has_graphs else {}
        return section

    def _time(self, name: str) -> tuple[dict[str, Any], bool]:
        """A section with its elapsed time, and whether a call should lead into its traces."""
        times: list[float] = []
        while len(times) < _MAX_TIMED_CALLS and (self.has_peers or sum(times) < _TIMING_SECONDS * 1e6):
            times.append(self._call(Mode.FOLLOW, is_followed_at_once=bool(times)))
        elapsed = statistics.median(times)
        # The first launches under the profiler take milliseconds, and starting it has emptied the CPU's caches.
        leads_in = bool(self._gpus) or self.has_peers or elapsed < _TIMING_SECONDS * 1e6
        return {"name": name, "elapsed_us": elapsed}, leads_in

    def _settle(self) -> None:
        self.shadows.set_phase("EAGER")
        self._rewinder.settle(self._journalled_call)
        for _ in range(MOST_SETTLING_CALLS - self._rewinder.settling_calls if self.has_peers else 0):
            self._call(Mode.FOLLOW)
        self.device = next(iter(self._gpus), self.device)
        if others := {torch.device(name).type for name in self.engine.devices()} - {"cpu", "cuda", "meta"}:
            self.warnings.append(f"Ops on {', '.join(sorted(others))} show the time that the host spent in them.")

    def _journalled_call(self, watching: contextlib.AbstractContextManager[Any]) -> None:
        def watched() -> None:
            with watching:
                self.shadows.call(*self._args, **self._kwargs)

        self.compiled.begin_call(False, False)
        try:
            self.engine.call(watched, Mode.LOG_WRITES.native)
        finally:
            self._gpus = [device for device in map(torch.device, self.engine.devices()) if device.type == "cuda"]
            self._synchronize()  # the call may have used any stream

    def _trace(self, name: str, mode: Mode, count: int, leads_in: bool) -> dict[str, Any]:
        file = f"{name}.json"
        tracing = Tracing(torch.autograd.profiler, bool(self._gpus), sees_launches=mode != Mode.MARK_CALL)
        try:
            if leads_in:
                self._call(Mode.FOLLOW, is_followed_at_once=True)
            times = [self._call(mode, is_followed_at_once=left > 1) for left in range(count, 0, -1)]
        finally:
            tracing.stop(self._folder / file)
        return {
            "trace": file,
            "calls": count,
            "profiled_us": statistics.median(times),
            "notes": self.engine.take_notes(),
        }

    def _call(self, mode: Mode, is_followed_at_once: bool = False) -> float:
        """Microseconds, from an idle device until it is idle again.

        Calls that are timed follow each other at once, as in a loop. Going through all state would empty the CPU's
        caches, and a GPU at its power limit runs faster after a rest.
        """
        times, margin = [], _CLOCK_MARGIN_SECONDS if mode == Mode.MARK_CALL else 0

        def timed() -> None:
            _spin(margin)
            start = time.perf_counter()
            result = self.shadows.call(*self._args, **self._kwargs)
            self._synchronize()
            times.append((time.perf_counter() - start) * 1e6)
            del result
            _spin(margin)

        self._synchronize()
        self.compiled.begin_call(mode in (Mode.MARK, Mode.MARK_STEPS), mode == Mode.MARK_STEPS)
        self.engine.call(timed, mode.native)
        self._rewinder.rewind(is_quick=is_followed_at_once)
        return times[0]

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def _spin(seconds: float) -> None:
    """A core that has slept is slow for a while."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


class _Turn:
    """Torch has one profiler for the process, so one profile runs at a time."""

    def __init__(self) -> None:
        self.calls: _Calls | None = None
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._abandoned: list[_Calls] = []  # never freed
        os.register_at_fork(after_in_child=self._after_fork)

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        if torch._C._autograd._profiler_enabled() or not self._lock.acquire(blocking=False):
            raise RuntimeError("respool.profile cannot run inside torch.profiler or another profile: end that first")
        try:
            self._thread = threading.get_ident()
            yield
        finally:
            self.calls = self._thread = None
            self._lock.release()

    def _after_fork(self) -> None:
        if self._thread == threading.get_ident():
            return  # the profiled call has forked, and goes on in the child
        calls, self.calls, self._thread, self._lock = self.calls, None, None, threading.Lock()
        if calls:
            self._abandoned.append(calls)
            calls.abandon()


_turn = _Turn()


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ValueError(f"{name} must be a whole number of 0 or more, not {reprlib.repr(value)}")
