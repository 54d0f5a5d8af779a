"""Long models warm up in about eager's memory, and replay with its bits."""

import math
import subprocess
import sys

import pytest
import torch

import respool
from benchmarks.warmup import WORKLOADS
from tests.support.twins import Twins, assert_same, launches, summary

# Each layer leaves one kind of thing on the tape. Of 300 MB of activations or more, a few are alive at once.
HEAP_PROGRAM = """
import os, resource, respool, torch
import torch.nn.functional as F

torch.set_num_threads(1)
torch.set_grad_enabled(False)
LAYERS = {
    "numbers": lambda x, i: x * (1 + 1 / (i + 1)) - i,
    "lists": lambda x, i: x.roll([i + 1], [0]).flip([1]),
    "strings": lambda x, i: F.gelu(x, approximate="tanh").neg(),
    "literals": lambda x, i: x * torch.tensor([float(i % 3)]) + x,
    "reads": lambda x, i: x.neg() + torch.full((2,), i).tolist()[0],
    "blanks": lambda x, i: torch.empty_like(x).copy_(x).neg(),
}
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

def warm_up(layer, depth):
    @respool.accelerate
    def model(x):
        for i in range(depth):
            x = layer(x, i)
        return x
    for _ in range(4):
        model(torch.ones(512, 512))
    return respool.explain(model).to_dict()["replayed_calls"]

respool.accelerate(torch.nn.Identity())(torch.ones(1))
for name, layer in LAYERS.items():
    if os.fork() == 0:
        warm_up(layer, 2)
        before = peak()
        replays = warm_up(layer, 150)
        print(name, replays, peak() - before, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.measures_memory
def test_recording_leaves_freed_activations_fit_for_reuse(tmp_path):
    (tmp_path / "heap.py").write_text(HEAP_PROGRAM)
    result = subprocess.run([sys.executable, tmp_path / "heap.py"], capture_output=True, text=True, check=True)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert len(rows) == 6, result.stderr
    assert all(int(replays) > 0 and int(megabytes) < 60 for _, replays, megabytes in rows), rows


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "blocks"])
def test_a_long_model_replays_fused(name):
    model, arguments = WORKLOADS[name](300)
    twins = Twins(model)
    twins.settle(lambda: arguments, calls=4)
    assert launches(twins.fast)


def test_a_chain_of_copies_is_cut_into_kernels_of_bounded_ops(device):
    def forward(x):
        for _ in range(1000):
            x = x.clone()
        return x

    twins = Twins(forward)
    twins.settle(lambda: (torch.randn(8, device=device),), calls=4)
    assert sorted(map(len, launches(twins.fast))) == [232, 256, 256, 256]


def test_ops_on_many_slices_and_numbers_are_merged_only_with_their_twins():
    def forward(x):
        return torch.stack([(x[i % 20] * (i % 50 / 4)).tanh() for i in range(400)])

    twins = Twins(forward)
    twins.settle(lambda: (torch.randn(20, 8),), calls=4)
    assert sum(map(len, launches(twins.fast))) == math.lcm(20, 50)  # the products


def test_an_op_writes_many_tensors_of_which_some_are_repeated_or_share_a_storage():
    def forward(tensors):
        torch._foreach_add_(tensors + tensors[::3], 1.5)
        return torch.cat(tensors + tensors[::-1])

    def make_tensors():
        torch.manual_seed(0)
        bases = [torch.randn(2, 16) for _ in range(40)]
        return [base[row] for row in range(2) for base in bases]

    fast = respool.accelerate(forward)
    for _ in range(4):
        ours, theirs = make_tensors(), make_tensors()
        assert_same((fast(ours), ours), (forward(theirs), theirs))
    assert summary(fast)["replayed_calls"] == 1
