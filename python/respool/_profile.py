"""profile and Profiler. They make the calls; the engine marks them, torch's profiler times them, src/report reads."""

import contextlib
import enum
import json
import reprlib
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from respool import _entries, _peaks, _reports, _signposts
from respool._measure import device_name
from respool._profile_compiled import CompiledCalls
from respool._reports import Report
from respool._saved_state import SavedState, save_generators
from respool._twins import Pace, Twins

_MOST_WARM_UP_CALLS = 24
_MOST_TIMED_CALLS = 7
_TIMING_SECONDS = 0.2
# A kernel whose launch is not traced belongs to the call that it ran in, and the device's clock can be off.
_CLOCK_MARGIN_SECONDS = 3e-4

_turn = threading.Lock()  # torch has one profiler for the process


class _Duty(enum.IntEnum):
    """Numbered as the engine knows them."""

    FOLLOW = 0
    JOURNAL = 1
    MARK_CALL = 2
    MARK = 3
    MARK_STEPS = 4


def profile(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Where the time of `model(*args, **kwargs)` goes, by module: in an eager call, and in a replay."""
    return Profiler().run(model, *args, **kwargs)


class Profiler:
    """Profiles `replays` calls in each section, and reports their mean. `depth` limits the levels of modules."""

    def __init__(self, replays: int = 1, eager: bool = True, depth: int | None = None) -> None:
        _check_count("replays", replays)
        if depth is not None:
            _check_count("depth", depth)
        if not replays and not eager:
            raise ValueError("with replays=0 and eager=False there is nothing to profile")
        self.replays, self.eager, self.depth = replays, eager, depth

    def run(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """Calls a module, a pipeline, a method or a function many times, without grad, and puts all state back."""
        with tempfile.TemporaryDirectory(prefix="respool-profile-") as folder:
            return _reports.assemble(self.capture(Path(folder), model, *args, **kwargs))

    def capture(self, folder: Path, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Path:
        """Leaves the raw traces and notes that `run` makes its report from in a folder. Returns their index."""
        if not callable(model) or isinstance(model, type):
            raise TypeError(
                f"respool.profile takes a torch.nn.Module, a pipeline or a function, not {reprlib.repr(model)}"
            )
        with _only_profiler(), torch.no_grad():
            calls = _Calls(model, args, kwargs, folder)
            sections = []
            with calls.undone():
                if self.eager:
                    sections.append(calls.eager_section(max(self.replays, 1)))
                if self.replays:
                    calls.warm_up()
                    sections.append(calls.replay_section(self.replays))
                fallbacks = calls.twins.fallbacks()
            index = {
                "title": _entries.title_of(model),
                "depth": _reports.NO_LIMIT if self.depth is None else min(self.depth, _reports.NO_LIMIT),
                "scopes": calls.engine.scopes(),
                "fallbacks": fallbacks,
                "warnings": calls.warnings,
                **({"rank": torch.distributed.get_rank()} if calls.has_peers else {}),
                "sections": sections,
                **_describe_device(calls.device, sections),
            }
            calls.compiled.attribute(index)
        path = folder / "capture.json"
        path.write_text(json.dumps(index, ensure_ascii=False), encoding="utf-8", errors="replace")
        return path


class _Calls:
    """One call, made again and again from the same state."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], folder: Path) -> None:
        self._args, self._kwargs, self._folder = args, kwargs, folder
        self._roots = [("model", model), ("argument", args), ("argument", kwargs)]
        self._original = SavedState(self._roots)
        self._between_calls = SavedState(self._roots[1:])
        self._restore_generators = save_generators()
        self._gpus: list[torch.device] = []
        self.engine = _entries.engine().profiling.Profile()
        self.twins = Twins(model, self._original)
        self.compiled = CompiledCalls()
        self.device = torch.device("cpu")
        self.warnings: list[str] = []
        # Ranks must make the same number of calls, whatever their times and verdicts, or a collective would hang.
        self.has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        for path, module in self.twins.named_modules():
            self.engine.name_module(module, path)
        for tensor in self._original.tensors:
            self.engine.keep_layout(tensor)
        try:
            _signposts.listener = _entries.engine().profiling
            with self.twins.installed(), self.compiled.held_back(self.twins):
                self._settle()
                yield
        finally:
            _signposts.listener = None
            self._original.restore()

    def warm_up(self) -> None:
        if self.compiled.is_used:
            return self.compiled.warm_up(lambda: self._call(_Duty.FOLLOW))
        self.twins.set_pace(Pace.WARMING)
        progress = None
        for _ in range(_MOST_WARM_UP_CALLS):
            self._call(_Duty.FOLLOW)
            if progress == (progress := self.twins.progress()) and not self.has_peers:
                break
        self.twins.set_pace(Pace.SETTLED)

    def eager_section(self, count: int) -> dict[str, Any]:
        with self.twins.lifted():
            section, leads_in = self._time("eager")
            if self._gpus:  # marks slow the host, and kernels can do without: one more call tells what launches which
                section |= self._trace("eager", _Duty.MARK_CALL, count, leads_in)
        if self._gpus:
            return section | {"ops": self._trace("ops", _Duty.MARK, 1, leads_in)}
        return section | self._trace("eager", _Duty.MARK, count, leads_in)

    def replay_section(self, count: int) -> dict[str, Any]:
        section, leads_in = self._time("replay")
        section |= self._trace("replay", _Duty.MARK, count, leads_in)
        has_graphs = self.compiled.is_captured or any(note["kind"] == "graph" for note in section["notes"])
        if has_graphs or self.has_peers:
            self._call(_Duty.MARK_STEPS)  # so that the allocator has the steps' memory at hand
            self.engine.take_notes()
            steps = self._trace("steps", _Duty.MARK_STEPS, 1, leads_in)
            section |= {"steps": steps} if has_graphs else {}
        return section

    def _time(self, name: str) -> tuple[dict[str, Any], bool]:
        """A section with its elapsed time, and whether a call should lead into its traces."""
        times: list[float] = []
        while len(times) < _MOST_TIMED_CALLS and (self.has_peers or sum(times) < _TIMING_SECONDS * 1e6):
            times.append(self._call(_Duty.FOLLOW, is_followed_at_once=bool(times)))
        elapsed = statistics.median(times)
        # The first launches under the profiler take milliseconds, and starting it has emptied the CPU's caches.
        leads_in = bool(self._gpus) or self.has_peers or elapsed < _TIMING_SECONDS * 1e6
        return {"name": name, "elapsed_us": elapsed}, leads_in

    def _settle(self) -> None:
        """What the first call builds on the model, such as a table, stays until the end."""
        self.twins.set_pace(Pace.EAGER)
        self._call(_Duty.JOURNAL)
        self._between_calls = SavedState(self._roots)
        self._call(_Duty.JOURNAL)
        devices = [torch.device(name) for name in self.engine.devices()]
        self._gpus = [device for device in devices if device.type == "cuda"]
        self.device = next(iter(self._gpus), self.device)
        if others := {device.type for device in devices} - {"cpu", "cuda", "meta"}:
            self.warnings.append(f"Ops on {', '.join(sorted(others))} show the time that the host spent in them.")

    def _trace(self, name: str, duty: _Duty, count: int, leads_in: bool) -> dict[str, Any]:
        file = f"{name}.json"
        with _torch_profiler(self._folder / file, bool(self._gpus), sees_launches=duty != _Duty.MARK_CALL):
            if leads_in:
                self._call(_Duty.FOLLOW, is_followed_at_once=True)
            times = [self._call(duty, is_followed_at_once=left > 1) for left in range(count, 0, -1)]
        return {
            "trace": file,
            "calls": count,
            "profiled_us": statistics.median(times),
            "notes": self.engine.take_notes(),
        }

    def _call(self, duty: _Duty, is_followed_at_once: bool = False) -> float:
        """Microseconds, from an idle device until it is idle again.

        Calls that are timed follow each other at once, as in a loop. Going through all state would empty the CPU's
        caches, and a GPU at its power limit runs faster after a rest.
        """
        times, margin = [], _CLOCK_MARGIN_SECONDS if duty == _Duty.MARK_CALL else 0

        def timed() -> None:
            _spin(margin)
            start = time.perf_counter()
            result = self.twins.call(*self._args, **self._kwargs)
            self._synchronize()
            times.append((time.perf_counter() - start) * 1e6)
            del result
            _spin(margin)

        try:
            self._synchronize()
            self.compiled.begin_call(duty >= _Duty.MARK, duty == _Duty.MARK_STEPS)
            self.engine.call(timed, duty)
        finally:
            self.engine.undo()
            self._between_calls.restore_usual() if is_followed_at_once else self._between_calls.restore()
            self._restore_generators()
        return times[0]

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def _spin(seconds: float) -> None:
    """A core that has slept is slow for a while."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@contextlib.contextmanager
def _only_profiler() -> Iterator[None]:
    if torch._C._autograd._profiler_enabled() or not _turn.acquire(blocking=False):
        raise RuntimeError("respool.profile cannot run inside torch.profiler or another profile: end that first")
    try:
        yield
    finally:
        _turn.release()


@contextlib.contextmanager
def _torch_profiler(path: Path, on_gpu: bool, sees_launches: bool) -> Iterator[None]:
    """Takes kernels, their launches and the engine's marks. Leaving out all else is what keeps it light."""
    autograd: Any = torch._C._autograd
    settings: Any = torch.autograd.profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True)
    config, activities = settings.config(), settings.kineto_activities
    autograd._prepare_profiler(config, activities)
    autograd._enable_profiler(config, activities, {torch._C._profiler.RecordScope.STATIC_RUNTIME_OP})
    tracing = _entries.engine().profiling
    try:
        if on_gpu:
            tracing.trace_only_launches() if sees_launches else tracing.trace_no_calls()
        yield
    finally:
        result = autograd._disable_profiler()
        if on_gpu:
            tracing.trace_no_calls()
    result.save(str(path))


def _describe_device(device: torch.device, sections: list[dict[str, Any]]) -> dict[str, Any]:
    notes = (note for section in sections for note in section.get("ops", section.get("steps", section))["notes"])
    types = {note["results"][0]["type"] for note in notes if note.get("results") and len(note["inputs"]) > 1}
    with torch.autocast(device.type, enabled=False):
        rates = [
            {"type": name, "flops_per_us": _peaks.flops_per_us(device, dtype)}
            for name, dtype in _peaks.FLOAT_TYPES.items()
            if name in types
        ]
    bandwidth = _peaks.bytes_per_us(device)
    return {"device": device_name(device), "device_type": device.type, "bytes_per_us": bandwidth, "matmul_rates": rates}


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ValueError(f"{name} must be a whole number of 0 or more, not {reprlib.repr(value)}")
