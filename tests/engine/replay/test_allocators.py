"""Graphs under each of torch's CUDA allocators. A process has one allocator, so each gets a process."""

import gc
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import respool
from tests.engine.replay.test_graphs import Branches, assert_graph, noise
from tests.support.twins import WARM_UP, Twins, assert_same

ROOT = Path(__file__).parents[3]


def run_python(*arguments, allocator=""):
    environment = {name: value for name, value in os.environ.items() if name != "PYTORCH_ALLOC_CONF"}
    environment |= {"PYTORCH_CUDA_ALLOC_CONF": allocator, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_allocators_class_begins_as_the_engine_assumes():
    header = (Path(torch.__file__).parent / "include/c10/cuda/CUDACachingAllocator.h").read_text()
    members = header.split("class CUDAAllocator : public DeviceAllocator {")[1]
    assert re.findall(r"virtual (.*?\))", members, re.DOTALL)[:2] == [
        "void* raw_alloc(size_t nbytes)",
        "void* raw_alloc_with_stream(size_t nbytes, cudaStream_t stream)",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_under_another_allocator(allocator):
    tests = [
        "tests/engine/replay/test_allocators.py",
        "tests/engine/replay/test_graphs.py",
        "tests/accelerate/budget/test_streaming.py::test_a_graph_holds_the_steps_whose_weights_are_resident",
    ]
    report = run_python("-m", "pytest", "-q", "-k", "not test_under_", *tests, allocator=allocator)
    assert " passed" in report and " skipped" not in report


PLUGGED_IN = """
#include <stddef.h>
int cudaMallocAsync(void** address, size_t bytes, void* stream);
int cudaFreeAsync(void* address, void* stream);
void* take(size_t bytes, int device, void* stream) {
  void* address = NULL;
  if (bytes > 0) cudaMallocAsync(&address, bytes, stream);
  return address;
}
void give(void* address, size_t bytes, int device, void* stream) { cudaFreeAsync(address, stream); }
"""

PLUG_IN = """
import sys, torch
from tests.engine.replay import test_allocators

torch.cuda.memory.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "take", "give"))
torch.set_grad_enabled(False)
test_allocators.test_results_and_graphs_outlast_other_uses_of_memory()
print(torch.cuda.get_allocator_backend())
"""


@pytest.mark.gpu
def test_under_an_allocator_of_the_users(tmp_path):
    library = str(tmp_path / "allocator.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=PLUGGED_IN, text=True, check=True)
    assert run_python("-c", PLUG_IN, library).split()[-1] == "pluggable"


@pytest.mark.gpu
def test_results_and_graphs_outlast_other_uses_of_memory():
    twins = Twins(Branches().cuda())
    inputs = [torch.randn(rows, 64, device="cuda") for rows in [4] * 6 + [64] * 6 + [4, 64]]
    kept = []
    for x in inputs:
        kept.append(twins(x))
        torch.full((1 << 20,), float("nan"), device="cuda")
        torch.cuda.empty_cache()
    assert_same(kept, [twins.plain(x) for x in inputs])
    assert twins.replayed >= 8
    assert_graph(twins.fast)


class WithWorkspaces(nn.Module):
    """cuDNN, attention and a long sum all allocate inside their ops."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(8))

    def forward(self, x):
        for convolution in self.convolutions:
            x = convolution(x).tanh()
            x = x + nn.functional.scaled_dot_product_attention(x, x, x) + x.flatten().sort().values[7] + x.sum() / 1e5
        return x


@pytest.mark.gpu
def test_a_graph_holds_ops_that_allocate_for_themselves():
    twins = Twins(WithWorkspaces().cuda().half())
    twins.settle(lambda: (torch.randn(1, 64, 16, 16, device="cuda").half(),), calls=8)
    assert_graph(twins.fast)


@pytest.mark.gpu
def test_an_op_that_takes_raw_memory_runs_between_graphs():
    twins = Twins(Branches(lambda x: x + (x * 4).round().flatten().repeat(32).mode().values).cuda())
    twins.settle(lambda: (noise(),), calls=8)
    assert_graph(twins.fast)


@pytest.mark.gpu
@pytest.mark.parametrize("empties_cache", [False, True])
def test_another_thread_allocates_during_captures(empties_cache):
    done = threading.Event()

    def allocate():
        kept = []
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.wait(0.0005):
                kept.append(torch.ones(1 << 9 + len(kept) % 12, device="cuda"))
                if len(kept) == 24:
                    assert all(bool((tensor == 1).all()) for tensor in kept)
                    kept.clear()
                if empties_cache:
                    torch.cuda.empty_cache()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(allocate)
        try:
            for _ in range(4):
                twins = Twins(Branches().cuda())
                twins.settle(lambda: (noise(),), calls=12)
                assert_graph(twins.fast)
        finally:
            done.set()
        other.result()


def with_graph(rows):
    model = respool.accelerate(Branches().cuda())
    for _ in range(WARM_UP + 2):
        model(torch.randn(rows, 64, device="cuda"))
    assert_graph(model)
    return model


def held_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.gpu
def test_a_graphs_memory_is_counted_and_given_back():
    with_graph(2048)  # for cuBLAS's workspaces
    allocated, reserved = held_bytes()
    models = [with_graph(2048) for _ in range(40)]
    assert held_bytes()[1] >= reserved + len(models) * (1 << 20)
    models.clear()
    assert held_bytes()[0] <= allocated
    assert held_bytes()[1] <= reserved + (32 << 20)  # cudaMallocAsync reserves in such steps


@pytest.mark.gpu
def test_a_dropped_graph_that_is_still_to_run_keeps_its_memory():
    model, x, side = with_graph(8), noise(), torch.cuda.Stream()
    expected = model(x)
    torch.cuda._sleep(1 << 30)
    result = model(x)
    del model
    with torch.cuda.stream(side):
        bystanders = [torch.ones(1 << 19, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert_same(result, expected)
    assert all(bool((tensor == 1).all()) for tensor in bystanders)
