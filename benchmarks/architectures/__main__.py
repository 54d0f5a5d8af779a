"""Compare public architectures with plain eager, and print a Markdown table. The exit status is 1 if any bits differ.

python -m benchmarks.architectures [--models NAME ...] [--shard I/N] [--jobs N]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.architectures.catalog import ARCHITECTURES
from benchmarks.architectures.trial import Result, measure, prepare
from respool._common.measure import device_name

COLUMNS = (
    "model",
    "library",
    "kind",
    "bits",
    "replays",
    "at new sizes",
    "ops replayed",
    "eager ms",
    "respool ms",
    "speed-up",
    "first fallback",
)


def start_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells + ("",) * (len(COLUMNS) - len(cells))), "|", flush=True)


def cells_of(result: Result) -> tuple[str, ...]:
    return (
        result.bits,
        "whole" if result.whole else "in parts" if result.share else "no",
        "whole" if result.at_new_sizes else "no" if result.whole else "",
        f"{result.share:.0%}",
        f"{result.eager_ms:.2f}",
        f"{result.respool_ms:.2f}",
        f"{result.eager_ms / result.respool_ms:.2f}x",
        result.fallback,
    )


def shard(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return slice(index - 1, None, count)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES), metavar="NAME")
    parser.add_argument("--shard", type=shard, default=slice(None), metavar="I/N", help="every Nth model from the Ith")
    parser.add_argument("--jobs", type=int, default=1, help="models that warm up at once; each is timed alone")
    parser.add_argument("--calls", type=int, default=9, help="timed calls on each side")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--explain", action="store_true", help="write each model's explanation to standard error")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    names = arguments.models[arguments.shard]
    workers = [start_worker() for _ in range(arguments.jobs)]
    print(f"{device_name(arguments.device)}, torch {torch.__version__}\n")
    print_row(*COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    status = 0
    for start in range(0, len(names), len(workers)):
        batch = names[start : start + len(workers)]
        warming = [workers[i].submit(prepare, name, arguments.device) for i, name in enumerate(batch)]
        errors = [future.exception() for future in warming]
        for i, name in enumerate(batch):
            label = (name, ARCHITECTURES[name].library, ARCHITECTURES[name].kind)
            try:
                if errors[i]:
                    raise errors[i]
                result = workers[i].submit(measure, arguments.calls).result()
            except Exception as error:
                print_row(*label, f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
                print(error.__cause__ or error, file=sys.stderr)
                status = status or 2
                workers[i].shutdown()
                workers[i] = start_worker()  # the process may be dead, or its CUDA context may be
                continue
            print_row(*label, *cells_of(result))
            if arguments.explain:
                print(result.explanation, file=sys.stderr)
            if result.bits == "differ":
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
