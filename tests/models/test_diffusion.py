"""Denoising loops, LoRAs, step-skipping caches and pipelines of diffusers, on small models with random weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    EulerDiscreteScheduler,
    FirstBlockCacheConfig,
    FlowMatchEulerDiscreteScheduler,
    FluxTransformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from peft import LoraConfig
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import respool
from twins import WARM_UP, Twins, assert_same, summary

STEPS = 30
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


def make_dit(single_layers=1):
    return FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=single_layers,
        num_attention_heads=2,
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


@pytest.fixture(params=[(make_unet, denoise_with_unet), (make_dit, denoise_with_dit)], ids=["unet", "dit"])
def sampler(request, device):
    make, denoise = request.param
    return Sampler(Twins(make().to(device, dtype_on(device)).eval()), denoise)


def add_lora(name, rank):
    def change(model):
        torch.manual_seed(rank)  # the same adapter for both twins
        targets = ["to_q", "to_k", "to_v", "to_out.0"]
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False), name)

    return change


def test_denoising_loop_replays_whole(sampler):
    sampler.run(STEPS, seed=0, whole=25)
    sampler.run(STEPS, seed=1, whole=STEPS)


def test_r2_lora_is_followed_from_load_to_unload(sampler):
    def swap(model):
        model.delete_adapters("a")
        add_lora("b", rank=8)(model)

    base = sampler.run_after(lambda model: None)
    loaded = sampler.run_after(add_lora("a", rank=4))
    rescaled = sampler.run_after(lambda model: model.set_adapters("a", 0.5))
    swapped = sampler.run_after(swap)
    merged = sampler.run_after(lambda model: model.fuse_lora())
    sampler.run_after(lambda model: model.unfuse_lora())
    unloaded = sampler.run_after(lambda model: model.unload_lora())

    # A stale plan would go unnoticed if the adapters did nothing.
    for before, after in [(base, loaded), (loaded, rescaled), (rescaled, swapped), (base, merged), (swapped, unloaded)]:
        assert not torch.equal(before, after)


def test_r2_loaded_loras_are_switched_mixed_and_disabled(sampler):
    sampler.twins.edit(add_lora("a", rank=4))
    sampler.twins.edit(add_lora("b", rank=8))
    changes = [
        lambda model: model.set_adapters("a"),
        lambda model: model.set_adapters("b"),
        lambda model: model.set_adapters(["a", "b"], [0.3, 0.7]),
        lambda model: model.disable_lora(),
    ]
    latents = [sampler.run_after(change) for change in changes]
    assert len({tuple(latent.flatten().tolist()) for latent in latents}) == len(changes)
    assert_same(sampler.run_after(lambda model: model.enable_lora()), latents[2])


def test_r2_lora_that_is_merged_and_unloaded_between_two_calls_stays_in_the_weights(sampler):
    def bake(model):
        add_lora("a", rank=4)(model)
        model.fuse_lora()
        model.unload_lora()

    base = sampler.run_after(lambda model: None)
    assert not torch.equal(sampler.run_after(bake), base)


def test_r2_lora_scale_is_passed_with_each_call(sampler):
    sampler.twins.edit(add_lora("a", rank=4))
    weak, strong = (sampler.run(WARM_UP + 4, whole=2, attention_kwargs={"scale": scale}) for scale in (0.5, 0.8))
    assert not torch.equal(weak, strong)


def replaying(target):
    return {region["module"] for region in summary(target)["regions"] if region["mode"] in ("steps", "graph")}


def test_blocks_replay_under_first_block_cache(device):
    twins = Twins(make_dit(single_layers=3).to(device, dtype_on(device)).eval())
    twins.edit(lambda model: model.enable_cache(FirstBlockCacheConfig(threshold=0.2)))
    computed = []
    twins.plain.single_transformer_blocks[1].attn.register_forward_hook(lambda *_: computed.append(True))

    Sampler(twins, denoise_with_dit).run(2 * STEPS, whole=0)

    assert 20 < len(computed) < 2 * STEPS - 5, "the cache must skip some steps and compute others"
    # The cache's hooks keep state in the blocks' forward, so a block may replay as its parts.
    blocks = ["transformer_blocks.0"] + [f"single_transformer_blocks.{index}" for index in range(3)]
    for block in blocks:
        assert {block, f"{block}.attn"} & replaying(twins.fast), str(respool.explain(twins.fast))


class SkippingDiT(FluxTransformer2DModel):
    """Like TeaCache: reuses the blocks' last residual until the timestep's embedding has drifted far enough."""

    drift, embedding, residual, computed = 0.0, None, None, 0

    def forward(self, hidden_states, timestep, encoder_hidden_states, pooled_projections, img_ids, txt_ids, **_):
        image, text = self.x_embedder(hidden_states), self.context_embedder(encoder_hidden_states)
        embedding = self.time_text_embed(timestep * 1000, pooled_projections)
        if self.embedding is not None:
            self.drift += ((embedding - self.embedding).abs().mean() / self.embedding.abs().mean()).item()
        self.embedding = embedding
        if self.residual is None or self.drift > 0.6:
            rotary = self.pos_embed(torch.cat([txt_ids, img_ids]))
            result = image
            for block in [*self.transformer_blocks, *self.single_transformer_blocks]:
                text, result = block(result, text, temb=embedding, image_rotary_emb=rotary)
            self.drift, self.residual, self.computed = 0.0, result - image, self.computed + 1
        return Transformer2DModelOutput(self.proj_out(self.norm_out(image + self.residual, embedding)))


def test_blocks_replay_whole_under_a_forward_that_skips_steps(device):
    twins = Twins(SkippingDiT.from_config(make_dit().config).to(device, dtype_on(device)).eval())

    Sampler(twins, denoise_with_dit).run(STEPS, whole=0)

    assert 10 < twins.fast.computed == twins.plain.computed < STEPS - 3
    blocks = {"transformer_blocks.0", "single_transformer_blocks.0"}
    assert blocks <= replaying(twins.fast), str(respool.explain(twins.fast))


def make_vae():
    return AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )


def test_vae_replays_through_decode(device):
    twins = Twins(make_vae().to(device, dtype_on(device)).eval())
    for seed in range(WARM_UP + 2):
        latent = noise_source(twins.plain, seed)(1, 4, 8, 8)
        assert_same(twins.fast.decode(latent), twins.plain.decode(latent))
    assert "decoder" in replaying(twins.fast), str(respool.explain(twins.fast))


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


def test_pipeline_replays_each_of_its_models(device):
    fast = make_pipeline(device)
    plain = copy.deepcopy(fast)
    assert respool.accelerate(fast) is fast

    prompts, steps = ["a red fox", "two boats", "snow", "an old map", "a kite"], 6
    for seed, prompt in enumerate(prompts):
        actual, expected = (
            pipeline(prompt, num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), output_type="pt")
            for pipeline in (fast, plain)
        )
        assert_same(actual, expected)

    account = str(respool.explain(fast))
    assert {"text_encoder", "unet", "vae.decoder"} <= replaying(fast), account
    assert summary(fast.unet)["replayed_calls"] >= len(prompts) * steps - WARM_UP - 1, account
