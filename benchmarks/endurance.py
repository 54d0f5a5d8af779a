"""Memory over many calls of mixed shapes. The exit status is 1 if it grows, or if any bits differ from eager's.

A round of 1,000 calls has three shapes that keep coming, ten that each stay for a while, and some strays. With --novel
no shape comes twice. Memory is read after each round.
"""

import argparse
import array
import copy
import ctypes
import gc
import itertools
import math
import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

import respool
from respool._common.measure import device_name

WIDTH = 64
RECURRING = ((1, 16), (2, 16), (1, 32))
VISITORS, CALLS_A_VISIT = 10, 100
CALLS_A_ROUND = 1000
WARM_UP_ROUNDS = 9  # in which the tables that have a limit fill
DEPTH = 12
COMPARE_EVERY = 25
# What allocators' own bookkeeping moves by. A leak of 16 bytes or of one object a call is more, in 20,000 calls.
NOISE = {"resident KiB": 4096, "malloc KiB": 128, "Python blocks": 200, "torch reserved KiB": 2048, "driver KiB": 2048}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        mixed = (q @ k.mT * WIDTH**-0.5).softmax(-1) @ v
        return x + self.out(mixed).relu() * 0.5


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = MallocInfo


def read_memory(device: torch.device) -> dict[str, int]:
    gc.collect()
    sys._clear_type_cache()  # which keeps up to 4,096 attribute names alive
    heap = _mallinfo()
    memory = {
        "resident KiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 10,
        "malloc KiB": heap.uordblks + heap.hblkhd >> 10,
        "Python blocks": sys.getallocatedblocks(),
    }
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        free, total = torch.cuda.mem_get_info(device)
        memory |= {"torch reserved KiB": torch.cuda.memory_reserved(device) >> 10, "driver KiB": total - free >> 10}
    return memory


def mixed_shapes() -> Iterator[tuple[int, ...]]:
    for visitor in itertools.cycle(range(VISITORS)):
        for call in range(CALLS_A_VISIT):
            if call % 50 == 49:
                yield 1 + call // 50, 33 + visitor
            else:
                yield (3, 8 + 4 * visitor) if call % 2 else RECURRING[call // 2 % len(RECURRING)]


def novel_shapes(count: int) -> Iterator[tuple[int, ...]]:
    """The smallest that there are, in a random order."""
    shapes = sorted(itertools.product(range(1, 9), repeat=6), key=math.prod)[:count]
    random.Random(0).shuffle(shapes)
    return (shape for shape in shapes)


def growth(readings: Sequence[int]) -> int:
    """By how much the most of the last rounds exceeds the most of the first ones."""
    third = max(len(readings) // 3, 1)
    return max(readings[-third:]) - max(readings[:third])


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20, help="after warm-up")
    parser.add_argument("--novel", action="store_true", help="no shape comes twice")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = arguments.device

    torch.manual_seed(0)
    with torch.inference_mode(False):
        plain = nn.Sequential(*(Block() for _ in range(DEPTH))).to(device).eval()
        model = respool.accelerate(copy.deepcopy(plain), background=False)
    columns = ["calls", "replayed", "seconds", *read_memory(device)]
    print(f"{device_name(device)}, torch {torch.__version__}\n\n|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    readings = {name: array.array("q") for name in columns[3:]}  # lists would add to Python's blocks
    differences = 0
    start = time.perf_counter()
    rounds = WARM_UP_ROUNDS + arguments.rounds
    shapes = novel_shapes(rounds * CALLS_A_ROUND) if arguments.novel else mixed_shapes()
    for number in range(rounds):
        for call, shape in enumerate(itertools.islice(shapes, CALLS_A_ROUND)):
            x = torch.randn(*shape, WIDTH, device=device)
            y = model(x)
            if call % COMPARE_EVERY == 0:
                differences += not torch.equal(y.view(torch.int32), plain(x).view(torch.int32))
        if number < WARM_UP_ROUNDS - 1:
            continue
        summary = respool.explain(model).to_dict()
        memory = read_memory(device)
        for name, value in memory.items():
            readings[name].append(value)
        cells = (summary["calls"], summary["replayed_calls"], f"{time.perf_counter() - start:.1f}", *memory.values())
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    grown = {name: growth(values) for name, values in readings.items()}
    print("\ngrowth:", ", ".join(f"{amount:+} {name}" for name, amount in grown.items()))
    print(f"{differences} of the calls that were compared with eager differ")
    return int(differences > 0 or any(amount > NOISE[name] for name, amount in grown.items()))


if __name__ == "__main__":
    sys.exit(main())
