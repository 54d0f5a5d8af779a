"""The benchmark workloads: public architectures, unmodified, with seeded random weights.

build(name, device, small) returns (model, make_inputs). make_inputs(seed) returns fresh
keyword arguments. small=True shrinks depth and width so that a CPU runs it in a moment.
"""

from collections.abc import Callable
from typing import Any

import torch

Workload = tuple[torch.nn.Module, Callable[[int], dict[str, Any]]]


def _ids(shape: tuple[int, ...], high: int, seed: int, device: str) -> torch.Tensor:
    return torch.randint(0, high, shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)


def _noise(shape: tuple[int, ...], seed: int, device: str, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, dtype)


def bert(device: str, dtype: torch.dtype, small: bool) -> Workload:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(num_hidden_layers=2 if small else 12))
    return model, lambda s: dict(input_ids=_ids((1, 128), 30000, s, device))


def llama(device: str, dtype: torch.dtype, small: bool) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    size = (
        dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=2000)
        if small
        else dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=128256)
    )
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, **size)
    return LlamaForCausalLM(config), lambda s: dict(input_ids=_ids((1, 128), 2000, s, device), use_cache=False)


def vit(device: str, dtype: torch.dtype, small: bool) -> Workload:
    from transformers import ViTConfig, ViTModel

    model = ViTModel(ViTConfig(num_hidden_layers=2 if small else 12))
    return model, lambda s: dict(pixel_values=_noise((1, 3, 224, 224), s, device, dtype))


def resnet(device: str, dtype: torch.dtype, small: bool) -> Workload:
    from transformers import ResNetConfig, ResNetModel

    model = ResNetModel(ResNetConfig(depths=[1, 1, 1, 1] if small else [3, 4, 6, 3]))
    return model, lambda s: dict(pixel_values=_noise((1, 3, 224, 224), s, device, dtype))


def wan(device: str, dtype: torch.dtype, small: bool) -> Workload:
    """Wan 2.1 1.3B, one denoising step over 17 frames of 480x832 (7,800 tokens)."""
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(
        num_attention_heads=2 if small else 12, ffn_dim=512 if small else 8960, num_layers=2 if small else 30
    )
    latent = (1, 16, 1, 16, 16) if small else (1, 16, 5, 60, 104)
    return model, lambda s: dict(
        hidden_states=_noise(latent, s, device, dtype),
        timestep=_ids((1,), 1000, s, device),
        encoder_hidden_states=_noise((1, 512, 4096), s + 1, device, dtype),
        return_dict=False,
    )


def flux(device: str, dtype: torch.dtype, small: bool) -> Workload:
    """FLUX.1's blocks at full width, 4 double and 8 single, one step at 512x512 (1,024 + 512 tokens)."""
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        num_layers=1 if small else 4, num_single_layers=1 if small else 8, num_attention_heads=2 if small else 24
    )
    image, text = (64, 16) if small else (1024, 512)
    return model, lambda s: dict(
        hidden_states=_noise((1, image, 64), s, device, dtype),
        encoder_hidden_states=_noise((1, text, 4096), s + 1, device, dtype),
        pooled_projections=_noise((1, 768), s + 2, device, dtype),
        timestep=_noise((1,), s + 3, device, dtype).abs(),
        img_ids=_ids((image, 3), 32, 0, device).to(dtype),
        txt_ids=torch.zeros(text, 3, device=device, dtype=dtype),
        return_dict=False,
    )


def sdxl_unet(small: bool) -> torch.nn.Module:
    """With `small` it has all of SDXL's modules, and is narrow."""
    from diffusers import UNet2DConditionModel

    time_width, pooled = (8, 32) if small else (256, 1280)
    return UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(16, 32, 64) if small else (320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(1, 2, 4) if small else (5, 10, 20),
        norm_num_groups=8 if small else 32,
        cross_attention_dim=32 if small else 2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=time_width,
        projection_class_embeddings_input_dim=6 * time_width + pooled,
    )


MODELS = {f.__name__: f for f in (bert, llama, vit, resnet, wan, flux)}


def build(name: str, device: str = "cuda", small: bool = False, dtype: torch.dtype | None = None) -> Workload:
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    torch.manual_seed(0)
    with torch.device(device):
        model, make_inputs = MODELS[name](device, dtype, small)
    return model.to(device, dtype).eval(), make_inputs
