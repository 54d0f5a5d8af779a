"""Measure one workload in this process. benchmarks.run starts it, with cold caches, once for each workload.

Each result is appended to a file as soon as it is known, so a later crash loses nothing.
"""

import dataclasses
import gc
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable

import torch

import respool
from benchmarks import zoo
from benchmarks.results import RUNNERS, Result
from benchmarks.turns import end_turn, take_turn
from respool._loader import build_if_missing
from respool._measure import WARM_UP_CALLS, device_name, snapshot, timed_call, timed_calls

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
    def __init__(self, name: str, device: torch.device, small: bool, lock: int | None) -> None:
        self.name, self.device, self.lock = name, device, lock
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
        self.eager_seconds = 0.0

    def take_reference(self) -> None:
        """Eager's bits. These calls also absorb the start-up of cuBLAS and cuDNN."""
        self.expected = [snapshot(self.model(**inputs)) for inputs in self.compared]

    def measure(self, result: Result) -> None:
        if result.runner == "eager":
            self.eager_seconds = self._measure(result, lambda: self.model)
            result.warm_up_s = None
        elif result.runner == "compile":
            self._measure(result, lambda: torch.compile(self.model, mode="reduce-overhead"))
        else:
            self._measure_respool(result)

    def _measure_respool(self, result: Result) -> None:
        build_if_missing()  # a part of installing; loading the engine is a part of warm-up
        try:
            self._measure(result, lambda: respool.accelerate(self.model))
            explanation = respool.explain(self.model)
            result.explain, result.explain_text = explanation.to_dict(), str(explanation)
            result.warm_calls_replayed = result.explain["replayed_calls"] >= result.timed_calls + COMPARED_INPUTS
        finally:
            respool.restore(self.model)

    def _measure(self, result: Result, prepare: Callable[[], Callable[..., object]]) -> float:
        if result.runner != "compile":
            take_turn(self.lock)
        if self.memory:
            self.memory.begin(result)
        start = time.perf_counter()
        model = prepare()
        for inputs in self.warm_up:
            timed_call(model, inputs, self.device)
        result.warm_up_s = time.perf_counter() - start - WARM_UP_CALLS * self.eager_seconds

        take_turn(self.lock)
        times = timed_calls(model, self.rotating, self.device, TIMING_SECONDS)
        median = statistics.median(times)
        result.median_ms, result.slowest_ms, result.timed_calls = median * 1e3, max(times) * 1e3, len(times)
        if self.memory:
            self.memory.end(result)
        result.same_bits = [snapshot(model(**inputs)) for inputs in self.compared] == self.expected
        return median


def main(
    model: str, runners: list[str], mode: str, small: bool, device: str | None, out: str, lock: int | None
) -> None:
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if target.type == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda: torch sees no GPU")
    setting = f"{device_name(target)}; torch {torch.__version__}; {mode}{'; small models' if small else ''}"
    workload = Workload(model, target, small, lock)
    with getattr(torch, mode)():
        workload.take_reference()
        for runner in (name for name in RUNNERS if name in runners):
            result = Result(model, runner, setting)
            try:
                workload.measure(result)
            except Exception as error:
                traceback.print_exc()
                result.error = f"{type(error).__name__}: {error}".splitlines()[0]
            with open(out, "a") as file:
                print(json.dumps(dataclasses.asdict(result)), file=file)
    end_turn(lock)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
