"""Eager, respool and torch.compile (reduce-overhead) on the workloads of zoo.py, each with cold caches.

ms        the median of whole, synchronised model(...) calls on rotating inputs
warm-up   what accelerate() or compile() and the first four calls take beyond four eager calls
reserved  peak device memory, warm-up included, less the weights and inputs; "allocated" misses graph pools
bits      the raw bytes of the outputs against eager's, on inputs that no earlier call of that runner saw

The exit status is 1 if a runner fails or respool's bits differ.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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
    args = parser.parse_args()
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json}: expected a file in a folder that exists")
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


def run_workload(model: str, args: argparse.Namespace) -> list[Result]:
    runners = [name for name in RUNNERS if name == "eager" or name in args.runners]
    with tempfile.TemporaryDirectory(prefix="respool-benchmark-", ignore_cleanup_errors=True) as scratch:
        out = Path(scratch, "results.jsonl")
        out.touch()
        job = dict(model=model, runners=runners, mode=args.mode, small=args.small, device=args.device, out=str(out))
        worker = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
            env=cold_environment(Path(scratch)),
            stdout=sys.stderr,
        )
        results = [Result(**json.loads(line)) for line in out.read_text().splitlines()]
    ended = f"the process ended with status {worker.returncode}"
    results += [Result(model, runner, error=ended) for runner in runners[len(results) :]]
    if worker.returncode != 0 and not any(result.error for result in results):
        results.append(Result(model, "exit", error=ended))
    return results


def main() -> int:
    args = parse_arguments()
    results: list[Result] = []
    for model in args.models:
        latest = run_workload(model, args)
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
