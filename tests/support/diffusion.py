"""Small diffusion models with random weights, and their denoising loops."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    FluxTransformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from peft import LoraConfig
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import respool
from tests.support.twins import WARM_UP, Twins, assert_same

GUIDANCE = 5.0
WIDTH = 16  # of the text embeddings


def dtype_on(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def noise_source(model, seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(model.device, model.dtype)


def guided(prediction):
    unconditional, conditional = prediction.chunk(2)
    return unconditional + GUIDANCE * (conditional - unconditional)


def make_unet():
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        norm_num_groups=8,
    )


def denoise_with_unet(unet, steps, seed, attention_kwargs=None):
    noise = noise_source(unet, seed)
    scheduler = EulerDiscreteScheduler()
    scheduler.set_timesteps(steps, device=unet.device)
    latent, text = noise(1, 4, 8, 8) * scheduler.init_noise_sigma, noise(2, 7, WIDTH)
    for timestep in scheduler.timesteps:
        both = scheduler.scale_model_input(torch.cat([latent] * 2), timestep)
        prediction = unet(both, timestep, encoder_hidden_states=text, cross_attention_kwargs=attention_kwargs).sample
        latent = scheduler.step(guided(prediction), timestep, latent).prev_sample
    return latent


def make_dit(single_layers=1, heads=2):
    return FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=single_layers,
        num_attention_heads=heads,
        attention_head_dim=16,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
    )


def denoise_with_dit(dit, steps, seed, attention_kwargs=None):
    noise = noise_source(dit, seed)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps, device=dit.device)
    latent = noise(1, 16, 8)
    conditions = dict(
        encoder_hidden_states=noise(2, 7, WIDTH),
        pooled_projections=noise(2, WIDTH),
        img_ids=torch.cartesian_prod(torch.arange(1), torch.arange(4), torch.arange(4)).to(latent),
        txt_ids=latent.new_zeros(7, 3),
        joint_attention_kwargs=attention_kwargs,
    )
    for timestep in scheduler.timesteps:
        with dit.cache_context("guided"):
            time = timestep.expand(2).to(latent.dtype) / 1000
            prediction = dit(hidden_states=torch.cat([latent] * 2), timestep=time, **conditions).sample
        latent = scheduler.step(guided(prediction), timestep, latent).prev_sample
    return latent


@dataclass
class Sampler:
    """Runs one denoising loop with each of two twins."""

    twins: Twins
    denoise: Callable

    def run(self, steps, seed=0, *, whole, **options):
        """Asserts equal final latents, and that at least `whole` steps replayed whole. Returns the latent."""
        before = self.twins.replayed
        latent = self.denoise(self.twins.fast, steps, seed, **options)
        assert_same(latent, self.denoise(self.twins.plain, steps, seed, **options))
        assert latent.isfinite().all()
        assert self.twins.replayed - before >= whole, str(respool.explain(self.twins.fast))
        return latent

    def run_after(self, change, **options):
        """Edits both models, and asserts that a short loop is equal and gets back to replaying."""
        self.twins.edit(change)
        return self.run(WARM_UP + 3, whole=2, **options)


def add_lora(name, rank):
    def change(model):
        torch.manual_seed(rank)  # the same adapter for both twins
        targets = ["to_q", "to_k", "to_v", "to_out.0"]
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False), name)

    return change


def make_vae():
    return AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )


def make_pipeline(device):
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    text_config = CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    pipeline = StableDiffusionPipeline(
        vae=make_vae().eval(),
        text_encoder=CLIPTextModel(text_config).eval(),
        tokenizer=CLIPTokenizer(vocab={token: id for id, token in enumerate(tokens)}, merges=[], model_max_length=16),
        unet=make_unet().eval(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device, dtype_on(device))
