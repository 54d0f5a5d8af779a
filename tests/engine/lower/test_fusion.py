"""Fused kernels against eager: every formula, layouts, types and special values."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import respool
from tests.support.twins import WARM_UP, Twins, assert_same_but_for_nans, fused_ops, launches, summary

# By the name that `explain` gives the op.
EVERYWHERE = {
    "add": lambda x, y: (x + y) + 0.3,
    "sub": lambda x, y: (x - y) - 7,
    "rsub": lambda x, y: 1.5 - x,
    "mul": lambda x, y: (x * y) * 0.1,
    "div": lambda x, y: (x / y) / 3.0,
    "neg": lambda x, y: -x,
    "abs": lambda x, y: x.abs(),
    "rsqrt": lambda x, y: x.rsqrt(),
    "reciprocal": lambda x, y: x.reciprocal(),
    "pow": lambda x, y: x**2 + y**3,
    "relu": lambda x, y: x.relu(),
    "leaky_relu": lambda x, y: F.leaky_relu(x, 0.2),
    "clamp": lambda x, y: x.clamp(-0.3, 0.7),
    "hardtanh": lambda x, y: F.hardtanh(x, 0.0, 6.0),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill((y <= 0.1) & ~(x == y), -2.7),
    "bitwise_or": lambda x, y: ((x < 0) | (y >= x) | (x != 1)).to(x.dtype),
    "zeros_like": lambda x, y: torch.zeros_like(x).add_(x),
    "_to_copy": lambda x, y: (x.double() * 1.1).to(x.dtype),
}
CUDA_ONLY = {
    "sqrt": lambda x, y: x.sqrt(),
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: x.log(),
    "sin": lambda x, y: x.sin(),
    "cos": lambda x, y: x.cos(),
    "tanh": lambda x, y: x.tanh(),
    "erf": lambda x, y: x.erf(),
    "sigmoid": lambda x, y: x.sigmoid(),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x),
    "gelu tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "add alpha": lambda x, y: torch.add(x, y, alpha=0.3),
}
CASES = [pytest.param("cpu", dtype, id=f"cpu-{dtype}") for dtype in (torch.float32, torch.float64)] + [
    pytest.param("cuda", dtype, id=f"cuda-{dtype}", marks=pytest.mark.gpu)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
]


def hard_values(dtype, device):
    """Every value of a 16-bit type in random order; for wider ones, those of bfloat16 and normal noise."""
    patterns = (torch.randperm(1 << 16) - (1 << 15)).to(torch.int16)
    if dtype.itemsize == 2:
        return torch.cat([patterns.view(dtype), torch.randn(1 << 16).to(dtype)]).to(device)
    return torch.cat([patterns.view(torch.bfloat16).to(dtype), 3 * torch.randn(1 << 16, dtype=dtype)]).to(device)


@pytest.mark.parametrize(("device", "dtype"), CASES)
def test_every_formula_gives_eagers_bits(device, dtype):
    formulas = EVERYWHERE | (CUDA_ONLY if device == "cuda" else {})

    def apply_all(pairs):
        # The copy gives a lone op something to fuse with.
        return [formula(x.clone(), y) for formula, (x, y) in zip(formulas.values(), pairs, strict=True)]

    def make_pairs(make):
        return [(make(), make()) for _ in formulas]

    fast = respool.accelerate(apply_all)
    for _ in range(WARM_UP):
        fast(make_pairs(lambda: torch.rand(1 << 17).to(device, dtype) + 0.5))
    pairs = make_pairs(lambda: hard_values(dtype, device))
    results = fast(pairs)
    assert summary(fast)["replayed_calls"] == 1, respool.explain(fast)
    for name, ours, theirs in zip(formulas, results, apply_all(pairs), strict=True):
        assert_same_but_for_nans(ours, theirs, name)
    assert {name.split()[0] for name in formulas} - fused_ops(fast) == set()
    assert len(launches(fast)) == len(formulas), launches(fast)


def rotate_halves(x, y):
    turned = torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)
    return x * y[0] + turned * y[1]


def rotate_pairs(x, y):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * y[0] + torch.stack([-imaginary, real], -1).flatten(-2) * y[1]


def write_pairs(x, y):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * y[..., 1::2] - x[..., 1::2]
    out[..., 1::2] = x[..., 1::2] * y[..., 0::2] + x[..., 0::2]
    return out


def update_in_place(x, y):
    total = x * 2
    total[1:] += y[:-1]
    total.relu_().mul_(y)
    return total


LAYOUTS = {
    "broadcast": lambda x, y: (x * y[0, 0] + y[:, :1, :1]) * y[0, 0, 0],
    "transposed": lambda x, y: (x.transpose(1, 2).contiguous() + 1).transpose(1, 2) * y,
    "offset": lambda x, y: x[:, :, 1:] * y[:, :, :-1] + 1,
    "strided": lambda x, y: x[:, ::2, ::3] * y[:, ::2, ::3] - 1,
    "overlapping": lambda x, y: x.unfold(2, 4, 1) * 2 + 1,
    "mixed types": lambda x, y: (x.float() * y + (y > 0) + (x > 0).long() * 3).to(x.dtype),
    "halves": rotate_halves,
    "pairs": rotate_pairs,
    "written pairs": write_pairs,
    "in place": update_in_place,
    "uneven cat": lambda x, y: torch.cat([x[:, :1] * 2, y + 1], 1) * 3,
}


@pytest.mark.parametrize(("device", "dtype"), CASES)
@pytest.mark.parametrize("shape", [(2, 3, 6), (3, 37, 130), (4, 264, 128)])
def test_layouts(device, dtype, shape):
    twins = Twins(lambda pairs: [f(*pair) for f, pair in zip(LAYOUTS.values(), pairs, strict=True)])
    twins.settle(lambda: ([torch.randn(2, *shape).to(device, dtype).unbind() for _ in LAYOUTS],))
    assert {"cat", "stack", "copy_", "relu_", "clone"} <= fused_ops(twins.fast)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "dtype", "memory_format"),
    [
        ("native_batch_norm", torch.bfloat16, torch.contiguous_format),
        ("native_batch_norm", torch.bfloat16, torch.channels_last),
        ("cudnn_batch_norm", torch.float32, torch.contiguous_format),
    ],
)
def test_batch_norm_joins_the_activation_after_it(op, dtype, memory_format):
    norm = nn.BatchNorm2d(48)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.normal_()
    norm.running_var.uniform_(0.1, 3)
    twins = Twins(nn.Sequential(norm, nn.ReLU()).to("cuda", dtype).eval())
    twins.settle(lambda: (torch.randn(16, 48, 98, 98, device="cuda").to(dtype, memory_format=memory_format),))
    assert fused_ops(twins.fast) == {op, "relu"}


def test_the_cpu_leaves_transcendental_functions_and_16_bit_types_to_aten():
    twins = Twins(lambda x: (F.silu(x) * 2 + 1, x.bfloat16() / 3 - 1))
    twins.settle(lambda: (torch.randn(1001),))
    assert fused_ops(twins.fast) == {"mul", "add"}


@pytest.mark.gpu
def test_a_second_process_finds_its_kernels_on_disk_and_rebuilds_damaged_ones(tmp_path):
    script = """
import torch, respool
f = lambda x: (x * 2 + 1).relu()
fast = respool.accelerate(f)
for _ in range(5):
    x = torch.randn(999, device="cuda")
    assert torch.equal(fast(x), f(x))
assert respool.explain(fast).to_dict()["kernels"]
"""
    from respool._loader.load import engine

    def run():
        settings = {"RESPOOL_CACHE_DIR": str(tmp_path), "RESPOOL_ENGINE": engine().__file__}
        subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | settings)
        return {path: path.stat().st_ino for path in (tmp_path / "kernels").iterdir()}

    first = run()
    assert run() == first
    for damaged in first:
        damaged.write_bytes(damaged.read_bytes()[:-9])
    assert run() != first


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 64, 56, 56), (2, 128, 14, 14), (1, 64, 4, 16, 16)], ids=str)
def test_the_copies_and_the_bias_of_a_convolution_fuse_with_its_neighbours(dtype, shape):
    conv, width = (torch.nn.Conv2d if len(shape) == 4 else torch.nn.Conv3d), shape[1]
    layers = [conv(width, width, 3, padding=1), torch.nn.SiLU(), conv(width, width, 3, padding=1, bias=False)]
    layers += [torch.nn.ReLU(), conv(width, 2 * width, 1, stride=2), torch.nn.Tanh()]
    twins = Twins(torch.nn.Sequential(*layers).to("cuda", dtype))
    twins.settle(lambda: (torch.randn(shape).to("cuda", dtype),))
    assert any(ops[:3] == ["add", "clone", "silu"] for ops in launches(twins.fast)), launches(twins.fast)
