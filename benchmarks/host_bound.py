"""A model of layers so small that Python and dispatch take most of its time: eager beside respool, on the CPU.

The exit status is 1 if the bits differ or a warm call is not replayed.
"""

import argparse
import copy
import statistics
import sys

import torch
from torch import Tensor, nn

import respool
from respool._common.measure import WARM_UP_CALLS, device_name, snapshot, timed_calls

ROUNDS = 5
ROUND_SECONDS = 0.3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(2 * width, width))
        self.scale = nn.Parameter(torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.mlp(self.norm(x))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_bound", description=__doc__)
    parser.add_argument("--depth", type=positive, default=32, help="blocks (default: %(default)s)")
    parser.add_argument("--width", type=positive, default=32, help="features (default: %(default)s)")
    parser.add_argument("--batch", type=positive, default=1, help="rows (default: %(default)s)")
    args = parser.parse_args()

    cpu = torch.device("cpu")
    torch.manual_seed(0)
    eager = nn.Sequential(*(Block(args.width) for _ in range(args.depth))).eval()
    fast = respool.accelerate(copy.deepcopy(eager), background=False)
    for _ in range(WARM_UP_CALLS):
        fast(input=torch.randn(args.batch, args.width))
    warm = respool.explain(fast).to_dict()

    fresh = [{"input": torch.randn(args.batch, args.width)} for _ in range(8)]
    same_bits = all(snapshot(fast(**inputs)) == snapshot(eager(**inputs)) for inputs in fresh)
    eager_times, fast_times = [], []
    for _ in range(ROUNDS):  # alternate, so that a drift in the machine's speed reaches both
        eager_times += timed_calls(eager, fresh, cpu, ROUND_SECONDS)
        fast_times += timed_calls(fast, fresh, cpu, ROUND_SECONDS)
    eager_ms, fast_ms = statistics.median(eager_times) * 1e3, statistics.median(fast_times) * 1e3

    end = respool.explain(fast).to_dict()
    calls, replayed = end["calls"] - warm["calls"], end["replayed_calls"] - warm["replayed_calls"]
    print(f"{args.depth} blocks, {args.width} wide, batch {args.batch} ({device_name(cpu)}; torch {torch.__version__})")
    print(f"eager    {eager_ms:.3f} ms")
    print(f"respool  {fast_ms:.3f} ms, {eager_ms / fast_ms:.2f}x")
    print(f"bits {'equal' if same_bits else 'differ'}; {replayed} of {calls} warm calls replayed")
    if replayed != calls:
        print(respool.explain(fast))
    return int(not same_bits or replayed != calls)


if __name__ == "__main__":
    sys.exit(main())
