"""A denoiser in other libraries' weight formats replays whole, with the bits of its own eager result."""

import pytest
import torch
from torch import nn

import respool
from tests.support.diffusion import WIDTH, Sampler, add_lora, denoise_with_dit, make_dit
from tests.support.twins import Twins, summary

STEPS = 10


def linears(model):
    """Those of the blocks, each with its parent and its name."""
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    parents = [parent for block in blocks for parent in block.modules()]
    return [
        (parent, name, child)
        for parent in parents
        for name, child in parent.named_children()
        if type(child) is nn.Linear
    ]


def torchao(config):
    def quantise(model):
        from torchao import quantization

        chosen = {linear for *_, linear in linears(model)}
        quantization.quantize_(model, getattr(quantization, config)(), lambda module, _: module in chosen)

    return quantise


def gguf(kind):
    def quantise(model):
        from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
        from gguf import GGMLQuantizationType, quants

        for parent, name, linear in linears(model):
            packed = quants.quantize(linear.weight.detach().float().numpy(), GGMLQuantizationType[kind])
            layer = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=torch.bfloat16)
            layer.weight = GGUFParameter(torch.from_numpy(packed), quant_type=GGMLQuantizationType[kind])
            layer.bias = linear.bias
            setattr(parent, name, layer)

    return quantise


def quanto(weights):
    def quantise(model):
        from optimum.quanto import freeze, quantize

        quantize(model, weights=weights, include=["*transformer_blocks.*"])
        freeze(model)

    return quantise


def bitsandbytes(kind, **options):
    def quantise(model):
        import bitsandbytes

        for parent, name, linear in linears(model):
            layer = getattr(bitsandbytes.nn, kind)(linear.in_features, linear.out_features, **options)
            layer.load_state_dict(linear.state_dict())
            setattr(parent, name, layer.to("cpu"))

    return quantise


def comfy_kitchen(model):
    from comfy_kitchen.tensor import QuantizedTensor

    for *_, linear in linears(model):
        packed = QuantizedTensor.from_float(linear.weight.data, "TensorCoreFP8Layout")
        linear.weight = nn.Parameter(packed, requires_grad=False)


def layerwise_casting(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)


def weight_norm(model):
    for *_, linear in linears(model):
        nn.utils.parametrizations.weight_norm(linear)


FORMATS = {
    "torchao int8": torchao("Int8WeightOnlyConfig"),
    "torchao dynamic int8": torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao FP8": torchao("Float8WeightOnlyConfig"),
    "GGUF Q8_0": gguf("Q8_0"),
    "GGUF Q4_1": gguf("Q4_1"),
    "quanto int8": quanto("qint8"),
    "quanto FP8": quanto("qfloat8"),
    "bitsandbytes NF4": bitsandbytes("Linear4bit", compute_dtype=torch.bfloat16, quant_type="nf4"),
    "bitsandbytes int8": bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "comfy-kitchen FP8": comfy_kitchen,
    "layerwise casting": layerwise_casting,
    "weight_norm": weight_norm,
}

every_format = pytest.mark.parametrize("kind", FORMATS)


def quantised(kind, with_lora=False):
    """An adapter takes its layer's dtype, so it comes before a cast."""
    torch.manual_seed(0)
    model = nn.Module.to(make_dit(single_layers=6), torch.bfloat16).eval()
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


PLANNED_BY_SIZE = {"torchao dynamic int8", "bitsandbytes int8", "comfy-kitchen FP8", "layerwise casting"}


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
