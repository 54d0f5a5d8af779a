"""Eager, respool and torch.compile (reduce-overhead) on the workloads of zoo.py, each with cold caches.

ms        the median of whole, synchronised model(...) calls on rotating inputs
warm-up   what accelerate() or compile() and the first four calls take beyond four eager calls
reserved  peak device memory, warm-up included, less the weights and inputs; "allocated" misses graph pools
bits      the raw bytes of the outputs against eager's, on inputs that no earlier call of that runner saw

The exit status is 1 if a runner fails or respool's bits differ.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import turns
from benchmarks.results import RUNNERS, Result, header, ratios, row
from respool._cache_paths import engines_dir

# Importing zoo for its names would cost this process an import of torch.
MODELS = ("bert", "llama", "vit", "resnet", "wan", "flux")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--runners", nargs="+", choices=RUNNERS, default=RUNNERS, help="eager always runs, as the reference"
    )
    parser.add_argument("--mode", choices=["no_grad", "inference_mode"], default="no_grad")
    parser.add_argument("--small", action="store_true", help="shrink the models so that a CPU runs them")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write every result here, after each workload")
    parser.add_argument(
        "--together",
        type=Path,
        metavar="LOCK",
        help="set all workloads up and compile them at once, and time them one by one under this lock file; "
        "it is quicker, but stretches torch.compile's warm-up",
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


class Worker:
    """A process that measures some runners on one workload."""

    def __init__(self, model: str, runners: list[str], args: argparse.Namespace) -> None:
        self.model, self.runners = model, runners
        self.scratch = tempfile.TemporaryDirectory(prefix="respool-benchmark-", ignore_cleanup_errors=True)
        self.out = Path(self.scratch.name, "results.jsonl")
        self.out.touch()
        with turns.join(args.together) if args.together else contextlib.nullcontext() as lock:
            job = dict(model=model, runners=runners, mode=args.mode, small=args.small, device=args.device)
            job |= dict(out=str(self.out), lock=lock and lock.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
                env=cold_environment(Path(self.scratch.name)),
                stdout=sys.stderr,
                pass_fds=[lock.fileno()] if lock else [],
            )

    def results(self) -> list[Result]:
        status = self.process.wait()
        results = [Result(**json.loads(line)) for line in self.out.read_text().splitlines()]
        self.scratch.cleanup()
        ended = f"the process ended with status {status}"
        results += [Result(self.model, runner, error=ended) for runner in self.runners[len(results) :]]
        if status != 0 and not any(result.error for result in results):
            results.append(Result(self.model, "exit", error=ended))
        return results


def start_workload(model: str, args: argparse.Namespace) -> list[Worker]:
    runners = [name for name in RUNNERS if name == "eager" or name in args.runners]
    if args.together and "compile" in runners:
        return [Worker(model, runners[:-1], args), Worker(model, ["compile"], args)]
    return [Worker(model, runners, args)]


def main() -> int:
    args = parse_arguments()
    results: list[Result] = []
    started = (start_workload(model, args) for model in args.models)
    for workers in list(started) if args.together else started:
        latest = [result for worker in workers for result in worker.results()]
        if not results:
            print(f"{latest[0].setting}\n\n{header()}")
        print("\n".join(map(row, latest)), flush=True)
        results += latest
        if args.json:
            args.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=2) + "\n")
    if "respool" in args.runners:
        print(f"\n{ratios(results)}")
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
