"""A denoiser in other libraries' weight formats replays whole, with the bits of its own eager result."""

import pytest
import torch
from torch import nn

import respool
from benchmarks.formats import FORMATS, layerwise_casting
from tests.support.diffusion import WIDTH, Sampler, add_lora, denoise_with_dit, make_dit
from tests.support.twins import Twins, summary

STEPS = 10


every_format = pytest.mark.parametrize("kind", FORMATS)


@pytest.fixture(autouse=True)
def any_hardware(monkeypatch):
    """torchao keeps dynamic FP8 for new GPUs, although the CPU has its matmul too."""
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda granularity: None)


def quantised(kind, with_lora=False):
    """An adapter takes its layer's dtype, so it comes before a cast."""
    torch.manual_seed(0)
    heads = 16 if kind == "GGUF Q4_K" else 2  # its blocks have 256 values
    model = nn.Module.to(make_dit(single_layers=6, heads=heads), torch.bfloat16).eval()
    steps = [FORMATS[kind], add_lora("style", 4)][: 1 + with_lora]
    for step in reversed(steps) if FORMATS[kind] is layerwise_casting else steps:
        step(model)
    return model


def sampler(kind, with_lora=False, **options):
    twins = Twins(nn.Identity())
    twins.plain, twins.fast = quantised(kind, with_lora), respool.accelerate(quantised(kind, with_lora), **options)
    return Sampler(twins, denoise_with_dit)


@every_format
def test_it_replays_whole_also_with_a_lora(kind):
    results = [sampler(kind, with_lora).run(STEPS, whole=STEPS - 5) for with_lora in (False, True)]
    assert not torch.equal(*results)


def smallest_budget(kind, budget=1):
    try:
        denoise_with_dit(respool.accelerate(quantised(kind, True), budget=budget, device="cpu"), 3, 0)
    except respool.BudgetError as error:
        assert error.minimum > budget
        return smallest_budget(kind, error.minimum)
    return budget


@every_format
def test_it_replays_whole_under_a_budget(kind):
    loop = sampler(kind, True, budget=smallest_budget(kind) * 21 // 20, device="cpu")
    loop.run(STEPS, whole=STEPS - 6)
    assert summary(loop.twins.fast)["memory"]["streamed_bytes"] > 0


PLANNED_BY_SIZE = {
    "torchao dynamic FP8",
    "torchao dynamic int8",
    "bitsandbytes int8",
    "comfy-kitchen FP8",
    "layerwise casting",
}


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind not in PLANNED_BY_SIZE])
def test_it_replays_at_new_sizes(kind):
    twins = sampler(kind).twins
    for tokens in range(5, 14):
        twins(
            hidden_states=torch.randn(2, tokens, 8).bfloat16(),
            encoder_hidden_states=torch.randn(2, 7, WIDTH).bfloat16(),
            pooled_projections=torch.randn(2, WIDTH).bfloat16(),
            timestep=torch.rand(2).bfloat16(),
            img_ids=torch.rand(tokens, 3),
            txt_ids=torch.zeros(7, 3),
        )
    assert twins.replayed >= 4, str(respool.explain(twins.fast))
