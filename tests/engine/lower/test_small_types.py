"""Fused kernels over bytes, bits and 8-bit floats, as quantised weights and activations need them."""

import pytest
import torch

import respool
from tests.engine.lower.test_fusion import hard_values
from tests.support.twins import WARM_UP, Twins, assert_same, fused_ops, launches, summary

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]

ON_INTEGERS = {
    "add": lambda x, y: x + y + 100,
    "sub": lambda x, y: x - y - 3,
    "mul": lambda x, y: x * y * 7,
    "bitwise_and": lambda x, y: x & y & 0x3F,
    "bitwise_or": lambda x, y: x | y | 2,
    "bitwise_xor": lambda x, y: x ^ y ^ 0x55,
    "bitwise_not": lambda x, y: ~x,
    "__lshift__": lambda x, y: (x << y) + (x << 3),
    "__rshift__": lambda x, y: (x >> y) + (x >> 4),
    "__irshift__": lambda x, y: x.__irshift__(2),
    "bitwise_left_shift": lambda x, y: torch.bitwise_left_shift(x, y & 7),
    "bitwise_right_shift": lambda x, y: torch.bitwise_right_shift(x, y),
    "lt": lambda x, y: x < y,
    "logical_and": lambda x, y: torch.logical_and(x, y.logical_not()),
    "_to_copy": lambda x, y: x.to(torch.int8).float() * y.to(torch.int16),
}


def replayed_on(function, ordinary, hard):
    """The function's accelerated twin, and what its first replay gives for the hard arguments."""
    fast = respool.accelerate(function)
    for _ in range(WARM_UP):
        fast(*ordinary())
    result = fast(*hard)
    assert summary(fast)["replayed_calls"] == 1, respool.explain(fast)
    return fast, result


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops_on_every_pair_of_bytes(device, dtype):
    def apply_all(x, y):
        return [formula(x.clone(), y) for formula in ON_INTEGERS.values()]

    x, y = torch.cartesian_prod(*[torch.arange(-128, 128)] * 2).T.contiguous()
    if dtype.itemsize > 1:
        x = x * torch.randint(torch.iinfo(dtype).max, x.shape)
    hard = x.to(device, dtype), y.to(device, dtype)
    fast, results = replayed_on(apply_all, lambda: [torch.randint_like(each, 5) for each in hard], hard)
    assert_same(dict(zip(ON_INTEGERS, results, strict=True)), dict(zip(ON_INTEGERS, apply_all(*hard), strict=True)))
    assert set(ON_INTEGERS) <= fused_ops(fast)


def test_one_kernel_unpacks_nibbles_through_a_view_of_another_type(device):
    packed = torch.randint(256, (64, 36), dtype=torch.uint8, device=device)
    packed[:, :4] = torch.rand(64, 1, device=device).view(torch.uint8)

    def forward(x):
        shifts = torch.tensor([0, 4], dtype=torch.uint8, device=device).view(1, 2, 1)
        nibbles = ((packed[:, None, 4:] >> shifts) << 4).view(torch.int8) >> 4
        return x @ (packed[:, :4].view(torch.float32) * nibbles.flatten(1))

    twins = Twins(forward)
    twins.settle(lambda: (torch.randn(3, 64, device=device),))
    assert [sorted(ops) for ops in launches(twins.fast)] == [["__lshift__", "__rshift__", "__rshift__", "mul"]]


def assert_same_values(ours, theirs):
    """But for which NaN."""
    assert ours.dtype == theirs.dtype
    nans = theirs.float().isnan()
    assert torch.equal(ours.float().isnan(), nans)
    assert_same(ours.float()[~nans], theirs.float()[~nans])


@pytest.mark.gpu
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
def test_floats_are_narrowed_as_aten_does(source):
    targets = [*FP8, *INTEGERS]

    def narrow(x):
        return [x.clone().to(target) for target in targets] + [x.clone().round(), x.clone().floor()]

    hard = hard_values(source, "cuda")
    fast, results = replayed_on(narrow, lambda: [torch.rand_like(hard)], [hard])
    for ours, theirs in zip(results, narrow(hard), strict=True):
        assert_same_values(ours, theirs) if ours.is_floating_point() else assert_same(ours, theirs)
    ops = [op for launch in launches(fast) for op in launch]
    assert (ops.count("_to_copy"), ops.count("round"), ops.count("floor")) == (len(targets), 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("source", [*FP8, torch.int8])
def test_every_byte_is_widened_as_aten_does(source):
    def widen(x):
        return [x.to(target) * 2 for target in (torch.bfloat16, torch.float16, torch.float32)]

    hard = torch.arange(1 << 16, device="cuda").to(torch.uint8).view(source)
    fast, results = replayed_on(widen, lambda: [torch.randint(9, hard.shape, device="cuda").to(source)], [hard])
    for ours, theirs in zip(results, widen(hard), strict=True):
        assert_same_values(ours, theirs)
    assert fused_ops(fast) == {"_to_copy", "mul"}


def quantise(x, dims):
    scale = x.abs().amax(dims, keepdim=True).float() / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.gpu
@pytest.mark.parametrize(("dims", "most_launches"), [((-1,), 1), ((0, 1, 2), 3)], ids=["rows", "tensor"])
@pytest.mark.parametrize("shape", [(1, 700, 1536), (2, 3, 77)])
def test_quantising_joins_the_kernel_before_it(dims, most_launches, shape):
    def forward(x):
        return quantise(torch.nn.functional.gelu(x) * 3, dims)

    hard = torch.randn(shape, device="cuda").bfloat16()
    for value in (-9e9, float("nan")):
        hard[0, 1, 5] = -value
        fast, results = replayed_on(forward, lambda: [torch.randn_like(hard)], [hard])
        for ours, theirs in zip(results, forward(hard), strict=True):
            assert_same_values(ours, theirs)
    assert "amax" in fused_ops(fast) and len(launches(fast)) <= most_launches, launches(fast)


@pytest.mark.gpu
def test_the_largest_of_signed_values_is_left_to_aten():
    twins = Twins(lambda x: torch.maximum((x * 0).amax(-1), x[:, 0]).minimum(x[:, 1]))
    twins.settle(lambda: (torch.randn(64, 300, device="cuda"),))
    assert fused_ops(twins.fast) == {"maximum", "minimum"}


def test_sibling_layers_share_a_large_quantised_activation(device):
    weights = torch.randn(3, 512, 4, device=device).unbind()
    twins = Twins(lambda x: [(x * 20).round().clamp(-127, 127) @ weight for weight in weights])
    twins.settle(lambda: (torch.randn(1024, 512, device=device),))
    assert [sorted(ops) for ops in launches(twins.fast)] == [["clamp", "mul", "round"]]
