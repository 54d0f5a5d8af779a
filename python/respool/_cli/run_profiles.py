"""`respool run --profile`: watches some of the script's own calls, and makes the reports at the end.

It makes no call, and changes nothing about how one warms up.
"""

import functools
import os
import statistics
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from respool._accelerate.advice import fallback_message
from respool._accelerate.explain import Explanation
from respool._loader import load
from respool._model import entries
from respool._profile import capture, signposts
from respool._profile.capture import Json, Mode
from respool._profile.torch_profiler import SharedProfiler, Tracing
from respool._reports.report import Report, assemble, with_tag

_EAGER_CALLS = 3  # two recordings, and the verification
_WARM_REPLAY = 3  # the first replays tune their plans, and find the caches cold
_MAX_WASTED_TRACES = 8
_MAX_FOLLOWED_CALLS = 256


class _Counts(NamedTuple):
    """Over all the regions of a module."""

    recordings: int
    trusted: int
    untried: int  # plans that are trusted and have not replayed yet
    replays: int
    inner_calls: int


@dataclass
class _Sample:
    section: Json
    trace: bytes
    warning: str = ""


@dataclass
class _Subject:
    """A module that the script calls from outside."""

    title: str
    model: int
    device: torch.device
    engine: Any
    lock: threading.Lock = field(default_factory=threading.Lock)  # of the one thread that may use `engine`
    calls: int = 0
    replays: int = 0  # calls in which something replayed, and nothing warmed up
    wasted: int = 0
    is_ready: bool = False  # the last call gives reason to expect such a call
    is_warm: bool = False  # the sample of the replay needs no replacing
    samples: dict[str, _Sample] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)  # of replays without the profiler
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    problem: str = "each of its calls failed"

    @property
    def lacks_steps(self) -> bool:
        notes = self.samples["replay"].section["notes"] if "replay" in self.samples else ()
        return "steps" not in self.samples and any(note["kind"] == "graph" for note in notes)

    @property
    def is_done(self) -> bool:
        is_complete = self.is_warm and not self.lacks_steps and bool(self.times)
        return is_complete or self.calls >= _MAX_FOLLOWED_CALLS or self.wasted >= _MAX_WASTED_TRACES

    def next_mode(self, counts: _Counts) -> Mode:
        if not counts.trusted and not counts.inner_calls and (self.calls <= _EAGER_CALLS or not self.samples):
            return Mode.MARK_PYTHON
        if not self.is_ready:
            return Mode.FOLLOW if self.samples else Mode.MARK_PYTHON
        if self.lacks_steps:
            return Mode.MARK_STEPS
        wants_replay = "replay" not in self.samples or (not self.is_warm and self.replays >= _WARM_REPLAY - 1)
        return Mode.MARK if wants_replay else Mode.FOLLOW


class RunProfiles:
    def __init__(self, path: Path, rank: int | None, model_of: Callable[[nn.Module], int | None]) -> None:
        """`model_of` gives the number of the model that a module belongs to, if its call may be watched."""
        self._path, self._rank, self._model_of = path, rank, model_of
        self._engine = load.engine().profiling
        self._profiler = SharedProfiler()
        self._subjects: list[_Subject] = []
        self._by_module: dict[int, tuple[weakref.ref[nn.Module], _Subject]] = {}
        signposts.listener = self._engine
        self._engine.observe_calls(self._before_call)
        os.register_at_fork(after_in_child=lambda: self._engine.observe_calls(None))

    def save(self, calls_of: Callable[[int], int]) -> list[str]:
        """The model that was called most gets the path itself. Returns lines for the summary."""
        self._engine.observe_calls(None)
        # Of a model whose parts the script calls one by one, the part that it called most.
        chosen = {each.model: each for each in sorted(self._subjects, key=lambda s: (bool(s.samples), s.calls))}
        lines = []
        counts: Counter[str] = Counter()
        for subject in sorted(chosen.values(), key=lambda each: (-calls_of(each.model), each.model)):
            title = subject.title
            if not subject.samples:
                lines.append(f"{title} was not profiled: {subject.problem}.")
                continue
            tag = f"{title}{counts[title] + 1}" if counts[title] else title
            path = with_tag(self._path, tag) if counts else self._path
            counts[title] += 1
            try:
                self._report_of(subject).save(path)
                lines.append(f"the profile of {title} is in {path}.")
            except OSError as error:
                lines.append(f"cannot write {path}: {error.strerror}")
            except Exception as error:  # as when the script has left its GPU unusable
                lines.append(f"{title} was not profiled: {_summary_of(error)}.")
        return lines

    def _before_call(self, module: nn.Module) -> Callable[[bool], None] | None:
        subject = self._subject_of(module)
        if subject is None or subject.is_done or (subject.device.type == "cuda" and _is_capturing()):
            return None
        return _WatchedCall(subject, module, self._profiler).finish

    def _subject_of(self, module: nn.Module) -> _Subject | None:
        known = self._by_module.get(id(module))
        if known and known[0]() is module:
            return known[1]
        if (model := self._model_of(module)) is None:
            return None
        device = next((p.device for p in module.parameters() if p.is_cuda), torch.device("cpu"))
        subject = _Subject(type(module).__name__, model, device, _engine_for(module))
        self._by_module[id(module)] = weakref.ref(module), subject
        self._subjects.append(subject)
        return subject

    def _report_of(self, subject: _Subject) -> Report:
        samples = dict(subject.samples)
        sections = [dict(samples[name].section) for name in ("eager", "replay") if name in samples]
        warnings = [sample.warning for sample in samples.values() if sample.warning]
        if "eager" not in samples:
            warnings.append("There is no eager section, since no call could be watched before the model replayed.")
        if "replay" not in samples:
            warnings.append("There is no replay section. Replay starts with the script's fourth call of a kind.")
            causes = ((each["module"] or subject.title, each["reason"], each["where"]) for each in subject.fallbacks)
            warnings += [fallback_message(*cause, "") for cause in causes][:3]
        else:
            sections[-1] |= {"elapsed_us": statistics.median(subject.times)} if subject.times else {}
            sections[-1] |= {"steps": samples["steps"].section} if "steps" in samples else {}
        if subject.lacks_steps:
            warnings.append("The kernels of CUDA graphs have no modules, which takes one more call of the script's.")
        with capture.temporary_folder() as folder, torch.no_grad():
            for sample in samples.values():
                (folder / sample.section["trace"]).write_bytes(sample.trace)
            index = {
                "title": subject.title,
                "scopes": subject.engine.scopes(),
                "fallbacks": subject.fallbacks,
                "warnings": warnings,
                **({} if self._rank is None else {"rank": self._rank}),
                "sections": sections,
                **capture.describe_device(subject.device, sections),
            }
            return assemble(capture.write_index(folder, index))


def _never_fails(step: Callable[..., None]) -> Callable[..., None]:
    """What goes wrong with a profile is no concern of the script's. An interrupt is."""

    @functools.wraps(step)
    def guarded(call: "_WatchedCall", *args: Any) -> None:
        try:
            step(call, *args)
        except BaseException as error:
            call.give_up(_summary_of(error))
            if not isinstance(error, OSError | RuntimeError) or isinstance(error, TimeoutError):
                raise

    return guarded


class _WatchedCall:
    """Every call is followed through its modules, since a plan learns them while it is recorded. A few are traced."""

    def __init__(self, subject: _Subject, module: nn.Module, profiler: SharedProfiler) -> None:
        self._subject, self._module, self._profiler = subject, module, profiler
        self._process = os.getpid()
        self._mode = Mode.FOLLOW
        self._tracing: Tracing | None = None
        self._has_profiler = False
        self._has_turn = subject.lock.acquire(blocking=False)
        self._engine = subject.engine if self._has_turn else _engine_for(module)
        self._start()

    @_never_fails
    def _start(self) -> None:
        subject = self._subject
        subject.calls += 1
        if self._has_turn:
            self._before = _counts_of(_regions_of(self._module))
            mode = subject.next_mode(self._before)
            self._has_profiler = mode != Mode.FOLLOW and self._profiler.borrow(self._give_way)
            if self._has_profiler:
                self._mode, self._tracing = mode, Tracing(torch._C._autograd, subject.device.type == "cuda")
            elif mode != Mode.FOLLOW:
                subject.problem = _PROFILER_IN_USE
            self._wait_for_device()
        self._engine.begin(self._mode.native)
        self._started = time.perf_counter()

    @_never_fails
    def finish(self, has_succeeded: bool) -> None:
        if self._has_turn and has_succeeded and os.getpid() == self._process:
            self._wait_for_device()
            elapsed = (time.perf_counter() - self._started) * 1e6
            self._engine.end()
            self._judge(elapsed)
        self._end()

    def give_up(self, problem: str) -> None:
        self._subject.problem = problem
        self._subject.wasted += 1
        self._end()

    def _give_way(self) -> None:
        """The model's own code is about to start torch's profiler."""
        self._subject.wasted = _MAX_WASTED_TRACES
        self.give_up(_PROFILER_IN_USE)

    def _end(self) -> None:
        self._engine.end()
        try:
            # A forked child must keep away from CUDA.
            if (tracing := self._tracing) and (os.getpid() == self._process or self._subject.device.type == "cpu"):
                self._tracing = None
                self._subject.wasted += 1
                tracing.stop(None)
        finally:
            if self._has_profiler:
                self._has_profiler = False
                self._profiler.give_back()
            if self._has_turn:
                self._has_turn = False
                self._engine.take_notes()
                self._subject.lock.release()

    def _judge(self, elapsed: float) -> None:
        subject, before = self._subject, self._before
        regions = _regions_of(self._module)
        after = _counts_of(regions)
        is_recorded = after.recordings > before.recordings
        # The first replay on a GPU tries several ways to run the plan.
        is_tuning = subject.device.type == "cuda" and after.untried < before.untried
        is_replay = (
            after.replays > before.replays and after.trusted == before.trusted and not (is_recorded or is_tuning)
        )
        subject.replays += is_replay
        has_advanced = after.replays != before.replays or after.trusted != before.trusted
        subject.is_ready = after.trusted > 0 and has_advanced and not is_recorded
        if not subject.is_warm:
            replays_whole = any(region["last_replayed"] for path, _, region in regions if not path)
            described = [] if replays_whole else Explanation("", regions, None).to_dict()["regions"]
            subject.fallbacks = [region for region in described if region["reason"]]
        if self._mode == Mode.MARK_PYTHON and after.replays == before.replays:
            is_plain = after.inner_calls == before.inner_calls
            if (time_of_python := self._engine.python_us()) and (is_plain or "eager" not in subject.samples):
                warning = _WARMING_UP if is_recorded or not is_plain else ""
                self._keep("eager", time_of_python if subject.device.type == "cpu" else 0, warning)
        elif self._mode == Mode.MARK and is_replay:
            self._keep("replay", elapsed, "")
            subject.is_warm = subject.replays >= _WARM_REPLAY
        elif self._mode == Mode.MARK_STEPS and is_replay:
            self._keep("steps", elapsed, "")
        elif self._mode == Mode.FOLLOW and is_replay:
            subject.times.append(elapsed)

    def _keep(self, name: str, elapsed: float, warning: str) -> None:
        assert self._tracing
        # `tempfile.gettempdir` would settle its answer before the script has had its say.
        with capture.temporary_folder(os.environ.get("TMPDIR") or "/tmp") as folder:
            tracing, self._tracing, path = self._tracing, None, folder / f"{name}.json"
            tracing.stop(path)
            section = {"name": name, "trace": path.name, "calls": 1, "elapsed_us": elapsed, "profiled_us": elapsed}
            section["notes"] = self._engine.take_notes()
            self._subject.samples[name] = _Sample(section, path.read_bytes(), warning)

    def _wait_for_device(self) -> None:
        """Synchronises only this thread's stream: waiting for all would break another thread's graph capture."""
        if self._subject.device.type == "cuda":
            torch.cuda.current_stream(self._subject.device).synchronize()


_PROFILER_IN_USE = "the script was using torch's profiler"
_WARMING_UP = (
    "The eager section is of a call in which respool was warming up, which lengthens its gaps and its small ops. "
    "The third call of a kind runs at eager's own speed."
)

Regions = list[tuple[str, bool, Json]]


def _engine_for(module: nn.Module) -> Any:
    engine = load.engine().profiling.Profile()
    for path, part in module.named_modules():
        engine.name_module(part, path)
    return engine


def _regions_of(module: nn.Module) -> Regions:
    return [(path, entry.is_root, entry.describe()) for path, entry in entries.named_entries(module)]


def _counts_of(regions: Regions) -> _Counts:
    plans = [plan for _, _, region in regions for plan in region["plans"] if plan["trusted"]]
    return _Counts(
        recordings=sum(region["recordings"] for _, _, region in regions),
        trusted=len(plans),
        untried=sum(not plan["replays"] for plan in plans),
        replays=sum(region["replayed_calls"] for _, _, region in regions),
        inner_calls=sum(region["calls"] for path, _, region in regions if path),
    )


def _is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def _summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
