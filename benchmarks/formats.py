"""Other libraries' weight formats, as functions that convert the blocks of a bfloat16 model in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Convert = Callable[[Any], None]


def _linears(model: Any) -> list[tuple[nn.Module, str, nn.Linear]]:
    """Each with its parent and its name."""
    blocks = [child for child in model.modules() if isinstance(child, nn.ModuleList)]
    parents = dict.fromkeys(parent for block in blocks for parent in block.modules())
    return [
        (parent, name, child)
        for parent in parents
        for name, child in parent.named_children()
        if type(child) is nn.Linear
    ]


def _torchao(config: str) -> Convert:
    def convert(model: Any) -> None:
        from torchao import quantization

        chosen = {linear for *_, linear in _linears(model)}
        quantization.quantize_(model, getattr(quantization, config)(), lambda module, _: module in chosen)

    return convert


def _gguf(name: str, *scales: float) -> Convert:
    """Random blocks, which start with float16 scales of about these sizes. gguf has no quantiser for Q4_K."""

    def convert(model: Any) -> None:
        from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        kind = GGMLQuantizationType[name]
        values, size = GGML_QUANT_SIZES[kind]
        for parent, place, linear in _linears(model):
            if linear.in_features % values:
                continue
            with linear.weight.device:
                blocks = torch.randint(256, (linear.weight.numel() // values, size), dtype=torch.uint8)
                heads = (torch.rand(len(blocks), len(scales)) + 0.5) * torch.tensor(scales)
            blocks[:, : 2 * len(scales)] = heads.half().view(torch.uint8)
            layer = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=torch.bfloat16, device="meta")
            layer.weight = GGUFParameter(blocks.view(linear.out_features, -1), quant_type=kind)
            layer.bias = linear.bias
            setattr(parent, place, layer)

    return convert


def _quanto(weights: str) -> Convert:
    def convert(model: Any) -> None:
        from optimum.quanto import freeze, quantize

        quantize(model, weights=weights, include=["*transformer_blocks.*"])
        freeze(model)

    return convert


def _bitsandbytes(kind: str, **options: Any) -> Convert:
    def convert(model: Any) -> None:
        import bitsandbytes

        for parent, name, linear in _linears(model):
            layer = getattr(bitsandbytes.nn, kind)(linear.in_features, linear.out_features, **options)
            layer.load_state_dict(linear.state_dict())
            setattr(parent, name, layer.to(linear.weight.device))

    return convert


def _comfy_kitchen(model: Any) -> None:
    from comfy_kitchen.tensor import QuantizedTensor

    for *_, linear in _linears(model):
        packed = QuantizedTensor.from_float(linear.weight.data, "TensorCoreFP8Layout")
        linear.weight = nn.Parameter(packed, requires_grad=False)


def layerwise_casting(model: Any) -> None:
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)


def _weight_norm(model: Any) -> None:
    for *_, linear in _linears(model):
        nn.utils.parametrizations.weight_norm(linear)


FORMATS: dict[str, Convert] = {
    "torchao int8": _torchao("Int8WeightOnlyConfig"),
    "torchao dynamic int8": _torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao FP8": _torchao("Float8WeightOnlyConfig"),
    "torchao dynamic FP8": _torchao("Float8DynamicActivationFloat8WeightConfig"),
    "GGUF Q8_0": _gguf("Q8_0", 1.5e-4),
    "GGUF Q4_1": _gguf("Q4_1", 2e-3, -1.5e-2),
    "GGUF Q4_K": _gguf("Q4_K", 4e-5, 3e-4),
    "quanto int8": _quanto("qint8"),
    "quanto FP8": _quanto("qfloat8"),
    "bitsandbytes NF4": _bitsandbytes("Linear4bit", compute_dtype=torch.bfloat16, quant_type="nf4"),
    "bitsandbytes int8": _bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "comfy-kitchen FP8": _comfy_kitchen,
    "layerwise casting": layerwise_casting,
    "weight_norm": _weight_norm,
}
