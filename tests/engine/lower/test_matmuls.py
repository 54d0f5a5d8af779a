"""respool's own matmuls. Each form is forced, since a race by time could leave any of them out."""

import os
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import respool
from respool._loader.load import engine
from tests.support.budgets import budgeted, memory, rows, stack
from tests.support.twins import (
    WARM_UP,
    Twins,
    assert_same,
    assert_same_but_for_nans,
    launches,
    plan_steps,
    plans,
    summary,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["wgmma", "mma"])
def form(request, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("which shapes have cuBLAS's bits is known only for Hopper")
    monkeypatch.setenv("RESPOOL_MATMULS", request.param)


def randn(*sizes, dtype=torch.bfloat16):
    return torch.randn(sizes, device="cuda", dtype=dtype)


def matmuls(target):
    return [ops for ops in launches(target) if {"mm", "addmm"} & set(ops)]


def settled(forward, *sizes, dtype=torch.bfloat16):
    twins = Twins(forward)
    twins.settle(lambda: (randn(*sizes, dtype=dtype),), calls=WARM_UP + 3)
    return twins


# M, N, K
SHAPES = [(1, 512, 2048), (1, 2048, 8192), (3, 40, 72), (1, 8, 8), (17, 264, 200), (128, 768, 3072), (197, 776, 768)]
SHAPES += [(3137, 72, 64)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shapes(shape, dtype, form):
    m, n, k = shape
    weight, bias = randn(n, k, dtype=dtype) / 32, randn(n, dtype=dtype)
    twins = settled(lambda x: F.gelu(F.linear(x, weight, bias if m > 1 else None)) * 2, m, k, dtype=dtype)
    assert len(matmuls(twins.fast)) == len(launches(twins.fast)) == 1


ODD_SHAPES = [(5, 1, 64), (1, 77, 128), (33, 13, 256), (2, 3, 8), (7, 9, 13), (4, 16, 1)]


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=str)
def test_odd_sizes_keep_eagers_bits_whoever_takes_them(shape, form):
    m, n, k = shape
    weight, bias = randn(n, k), randn(n)
    twins = settled(lambda x: F.linear(x, weight, bias).relu() + 1, m, k)
    assert k % 8 == 0 or not matmuls(twins.fast)


@pytest.mark.parametrize("shape", [(5, 2, 64), (1, 77, 128), (33, 13, 256), (2, 3, 8), (9, 131, 1096)], ids=str)
def test_odd_sizes_in_our_kernels(shape, form):
    """cuBLAS has other orders for most of these. `fast` takes them, and small integers add up alike in any order."""
    m, n, k = shape
    weight, bias = randn(n, k).round(), randn(n).round()
    twins = Twins(lambda x: F.linear(x, weight, bias).relu() + 1, precision="fast")
    twins.settle(lambda: (randn(m, k).sign(),), calls=WARM_UP + 3)
    assert len(matmuls(twins.fast)) == plan_steps(twins.fast) == 1


# Each gets a matrix of 24 x 272 and a weight of 96 x 272, and says whether it is respool's.
LAYOUTS = {
    "rows with gaps": (lambda x, w: F.linear(x[::2, 8:136], w[16:80, 16:144]), True),
    "misaligned input": (lambda x, w: F.linear(x[:, 1:129], w[:, :128]), False),
    "misaligned weight": (lambda x, w: F.linear(x[:, :128], w[:, 4:132]), False),
    "weight by columns": (lambda x, w: x[:, :96] @ w, False),
    "scaled": (lambda x, w: torch.addmm(w[0, :96], x, w.t(), alpha=2), False),
    "matrix as bias": (lambda x, w: torch.addmm(x[:, :96], x, w.t()), False),
    "float32": (lambda x, w: F.linear(x.float(), w.float()), False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, form):
    weight, (multiply, is_ours) = randn(96, 272), LAYOUTS[layout]
    assert bool(matmuls(settled(lambda x: multiply(x, weight) * 2 + 1, 24, 272).fast)) == is_ours


class Joined(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(256, 128), nn.Linear(256, 128, bias=False), nn.Linear(256, 64)
        self.gate, self.way = nn.Parameter(torch.randn(2, 1, 129)), way

    def forward(self, x):
        return self.way(self, x)


JOINS = {
    "siblings": lambda m, x: (m.a(x) * 0.5 + 1, m.b(x), m.c(x)),
    "swiglu": lambda m, x: F.silu(m.a(x)) * m.b(x),
    "geglu": lambda m, x: (halves := m.a(x).chunk(2, -1))[0] * F.gelu(halves[1]),
    "gate and residual": lambda m, x: x[..., :128] + m.gate[..., 1:] * m.a(x),
    "kept": lambda m, x: (y := m.a(x), y.float().exp()),
    "in place": lambda m, x: m.a(x).mul_(3).relu_(),
    "heads": lambda m, x: (m.a(x) * 2).view(2, 9, 4, 32).transpose(1, 2).contiguous(),
}


@pytest.mark.parametrize("join", JOINS)
def test_one_launch(join, form):
    twins = settled(Joined(JOINS[join]).cuda().bfloat16(), 2, 9, 256)
    assert len(matmuls(twins.fast)) == plan_steps(twins.fast) == 1, respool.explain(twins.fast)


def blocks(packed):
    return (packed[:, :2].view(torch.float16) * packed[:, 2:].view(torch.int8)).view(-1, 320).bfloat16()


def nibbles(packed):
    shifts = torch.tensor([0, 4], device="cuda", dtype=torch.uint8).view(2, 1)
    values = (packed[:, None, 2:18] >> shifts & 15).to(torch.int8) - 8
    return (packed[:, :2].view(torch.float16) * values.view(-1, 32)).view(-1, 320).bfloat16()


def plain_bytes(dtype):
    return lambda packed: packed.view(-1)[: 104 * 320].view(dtype).view(-1, 320).bfloat16()


@pytest.mark.parametrize("unpack", [blocks, nibbles, plain_bytes(torch.int8), plain_bytes(torch.float8_e4m3fn)])
@pytest.mark.parametrize("count", [1, 40])
def test_weights_are_unpacked_in_the_launch(unpack, count, form):
    gate, up = (torch.randint(60, (1040, 34), dtype=torch.uint8, device="cuda") for _ in range(2))
    gate[:, 2::2] += 128
    twins = settled(lambda x: F.silu(F.linear(x, unpack(gate))) * F.linear(x, unpack(up)), count, 320)
    assert len(matmuls(twins.fast)) == len(launches(twins.fast)) == 1


def test_special_values(form):
    weight = randn(64, 128)
    twins = settled(lambda x: F.linear(x, weight) * 2 + 0.0, 8, 128)
    x = randn(8, 128)
    x[0, 5], x[1, 7], x[2], x[3], x[4] = torch.inf, torch.nan, -0.0, 1e38, 1e-39
    weight[3, 9], weight[4] = -torch.inf, 0
    before = twins.replayed
    assert_same_but_for_nans(twins.fast(x), twins.plain(x), "the result")
    assert twins.replayed == before + 1 and matmuls(twins.fast)


@pytest.mark.parametrize("depth", [1, 4], ids=["steps", "graph"])
def test_weights_that_are_edited_just_before_a_call(depth, form):
    model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(depth)]).cuda().bfloat16()
    twins, x = settled(model, 4, 1024), randn(4, 1024)
    for down, up in zip(randn(20, 1024, 8192) / 64, randn(20, 8192, 1024) / 64, strict=True):
        results = []
        for each in (twins.plain, twins.fast):
            each[0].weight.data.addmm_(down, up)
            results.append(each(x))
        assert_same(*results)
    assert twins.replayed >= 20 and len(matmuls(twins.fast)) == depth


def test_a_weight_that_the_call_writes(form):
    weight = randn(256, 256)

    def forward(x):
        y = F.linear(x, weight)
        weight.mul_(-1).add_(x[0])
        z = F.linear(y, weight)
        return F.linear(z, weight) / 256, F.linear(y.relu(), weight)

    fast = respool.accelerate(forward)
    for x in randn(12, 4, 256):
        before = weight.clone()
        expected, after = forward(x), weight.clone()
        weight.copy_(before)
        assert_same((fast(x.clone()), weight), (expected, after))
    assert summary(fast)["replayed_calls"] >= 8 and matmuls(fast)


def test_streamed_weights(form):
    twins = budgeted(stack("cuda", depth=48).bfloat16(), "cuda")
    twins.settle(lambda: (rows("cuda").bfloat16(),), calls=WARM_UP + 6)
    assert len(matmuls(twins.fast)) == 96 and memory(twins.fast)["streamed_bytes"] > 0


def test_a_plan_that_runs_often_gets_them_in_the_background(form):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(192, 192), nn.GELU()) for _ in range(4)]).cuda().bfloat16()
    twins, deadline = Twins(model, background=True), time.monotonic() + 100
    while not matmuls(twins.fast) and time.monotonic() < deadline:
        twins(randn(11, 192))
    twins.settle(lambda: (randn(11, 192),))
    assert len(matmuls(twins.fast)) == 4 and summary(twins.fast)["regions"][0]["mode"] == "graph"


def test_a_plan_that_is_launched_speculatively_gets_them_too(form):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), *[nn.Identity() for _ in range(600)]) for _ in range(6)])
    twins, deadline = Twins(model.cuda().bfloat16(), background=True), time.monotonic() + 100
    while not matmuls(twins.fast) and time.monotonic() < deadline:
        for x in randn(50, 8, 64):
            twins(x.clone())
    assert len(matmuls(twins.fast)) == 6 and sum(plan["speculative_launches"] for plan in plans(twins.fast)) > 0


SIZES_JOB = """
import torch
from tests.engine.lower.test_matmuls import matmuls, randn
from tests.support.twins import Twins, plan_replays

twins = Twins(torch.nn.Sequential(torch.nn.Linear(192, 192), torch.nn.GELU()).cuda().bfloat16(), background=False)
with torch.no_grad():
    for size in range(3, 15):
        twins(randn(size, 192))
    for calls in (50, 1100):
        for _ in range(calls):
            twins(randn(20, 192))
        print(len(matmuls(twins.fast)), plan_replays(twins.fast) > calls - 20)
"""


def test_a_size_of_a_script_is_tuned_only_once_it_has_come_often(form, tmp_path):
    without_verdicts = os.environ | {"RESPOOL_CACHE_DIR": str(tmp_path), "RESPOOL_ENGINE": engine().__file__}
    done = subprocess.run([sys.executable, "-c", SIZES_JOB], env=without_verdicts, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["0 True", "1 True"], done.stderr


def test_one_launch_wins_the_race_against_four(form, monkeypatch):
    monkeypatch.delenv("RESPOOL_MATMULS")
    assert len(matmuls(settled(Joined(JOINS["siblings"]).cuda().bfloat16(), 2, 9, 256).fast)) == 1


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_algorithm_of_cublaslt(dtype, has_bias, form, monkeypatch):
    monkeypatch.setenv("RESPOOL_MATMULS", "library")
    layers = nn.Sequential(*[nn.Linear(1024, 1024, bias=has_bias) for _ in range(4)]).to("cuda", dtype)
    twins = settled(lambda x: layers(x[:, 8:1032]), 1000, 1040, dtype=dtype)
    (plan,) = plans(twins.fast)
    assert sum(plan["algorithms"].values()) == 4 and all(name.startswith("cublaslt") for name in plan["algorithms"])


class Bottleneck(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.down, self.up = nn.Conv2d(128, 64, 1, stride, bias=False), nn.Conv2d(64, 128, 1)
        self.norm, self.stride = nn.BatchNorm2d(64), stride
        self.norm.running_mean.normal_()

    def forward(self, x):
        return (self.up(self.norm(self.down(x)).relu()) + x[..., :: self.stride, :: self.stride]).relu()


@pytest.mark.parametrize("stride", [1, 2])
def test_convolutions_of_one_tap(stride, form):
    model = nn.Sequential(Bottleneck(stride), Bottleneck(1), Bottleneck(1)).cuda().bfloat16().eval()
    twins = settled(model, 2, 128, 24, 40)
    taken = 6 if stride == 1 else 5  # with a stride, cuDNN has other bits for the tiniest sums
    assert len(matmuls(twins.fast)) == taken and plan_steps(twins.fast) == 6 + stride, respool.explain(twins.fast)


def test_a_profile_counts_their_flops(form):
    report = respool.profile(Joined(JOINS["swiglu"]).cuda().bfloat16(), randn(2, 9, 256)).to_dict()
    (launch,) = [op for op in report["sections"]["replay"]["operators"] if "fused_addmm" in op["name"]]
    assert launch["flops"] == 2 * 18 * 256 * 256
