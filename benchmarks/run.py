"""Eager, respool and torch.compile on the workloads of zoo.py, each with cold caches.

respool, fast       accelerate() with the precisions "exact" and "fast"
async, expandable   respool under the cudaMallocAsync allocator, and with expandable segments
compile, autotune   torch.compile in its modes reduce-overhead and max-autotune
floor               the summed time of eager's matmul, attention and convolution kernels

ms        the median of whole, synchronised model(...) calls on rotating inputs
warm-up   what accelerate() or compile() and the first four calls take beyond four eager calls
reserved  peak device memory, warm-up included, less the weights and inputs; "allocated" misses graph pools
bits      the raw bytes of the outputs against eager's, on inputs that no earlier call of that runner saw
error     with `fast`: the distance from the model in float64, relative and in the 2-norm
in turns  what `fast` adds to the time of `exact` when their calls alternate: the median and its 95% interval

The exit status is 1 if a runner fails or respool's bits differ.
"""

import argparse
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from benchmarks import turns
from benchmarks.results import ALLOCATORS, COMPILE_MODES, RUNNERS, Result, header, ratios, row
from respool._loader.cache_paths import engines_dir

# Importing zoo for its names would cost this process an import of torch.
MODELS = ("bert", "llama", "vit", "resnet", "wan", "flux")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--runners",
        nargs="+",
        choices=[*RUNNERS, "all"],
        default=["respool", "compile"],
        help="default: respool compile. eager always runs, as the reference",
    )
    parser.add_argument("--mode", choices=["no_grad", "inference_mode"], default="no_grad")
    parser.add_argument("--small", action="store_true", help="shrink the models so that a CPU runs them")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write every result here, as it comes")
    parser.add_argument(
        "--deadline", type=float, default=math.inf, metavar="SECONDS", help="then give up what is unfinished"
    )
    parser.add_argument(
        "--together",
        type=Path,
        metavar="LOCK",
        help="set all workloads up and compile them at once, and time each under this lock file when it is ready, "
        "with the others stopped; it is quicker, but stretches torch.compile's warm-up",
    )
    args = parser.parse_args()
    for flag, path in (("--json", args.json), ("--together", args.together)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag} {path}: expected a file in a folder that exists")
    return args


def cold_environment(scratch: Path) -> dict[str, str]:
    """Empty every cache of compiled kernels, but keep the engine."""
    engines_dir().mkdir(parents=True, exist_ok=True)
    (scratch / "respool").mkdir()
    (scratch / "respool" / "engines").symlink_to(engines_dir())
    return os.environ | {
        "RESPOOL_CACHE_DIR": str(scratch / "respool"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "CUDA_CACHE_PATH": str(scratch / "cuda"),  # the driver's, which NVRTC also uses
    }


def allocator_environment(runner: str) -> dict[str, str]:
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return dict.fromkeys(names, ALLOCATORS[runner]) if runner in ALLOCATORS else {}


class Worker:
    """A process that measures some runners on one workload. It leads a group, with the compilers that it starts."""

    def __init__(self, model: str, runners: list[str], args: argparse.Namespace, locks: Path) -> None:
        self.model, self.unreported = model, list(runners)
        self.scratch = tempfile.TemporaryDirectory(prefix="respool-benchmark-", ignore_cleanup_errors=True)
        self.connection, theirs = Pipe()
        with theirs:
            job = dict(model=model, runners=runners, mode=args.mode, small=args.small, device=args.device)
            job |= dict(connection=theirs.fileno(), building=str(locks / model))
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
                env=cold_environment(Path(self.scratch.name)) | allocator_environment(runners[0]),
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def receive(self, report: Callable[[Result], None]) -> object:
        """The next message, or None if the worker is ending."""
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            return None
        if isinstance(message, Result):
            self.unreported.remove(message.runner)
            report(message)
        return message

    def end(self) -> None:
        turns.signal_groups([self.process.pid], signal.SIGKILL)
        self.process.wait()
        self.scratch.cleanup()


class Run:
    """Prints and saves each result as it comes."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.turns = args, turns.Turns(args.together)
        self.deadline = time.monotonic() + args.deadline
        self.workers: list[Worker] = []
        self.results: list[Result] = []

    def measure(self, jobs: list[tuple[str, list[str]]], locks: Path) -> None:
        try:
            while (jobs or self.workers) and time.monotonic() < self.deadline:
                while jobs and (self.args.together or not self.workers):
                    self.workers.append(Worker(*jobs.pop(0), self.args, locks))
                self._serve()
        finally:
            for worker in self.workers:
                worker.end()
        for model, runners in [(worker.model, worker.unreported) for worker in self.workers] + jobs:
            for runner in runners:
                self._report(Result(model, runner, error="not finished by the deadline"))

    def _serve(self) -> None:
        """Takes one message, if any comes within a second."""
        if self.args.together:
            turns.favour_leaders([worker.process.pid for worker in self.workers])
        ready = wait([worker.connection for worker in self.workers], timeout=1)
        worker = next((worker for worker in self.workers if worker.connection in ready), None)
        if worker is None:
            return
        message = worker.receive(self._report)
        if message == turns.WANTS_TURN:
            with self.turns.without([other.process.pid for other in self.workers if other is not worker]):
                worker.connection.send(None)
                while message not in (turns.ENDS_TURN, None):
                    message = worker.receive(self._report)
        if message is None:
            self._retire(worker)

    def _retire(self, worker: Worker) -> None:
        status = worker.process.wait()
        self.workers.remove(worker)
        worker.end()
        for runner in worker.unreported or (["exit"] if status != 0 else []):
            self._report(Result(worker.model, runner, error=f"the process ended with status {status}"))

    def _report(self, result: Result) -> None:
        if not self.results:
            print(f"{result.setting}\n\n{header()}")
        print(row(result), flush=True)
        self.results.append(result)
        self.results.sort(key=lambda result: (MODELS.index(result.model), [*RUNNERS, "exit"].index(result.runner)))
        if self.args.json:
            self.args.json.write_text(json.dumps(list(map(dataclasses.asdict, self.results)), indent=2) + "\n")


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the workers, in groups of their own, must be ended
    runners = [name for name in RUNNERS if name == "eager" or {name, "all"} & set(args.runners)]
    # Neither torch.compile nor the choice of an allocator can be undone, so each gets a process.
    apart = [name for name in runners if name in COMPILE_MODES | ALLOCATORS]
    groups = [[name for name in runners if name not in apart], *([name] for name in apart)]
    run = Run(args)
    with tempfile.TemporaryDirectory(prefix="respool-benchmark-") as locks:
        run.measure([(model, group) for model in args.models for group in groups], Path(locks))
    if "respool" in runners:
        print(f"\n{ratios(run.results)}")
    return int(any(result.failed for result in run.results))


if __name__ == "__main__":
    sys.exit(main())
