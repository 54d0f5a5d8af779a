"""The architectures: unmodified classes at the widths of a released model, with few layers.

Each function returns a model and a function from a `Draw` to the keyword arguments of one call.
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch

VOCABULARY = 8192
TOKENS = 64


class Draw:
    """Seeded random inputs. Each `growth` gives other sizes: a length or a resolution, and often the batch too."""

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype, growth: int = 0) -> None:
        self.growth = growth
        self._generator = torch.Generator().manual_seed(seed)
        self._device = device
        self._dtype = dtype

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def image(self, side: int, step: int = 0) -> torch.Tensor:
        """Without a `step` for its width, it is the batch that grows."""
        return self.noise(1 if step else 1 + self.growth, 3, side, side + step * self.growth)

    def ids(self, *shape: int, high: int = 1000) -> torch.Tensor:
        return torch.randint(4, high, shape, generator=self._generator).to(self._device)

    def text(self, batch: int = 1, length: int = TOKENS) -> dict[str, torch.Tensor]:
        """What a tokenizer returns. Every row but the first is padded, by a random amount."""
        length += self.growth
        lengths = self.ids(batch, 1, high=length)
        lengths[0] = length
        mask = (torch.arange(length, device=self._device) < lengths).long()
        return dict(input_ids=self.ids(batch, length), attention_mask=mask)


Built = tuple[torch.nn.Module, Callable[[Draw], dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Architecture:
    library: str
    kind: str
    build: Callable[[], Built]
    method: str = "__call__"
    takes_bfloat16: bool = True


ARCHITECTURES: dict[str, Architecture] = {}


def _entry(library: str, kind: str, **options: Any) -> Callable[[Callable[[], Built]], Callable[[], Built]]:
    def register(build: Callable[[], Built]) -> Callable[[], Built]:
        ARCHITECTURES[build.__name__] = Architecture(library, kind, build, **options)
        return build

    return register


def _transformers(name: str, **settings: Any) -> torch.nn.Module:
    model_class = getattr(importlib.import_module("transformers"), name)
    return model_class(model_class.config_class(**settings))


def _diffusers(name: str, **settings: Any) -> torch.nn.Module:
    return getattr(importlib.import_module("diffusers"), name)(**settings)


def _timm(name: str, side: int = 224, step: int = 0, **settings: Any) -> Built:
    return importlib.import_module("timm").create_model(name, **settings), lambda draw: dict(x=draw.image(side, step))


def _torchvision(name: str, **settings: Any) -> torch.nn.Module:
    return importlib.import_module("torchvision.models").get_model(name, weights=None, **settings)


def _decoder(name: str, width: int, heads: int, **settings: Any) -> Built:
    sizes = dict(hidden_size=width, num_attention_heads=heads, num_hidden_layers=2, vocab_size=VOCABULARY)
    return _transformers(name, **sizes | settings), lambda draw: draw.text(length=32)


def _translation(draw: Draw) -> dict[str, torch.Tensor]:
    return dict(**draw.text(2), decoder_input_ids=draw.ids(2, 16 + draw.growth // 2))


def _pixels(side: int, step: int) -> Callable[[Draw], dict[str, torch.Tensor]]:
    return lambda draw: dict(pixel_values=draw.image(side, step))


@_entry("transformers", "text encoder")
def bert() -> Built:
    return _transformers("BertModel", num_hidden_layers=2, vocab_size=VOCABULARY), lambda draw: draw.text(2)


@_entry("transformers", "text encoder")
def modernbert() -> Built:
    return _transformers("ModernBertModel", num_hidden_layers=3), lambda draw: draw.text(2)


@_entry("transformers", "text encoder")
def deberta_v3() -> Built:
    model = _transformers(
        "DebertaV2Model", hidden_size=768, num_attention_heads=12, intermediate_size=3072, num_hidden_layers=2,
        vocab_size=VOCABULARY, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"],
        share_att_key=True, norm_rel_ebd="layer_norm", position_biased_input=False,
    )  # fmt: skip
    return model, lambda draw: draw.text(2)


@_entry("transformers", "decoder")
def gpt2() -> Built:
    return _decoder("GPT2LMHeadModel", 768, 12, bos_token_id=1, eos_token_id=2)


@_entry("transformers", "decoder")
def qwen3() -> Built:
    return _decoder("Qwen3ForCausalLM", 1024, 16, num_key_value_heads=8, intermediate_size=3072)


@_entry("transformers", "decoder")
def gemma3() -> Built:
    layers = ["sliding_attention", "full_attention"]
    return _decoder("Gemma3ForCausalLM", 640, 4, num_key_value_heads=1, intermediate_size=2048, layer_types=layers)


@_entry("transformers", "state-space decoder")
def mamba() -> Built:
    model = _transformers("MambaForCausalLM", num_hidden_layers=2, vocab_size=VOCABULARY)
    return model, lambda draw: draw.text(length=32)


@_entry("transformers", "mixture of experts")
def granite_moe() -> Built:
    experts = dict(intermediate_size=512, num_local_experts=8, num_experts_per_tok=2)
    return _decoder("GraniteMoeForCausalLM", 1024, 16, num_key_value_heads=8, **experts)


@_entry("transformers", "mixture of experts")
def qwen3_moe() -> Built:
    experts = dict(moe_intermediate_size=768, num_experts=8, num_experts_per_tok=2)
    return _decoder("Qwen3MoeForCausalLM", 2048, 32, num_hidden_layers=1, **experts)


@_entry("transformers", "mixture of experts")
def deepseek_v3() -> Built:
    experts = dict(moe_intermediate_size=1408, n_routed_experts=4, num_experts_per_tok=2, n_group=2, topk_group=1)
    sizes = dict(num_hidden_layers=1, first_k_dense_replace=0, num_key_value_heads=16, q_lora_rank=None)
    return _decoder("DeepseekV3ForCausalLM", 2048, 16, **experts, **sizes)


@_entry("transformers", "mixture of experts, encoder-decoder")
def switch() -> Built:
    layers = dict(num_layers=2, num_decoder_layers=2, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1)
    return _transformers("SwitchTransformersModel", num_experts=4, vocab_size=VOCABULARY, **layers), _translation


@_entry("transformers", "encoder-decoder")
def t5() -> Built:
    return _transformers("T5ForConditionalGeneration", num_layers=2, vocab_size=VOCABULARY), _translation


@_entry("transformers", "encoder-decoder")
def bart() -> Built:
    layers = dict(encoder_layers=1, decoder_layers=1)
    return _transformers("BartForConditionalGeneration", vocab_size=VOCABULARY, **layers), _translation


@_entry("transformers", "speech encoder-decoder")
def whisper() -> Built:
    model = _transformers("WhisperModel", encoder_layers=2, decoder_layers=2, max_source_positions=250)
    return model, lambda draw: dict(
        input_features=draw.noise(1, 80, 500), decoder_input_ids=draw.ids(1, 16 + draw.growth)
    )


@_entry("transformers", "speech encoder")
def wav2vec2() -> Built:
    return _transformers("Wav2Vec2ForCTC", num_hidden_layers=2), lambda draw: dict(
        input_values=draw.noise(1, 8000 + 333 * draw.growth)
    )


@_entry("transformers", "image and text")
def clip() -> Built:
    layers = dict(num_hidden_layers=2)
    model = _transformers("CLIPModel", text_config=layers, vision_config=layers)
    return model, lambda draw: dict(**draw.text(2, 16), pixel_values=draw.image(224))


@_entry("transformers", "image encoder")
def dinov2() -> Built:
    return _transformers("Dinov2Model", num_hidden_layers=2, image_size=518), _pixels(140, 14)


@_entry("transformers", "segmenter")
def segformer() -> Built:
    return _transformers("SegformerForSemanticSegmentation", num_labels=150), _pixels(128, 8)


@_entry("transformers", "detector")
def detr() -> Built:
    backbone = importlib.import_module("transformers").ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    return _transformers(
        "DetrForObjectDetection", backbone_config=backbone, encoder_layers=2, decoder_layers=2
    ), _pixels(160, 8)


@_entry("transformers", "detector", takes_bfloat16=False)
def rt_detr() -> Built:
    backbone = importlib.import_module("transformers").RTDetrResNetConfig(depths=[1, 1, 1, 1], out_indices=[2, 3, 4])
    return _transformers("RTDetrForObjectDetection", backbone_config=backbone, decoder_layers=2), _pixels(128, 0)


@_entry("diffusers", "denoiser")
def sd_unet() -> Built:
    model = _diffusers(
        "UNet2DConditionModel", block_out_channels=(320, 640), layers_per_block=1, cross_attention_dim=768,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    return model, lambda draw: dict(
        sample=draw.noise(1, 4, 16, 16 + 2 * draw.growth),
        timestep=draw.ids(),
        encoder_hidden_states=draw.noise(1, 77, 768),
    )


@_entry("diffusers", "denoiser")
def dit() -> Built:
    model = _diffusers("DiTTransformer2DModel", num_layers=2, sample_size=16)
    return model, lambda draw: dict(
        hidden_states=draw.noise(1 + draw.growth, 4, 16, 16),
        timestep=draw.ids(1 + draw.growth),
        class_labels=draw.ids(1 + draw.growth),
    )


@_entry("diffusers", "denoiser")
def sd3() -> Built:
    model = _diffusers("SD3Transformer2DModel", num_layers=2, sample_size=16, pos_embed_max_size=32)
    return model, lambda draw: dict(
        hidden_states=draw.noise(1, 16, 16, 16 + 2 * draw.growth),
        encoder_hidden_states=draw.noise(1, 32 + draw.growth, 4096),
        pooled_projections=draw.noise(1, 2048),
        timestep=draw.ids(1),
    )


@_entry("diffusers", "video denoiser")
def ltx_video() -> Built:
    model = _diffusers("LTXVideoTransformer3DModel", num_layers=1)
    return model, lambda draw: dict(
        hidden_states=draw.noise(1, 16 * (2 + draw.growth), 128),
        encoder_hidden_states=draw.noise(1, 16 + draw.growth, 4096),
        encoder_attention_mask=draw.text(length=16)["attention_mask"],
        timestep=draw.ids(1),
        num_frames=2 + draw.growth,
        height=4,
        width=4,
    )


@_entry("diffusers", "VAE", method="decode")
def sd_vae() -> Built:
    blocks = dict(down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3)
    model = _diffusers("AutoencoderKL", block_out_channels=(128, 256, 512), **blocks)
    return model, lambda draw: dict(z=draw.noise(1, 4, 8, 8 + draw.growth))


@_entry("diffusers", "video VAE", method="decode")
def wan_vae() -> Built:
    return _diffusers("AutoencoderKLWan", num_res_blocks=1), lambda draw: dict(
        z=draw.noise(1, 16, 2, 2, 2 + draw.growth)
    )


@_entry("timm", "classifier")
def convnext() -> Built:
    return _timm("convnext_tiny", step=8, depths=(1, 1, 2, 1))


@_entry("timm", "classifier")
def efficientnet() -> Built:
    return _timm("tf_efficientnet_b0", step=8)


@_entry("timm", "classifier")
def eva02() -> Built:
    return _timm("eva02_small_patch14_224", depth=2)


@_entry("timm", "classifier")
def levit() -> Built:
    return _timm("levit_128s")


@_entry("torchvision", "classifier")
def mobilenet_v3() -> Built:
    return _torchvision("mobilenet_v3_large"), lambda draw: dict(x=draw.image(224, 8))


@_entry("torchvision", "classifier")
def swin() -> Built:
    sizes = dict(embed_dim=96, depths=[2, 2, 2], num_heads=[3, 6, 12], patch_size=[4, 4], window_size=[7, 7])
    return importlib.import_module("torchvision.models").SwinTransformer(**sizes), lambda draw: dict(x=draw.image(224))


@_entry("torchvision", "optical flow", takes_bfloat16=False)
def raft() -> Built:
    return _torchvision("raft_small"), lambda draw: dict(
        image1=draw.image(128, 8), image2=draw.image(128, 8), num_flow_updates=3
    )


def _detector(name: str, **settings: Any) -> Built:
    model = _torchvision(name, weights_backbone=None, num_classes=5, **settings)
    return model, lambda draw: dict(images=[draw.noise(3, 240, 320 + 8 * draw.growth).sigmoid()])


@_entry("torchvision", "detector", takes_bfloat16=False)
def faster_rcnn() -> Built:
    return _detector("fasterrcnn_mobilenet_v3_large_320_fpn", rpn_post_nms_top_n_test=50)


@_entry("torchvision", "detector", takes_bfloat16=False)
def ssdlite() -> Built:
    return _detector("ssdlite320_mobilenet_v3_large")
