"""The `flux` job with weights in other libraries' formats, beside each one's own eager run. Prints a Markdown table.

python -m benchmarks.quantised [--formats NAME ...] [--compile] [--small]

Each format has a process of its own. They set up together, and take turns to be timed. A step is the median of
synchronised calls, once warm. The exit status is 1 if any bits differ.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

import respool
from benchmarks import jobs
from benchmarks.formats import FORMATS
from respool._common.measure import device_name, timed_calls

PLAIN = "bfloat16"
USUAL = ("torchao dynamic FP8", "GGUF Q4_K", "GGUF Q8_0", "layerwise casting", "torchao int8")
WARM_SECONDS = 2  # after the job, for the background thread
COMPILE_SECONDS = 180

Row = dict[str, str]


def _step(model: Callable[..., object], job: jobs.Job, device: str) -> str:
    return f"{statistics.median(timed_calls(model, job.calls, torch.device(device), 0.5)) * 1e3:.2f}"


def _stages(name: str, device: str, small: bool) -> Iterator[Row]:
    """Set-up, respool's turn, compiling, and torch.compile's turn."""
    torch.manual_seed(0)
    job = jobs.JOBS["flux"](device, small)
    if name != PLAIN:
        torch.nn.Module.to(job.model, torch.bfloat16)
        FORMATS[name](job.model)
        job.calls = [{key: _as_bfloat16(value) for key, value in call.items()} for call in job.calls]
    sizes, _ = jobs.warm_libraries(job, device)
    yield {"weights": name}

    eager, eager_step = jobs.Pass(job.model, job, device, sizes), _step(job.model, job, device)
    ours = jobs.Pass(respool.accelerate(job.model), job, device, sizes)
    summary = respool.explain(job.model).to_dict()
    deadline = time.monotonic() + WARM_SECONDS
    while time.monotonic() < deadline:
        warm = jobs.Pass(job.model, job, device, sizes)
    yield {
        "eager ms": eager_step,
        "respool ms": _step(job.model, job, device),
        "job over eager": f"{eager.seconds / ours.seconds:.2f}x",
        "replayed": f"{summary['replayed_calls']} of {summary['calls']}",
        "bits": "equal" if ours.has_bits_of(eager) and warm.has_bits_of(eager) else "differ",
    }

    compiled = torch.compile(respool.restore(job.model))
    for inputs in job.calls[:3]:
        compiled(**inputs)
    yield {}
    yield {"torch.compile ms": _step(compiled, job, device)}


def _as_bfloat16(value: object) -> object:
    return value.bfloat16() if isinstance(value, torch.Tensor) else value


def _serve(pipe: Connection, *arguments: Any) -> None:
    with torch.no_grad(), jobs.empty_caches():
        stages = _stages(*arguments)
        while pipe.recv():
            pipe.send(next(stages))


class Worker:
    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()
        self.row: Row = {}

    def start_stage(self) -> None:
        self.pipe.send(True)

    def finish_stage(self) -> None:
        self.row |= self.pipe.recv()

    def take_turn(self) -> None:
        self.start_stage()
        self.finish_stage()


def _time_compiled(workers: list[Worker]) -> None:
    deadline = time.monotonic() + COMPILE_SECONDS
    compiled = []
    for worker in workers:
        worker.start_stage()
    for worker in workers:
        try:
            if worker.pipe.poll(max(deadline - time.monotonic(), 0)):
                worker.finish_stage()
                compiled.append(worker)
            else:
                worker.process.kill()
                worker.row["torch.compile ms"] = f"not done in {COMPILE_SECONDS} s"
        except EOFError:
            worker.row["torch.compile ms"] = "fails"
    for worker in compiled:
        worker.take_turn()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=USUAL, metavar="NAME")
    parser.add_argument("--compile", action="store_true", help="also time a step under torch.compile")
    parser.add_argument("--small", action="store_true", help="a narrow model, for a CPU")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    print(f"{device_name(torch.device(arguments.device))}, torch {torch.__version__}\n")
    workers = [Worker(name, arguments.device, arguments.small) for name in (PLAIN, *arguments.formats)]
    try:
        for stage in (Worker.start_stage, Worker.finish_stage, Worker.take_turn):
            for worker in workers:
                stage(worker)
        if arguments.compile:
            _time_compiled(workers)
    finally:
        for worker in workers:
            worker.process.kill()
    print("|", " | ".join(workers[0].row), "|\n" + "|---" * len(workers[0].row) + "|")
    for worker in workers:
        print("|", " | ".join(worker.row.values()), "|")
    return any(worker.row["bits"] != "equal" for worker in workers)


if __name__ == "__main__":
    sys.exit(main())
