"""Warm-up's CPU time and peak memory against the length of a model, beside eager's, on one thread of the CPU.

Each figure is from the first four calls in a process of its own. The exit status is 1 if a model does not replay.
"""

import argparse
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import respool
from benchmarks.forks import in_a_fork
from benchmarks.host_bound import Block, positive
from respool._common.measure import WARM_UP_CALLS

Workload = tuple[Callable[..., Any], tuple[Any, ...]]


def blocks(length: int) -> Workload:
    """A block for every ten of the length, with activations of 1 and 2 MB."""
    return nn.Sequential(*(Block(32) for _ in range(1 + length // 10))).eval(), (torch.randn(8192, 32),)


def slice_writes(length: int) -> Workload:
    def forward(h: Tensor, weight: Tensor) -> Tensor:
        out = torch.zeros(length, *h.shape)
        for i in range(length):
            out[i] = h = (h @ weight).tanh()
        return out

    return forward, (torch.randn(2, 8), torch.randn(8, 8))


def slice_fills(length: int) -> Workload:
    def forward(x: Tensor) -> Tensor:
        out = x * 2
        for i in range(length):
            out[:, i] = i
        return out

    return forward, (torch.randn(8, length),)


def scan(length: int) -> Workload:
    """Mamba's, as it runs without its own kernel."""

    def forward(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        h, outputs = torch.zeros(16, 4), []
        for i in range(length):
            h = a[:, i] * h + b[:, i]
            outputs.append(h @ c[i])
        return torch.stack(outputs)

    return forward, (torch.rand(16, length, 4), torch.randn(16, length, 4), torch.randn(length, 4))


def chain(length: int) -> Workload:
    """Each link has a number of its own, and so is checked against ATen."""

    def forward(x: Tensor) -> Tensor:
        for i in range(length):
            x = x * 0.5 + i
        return x

    return forward, (torch.randn(64),)


def norms(length: int) -> Workload:
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        for _ in range(length):
            x = torch.layer_norm(x + 1, (32,), weight).tanh()
        return x

    return forward, (torch.randn(4, 32), torch.rand(32))


def unbind_and_stack(length: int) -> Workload:
    return lambda x: torch.stack([row * 2 + 1 for row in x.unbind()]), (torch.randn(length, 8),)


def many_tensors(length: int) -> Workload:
    return lambda xs: [x * 2 + 1 for x in xs], ([torch.randn(8) for _ in range(length)],)


WORKLOADS = {
    f.__name__: f for f in (blocks, slice_writes, slice_fills, scan, chain, norms, unbind_and_stack, many_tensors)
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def first_calls(workload: Workload, accelerated: bool) -> tuple[float, float]:
    """The seconds that they take, and the megabytes by which they raise the peak."""
    model, arguments = workload
    start, before = time.process_time(), peak_megabytes()
    if accelerated:
        model = respool.accelerate(model, background=False)
    for _ in range(WARM_UP_CALLS):
        model(*arguments)
    cost = time.process_time() - start, peak_megabytes() - before
    if accelerated and respool.explain(model).to_dict()["replayed_calls"] == 0:
        raise RuntimeError(f"it did not replay: {respool.explain(model)}")
    return cost


def measure(name: str, length: int, accelerated: bool) -> tuple[float, float]:
    first_calls(WORKLOADS[name](2), accelerated)  # pages the libraries in
    return first_calls(WORKLOADS[name](length), accelerated)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warmup", description=__doc__)
    parser.add_argument("--lengths", type=positive, nargs="+", default=[250, 1000, 4000])
    parser.add_argument("--workloads", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    args = parser.parse_args()

    torch.set_num_threads(1)
    respool.accelerate(nn.Identity())(torch.ones(1))  # loads the engine
    print("| workload | length | eager s | respool s | eager MB | respool MB |\n|---|---|---|---|---|---|")
    for name in args.workloads:
        for length in args.lengths:
            eager_s, eager_mb = in_a_fork(measure, name, length, False)
            ours_s, ours_mb = in_a_fork(measure, name, length, True)
            print(f"| {name} | {length} | {eager_s:.2f} | {ours_s:.2f} | {eager_mb:.0f} | {ours_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main()
