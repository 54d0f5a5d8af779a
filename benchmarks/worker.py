"""Measure some runners on one workload in this process. benchmarks.run starts it, with cold caches.

Each result is sent as soon as it is known, so a later crash loses nothing.
"""

import contextlib
import fcntl
import functools
import gc
import itertools
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

import respool
from benchmarks import yardsticks, zoo
from benchmarks.overhead import Overhead, overhead
from benchmarks.results import COMPILE_MODES, Result
from benchmarks.turns import turn
from respool._common.measure import WARM_UP_CALLS, device_name, snapshot, timed_call, timed_calls
from respool._loader.load import build_if_missing
from respool.kernels._policy import Precision

ROTATING_INPUTS = 6
COMPARED_INPUTS = 3
TIMING_SECONDS = 1.5


class DeviceMemory:
    """Peaks above what was held at construction. Graph pools show only in the reserved figure."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.release()
        self.reserved = torch.cuda.memory_reserved(device)
        self.allocated = torch.cuda.memory_allocated(device)

    def release(self) -> None:
        gc.collect()
        torch.cuda.synchronize(self.device)
        torch._C._cuda_clearCublasWorkspaces()  # one a stream, kept for ever: each runner pays for its own
        torch.cuda.empty_cache()

    def begin(self, result: Result) -> None:
        self.release()
        torch.cuda.reset_peak_memory_stats(self.device)
        result.leftover_bytes = torch.cuda.memory_reserved(self.device) - self.reserved

    def end(self, result: Result) -> None:
        result.reserved_bytes = torch.cuda.max_memory_reserved(self.device) - self.reserved
        result.allocated_bytes = torch.cuda.max_memory_allocated(self.device) - self.allocated


class Workload:
    def __init__(self, name: str, device: torch.device, small: bool, parent: Connection) -> None:
        self.name, self.device, self.parent = name, device, parent
        self.model, make_inputs = zoo.build(name, str(device), small)
        if device.type == "cuda":
            # Casting the weights left holes between them, where one runner's memory would go uncounted.
            self.model.cpu()
            torch.cuda.empty_cache()
            self.model.to(device)
        seeds = iter(range(0, 1000, 10))  # the zoo also uses the few seeds after each
        self.warm_up, self.rotating, self.compared = (
            [make_inputs(next(seeds)) for _ in range(count)]
            for count in (WARM_UP_CALLS, ROTATING_INPUTS, COMPARED_INPUTS)
        )
        self.memory = DeviceMemory(device) if device.type == "cuda" else None
        self.float64: torch.Tensor | None = None

    def take_reference(self) -> None:
        """Eager's bits. These calls also absorb the start-up of cuBLAS and cuDNN."""
        self.expected = [snapshot(self.model(**inputs)) for inputs in self.compared]
        self.eager_seconds = timed_call(self.model, self.compared[0], self.device)

    def take_float64(self) -> None:
        try:
            self.float64 = yardsticks.in_float64(self.model, self.compared[0])
        except Exception as error:  # out of memory, say, which should not cost the times
            print(f"{self.name} has no result in float64, and so no errors: {error!r:.300}", file=sys.stderr)

    def measure(self, result: Result) -> None:
        """A compiler waits for its turn after its warm-up. The others must have the turn already."""
        if result.runner == "eager":
            self.eager_seconds = self._measure(result, lambda: self.model)
            result.warm_up_s = None
        elif result.runner == "floor":
            result.median_ms = yardsticks.heavy_seconds(self.model, self.compared[:2], self.device) * 1e3
        elif result.runner in COMPILE_MODES:
            self._measure(result, functools.partial(torch.compile, self.model, mode=COMPILE_MODES[result.runner]))
        else:
            self._measure_respool(result, "fast" if result.runner == "fast" else "exact")

    def _measure_respool(self, result: Result, precision: Precision) -> None:
        build_if_missing()  # a part of installing; loading the engine is a part of warm-up
        try:
            self._measure(result, lambda: respool.accelerate(self.model, precision, background=False))
            explanation = respool.explain(self.model)
            result.explain, result.explain_text = explanation.to_dict(), str(explanation)
            result.warm_calls_replayed = result.explain["replayed_calls"] >= result.timed_calls + COMPARED_INPUTS
        finally:
            respool.restore(self.model)
        if precision == "fast":
            result.warm_up_s = None  # it may have found the kernels of `exact` compiled
            result.against_exact = self._compare_precisions()

    def _compare_precisions(self) -> Overhead:
        """One model runs both in turns, since a device's speed drifts by more than they differ."""
        times: dict[Precision, list[float]] = {"exact": [], "fast": []}
        shared = self.model  # through `self`, the inputs would count as state
        models = {
            precision: respool.accelerate(lambda **inputs: shared(**inputs), precision, background=False)
            for precision in times
        }
        for model, inputs in itertools.product(models.values(), self.warm_up):
            model(**inputs)
        deadline = time.perf_counter() + 2 * TIMING_SECONDS
        while time.perf_counter() < deadline:
            for inputs, order in zip(self.rotating, itertools.cycle([list(times), list(times)[::-1]])):
                for precision in order:
                    times[precision].append(timed_call(models[precision], inputs, self.device))
        for precision, model in models.items():
            if (explanation := respool.explain(model)).to_dict()["replayed_calls"] < len(times[precision]):
                raise RuntimeError(f"not every call replayed while the precisions took turns\n{explanation}")
        return overhead(times["fast"], times["exact"])

    def _measure(self, result: Result, prepare: Callable[[], Callable[..., object]]) -> float:
        if self.memory:
            self.memory.begin(result)
        start = time.perf_counter()
        model = prepare()
        for inputs in self.warm_up:
            timed_call(model, inputs, self.device)
        result.warm_up_s = time.perf_counter() - start - WARM_UP_CALLS * self.eager_seconds

        with turn(self.parent) if result.runner in COMPILE_MODES else contextlib.nullcontext():
            times = timed_calls(model, self.rotating, self.device, TIMING_SECONDS)
        median = statistics.median(times)
        result.median_ms, result.slowest_ms, result.timed_calls = median * 1e3, max(times) * 1e3, len(times)
        if self.memory:
            self.memory.end(result)
        result.same_bits = [snapshot(model(**inputs)) for inputs in self.compared] == self.expected
        if self.float64 is not None:
            result.float64_error = yardsticks.relative_error(model(**self.compared[0]), self.float64)
        return median


def main(
    model: str, runners: list[str], mode: str, small: bool, device: str | None, connection: int, building: str
) -> None:
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda: torch sees no GPU")
    setting = f"{device_name(target)}; torch {torch.__version__}; {mode}{'; small models' if small else ''}"
    parent = Connection(connection)
    zoo.build(model, "meta", small=True)  # for its imports, which need not wait for the lock
    with open(building, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a model is built in float32, and the GPU cannot hold that for all workers
        workload = Workload(model, target, small, parent)
    with getattr(torch, mode)():
        workload.take_reference()
        with contextlib.nullcontext() if runners[0] in COMPILE_MODES else turn(parent):
            if "fast" in runners:
                workload.take_float64()
            for runner in runners:
                result = Result(model, runner, setting)
                try:
                    workload.measure(result)
                except Exception as error:
                    traceback.print_exc()
                    result.error = f"{type(error).__name__}: {error}".splitlines()[0]
                parent.send(result)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
