"""Plans under `strict` and `fast`. A form is forced, since a race by time could leave any candidate out."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import respool
from respool._common.precisions import PRECISIONS
from tests.support.budgets import rows, stack
from tests.support.twins import WARM_UP, Twins, assert_same, fused_ops, plans, summary

BOUNDS = {torch.bfloat16: 2**-6, torch.float16: 2**-9}
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    monkeypatch.setenv("RESPOOL_MATMULS", "mma")


def randn(*sizes, dtype=torch.bfloat16):
    return torch.randn(sizes, device="cuda", dtype=dtype)


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def precisions_of(target):
    return [PRECISIONS[plan["precision"]] for plan in plans(target)]


def has_own_attention(target):
    return any("attention" in op for op in fused_ops(target))


def settled(forward, precision, make_arguments):
    """Also holds each result to `fast`'s bound."""
    fast = respool.accelerate(forward, precision)
    for _ in range(WARM_UP + 3):
        arguments = make_arguments()
        expected = forward(*arguments)
        assert distance(fast(*arguments), expected) <= BOUNDS[expected.dtype]
    assert summary(fast)["replayed_calls"] >= 3
    return fast


def attention(**options):
    def forward(query, key, value, mask=None):
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2) * 2

    return forward


# batch, heads, heads of keys, queries, keys, depth
SIZES = [(1, 12, 12, 128, 128, 64), (2, 3, 3, 197, 197, 40), (3, 8, 2, 1, 301, 128), (1, 2, 2, 33, 7, 8)]


def operands(sizes, dtype=torch.bfloat16):
    batch, heads, key_heads, queries, keys, depth = sizes
    return randn(batch, queries, heads, depth, dtype=dtype), *randn(2, batch, keys, key_heads, depth, dtype=dtype)


@gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_attention(sizes, dtype):
    fast = settled(attention(enable_gqa=True), "fast", lambda: operands(sizes, dtype))
    assert has_own_attention(fast) and precisions_of(fast) == ["fast"]
    assert "chosen under `fast`" in str(respool.explain(fast))


@gpu
@pytest.mark.parametrize("back_end", [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], ids=str)
def test_causal_attention_with_a_scale(back_end):
    with sdpa_kernel(back_end):
        fast = settled(attention(is_causal=True, scale=0.3), "fast", lambda: operands((2, 4, 4, 300, 300, 80)))
    assert has_own_attention(fast)


@gpu
@pytest.mark.parametrize("back_end", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
@pytest.mark.parametrize("queries", [1, 40], ids=["of keys", "of pairs"])
def test_masked_attention(queries, back_end):
    def make_arguments():
        mask = torch.rand(2, 1, queries, 72, device="cuda") < 0.7
        mask[:, :, 5:6] = False
        return *operands((2, 4, 4, 40, 72, 64)), mask

    with sdpa_kernel(back_end):
        assert has_own_attention(settled(attention(), "fast", make_arguments))


@gpu
@pytest.mark.parametrize("stride", [1, (2, 3)], ids=str)
def test_a_convolution_of_one_tap(stride):
    layer = nn.Conv2d(512, 136, 1, stride).cuda().bfloat16()
    assert "mm" in fused_ops(settled(lambda x: layer(x).relu(), "fast", lambda: (randn(2, 512, 7, 9),)))


@gpu
def test_another_back_end(monkeypatch):
    monkeypatch.setenv("RESPOOL_MATMULS", "library")
    (plan,) = plans(settled(attention(), "fast", lambda: operands(SIZES[0])))
    assert ["attention" in name for name in plan["algorithms"]] == [True]


@gpu
@pytest.mark.parametrize("op", ["matmul", "attention"])
def test_strict_is_as_accurate_as_eager(op):
    forward = attention() if op == "attention" else lambda x, weight, bias: F.linear(x, weight, bias) * 2
    arguments = operands(SIZES[0]) if op == "attention" else (randn(40, 4096), randn(264, 4096), randn(264))
    fast = settled(forward, "strict", lambda: arguments)
    exact = forward(*(each.double() for each in arguments))
    assert distance(fast(*arguments), exact) <= 1.05 * distance(forward(*arguments), exact)
    assert precisions_of(fast) == ["strict"] and not torch.equal(fast(*arguments), forward(*arguments))


@gpu
def test_a_plan_whose_results_stray_stays_exact():
    forward = attention()
    twins = Twins(lambda *arguments: (forward(*arguments) * 1e4).sin(), precision="fast")
    twins.settle(lambda: operands(SIZES[0]), calls=WARM_UP + 4)
    assert precisions_of(twins.fast) == ["exact"] and not has_own_attention(twins.fast)


@gpu
def test_a_policy_does_not_reach_the_plans_of_an_exact_model():
    twins = Twins(attention())
    with respool.kernels.policy(precision="fast"):
        twins.settle(lambda: operands(SIZES[0]))
    assert precisions_of(twins.fast) == ["exact"]


@gpu
def test_what_a_call_writes_is_compared_too():
    forward, kept = attention(), randn(1, 128, 12, 64)
    fast = respool.accelerate(lambda *arguments: kept.copy_((forward(*arguments) * 1e4).sin()).numel(), "fast")
    for _ in range(WARM_UP + 4):
        arguments = operands(SIZES[0])
        fast(*arguments)
        assert_same(kept, (forward(*arguments) * 1e4).sin())
    assert summary(fast)["replayed_calls"] >= 4 and precisions_of(fast) == ["exact"]


@gpu
def test_it_comes_in_the_background():
    layer = nn.TransformerEncoderLayer(128, 4, 512).cuda().bfloat16().eval()
    plain, deadline = copy.deepcopy(layer), time.monotonic() + 100
    fast = respool.accelerate(layer, "fast", background=True)
    while not has_own_attention(fast) and time.monotonic() < deadline:
        x = randn(24, 2, 128)
        assert distance(fast(x), plain(x)) <= BOUNDS[x.dtype]
    assert has_own_attention(fast) and distance(fast(x), plain(x)) <= BOUNDS[x.dtype]


def test_plans_on_the_cpu_stay_exact():
    twins = Twins(stack("cpu"), precision="fast")
    twins.settle(lambda: (rows("cpu"),))
    assert precisions_of(twins.fast) == ["exact"]
