"""What a default device costs eager: none, respool's, torch's, and respool's audit.

Each round makes one call of each kind, in an order that rotates. A figure is the median over rounds of a call's time
against that round's plain call, with its 95% interval.
The exit status is 1 if respool's default or its audit changes the bits.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

import respool
from benchmarks import zoo
from benchmarks.overhead import overhead
from respool._common.measure import device_name, snapshot

WORKLOADS = ("bert", "llama", "vit", "resnet", "flux")
# Each kind follows each other kind once, from the end of a round to the next one's start too.
ORDERS = ((0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 3, 1))
SMALL_CALLS = 1000

Block = Callable[[], AbstractContextManager[object]]


@contextmanager
def torch_default(device: str) -> Iterator[None]:
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def timed(call: Callable[[], object], block: Block, device: str, with_entry: bool) -> float:
    """On the CPU it is the process's own time, which other processes disturb less."""
    clock, wait = (
        (time.process_time, torch.cpu.synchronize) if device == "cpu" else (time.perf_counter, torch.cuda.synchronize)
    )
    outside = clock()
    with block():
        start = clock()
        call()
        wait()
        inside = clock() - start
    return clock() - outside if with_entry else inside


def measure(
    call: Callable[[], object], blocks: list[Block], args: argparse.Namespace, seconds: float
) -> list[list[float]]:
    """The times of each kind, round by round."""
    for block in blocks:
        timed(call, block, args.device, args.with_entry)
    times: list[list[float]] = [[] for _ in blocks]
    deadline = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < deadline:
        for order in ORDERS:
            for kind in order:
                times[kind].append(timed(call, blocks[kind], args.device, args.with_entry))
    return times


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_workload(name: str, blocks: list[Block], args: argparse.Namespace) -> bool:
    """Whether the bits are eager's."""
    model, make_inputs = zoo.build(name, args.device, args.small)
    inputs = make_inputs(0)
    outputs = []
    for block in (blocks[0], blocks[1], blocks[3]):
        with block() as audit:
            output = model(**inputs)
        outputs.append(snapshot(output))
    plain, *others = measure(lambda: model(**inputs), blocks, args, args.seconds)
    counted = sum(site.count for site in audit.sites)
    print_row(name, f"{statistics.median(plain) * 1e3:.2f}", *(overhead(t, plain) for t in others), counted, len(plain))
    return outputs[0] == outputs[1] == outputs[2]


def run_small_calls(blocks: list[Block], args: argparse.Namespace) -> None:
    x = torch.zeros(1, device=args.device)
    for name, op in (("torch.empty(1)", lambda: torch.empty(1)), ("x.view(1)", lambda: x.view(1))):
        times = measure(lambda op=op: [op() for _ in range(SMALL_CALLS)], blocks, args, 0.2)
        print(f"{name}, us a call:", ", ".join(f"{statistics.median(t) / SMALL_CALLS * 1e6:.2f}" for t in times))


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.default_device", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="shrink the models, as for a CPU")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each workload (default: %(default)s)")
    parser.add_argument("--with-entry", action="store_true", help="also time entering and leaving the block")
    args = parser.parse_args()
    blocks: list[Block] = [
        nullcontext,
        lambda: respool.default_device(args.device),
        lambda: torch_default(args.device),
        respool.audit_default_device,
    ]

    print(f"{device_name(torch.device(args.device))}; torch {torch.__version__}")
    kinds = ("`respool.default_device`", "`torch.set_default_device`", "audit")
    print_row("model", "no default, ms", *kinds, "calls audited", "rounds")
    print("|---" * 7 + "|")
    gc.disable()  # a collection would fall on one kind or another by chance
    differing = [name for name in WORKLOADS if not run_workload(name, blocks, args)]
    run_small_calls(blocks, args)
    print(f"bits differ: {', '.join(differing)}" if differing else "bits equal")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
