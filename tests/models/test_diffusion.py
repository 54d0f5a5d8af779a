"""Denoising loops, LoRAs, step-skipping caches and pipelines of diffusers, on small models with random weights."""

import copy

import numpy as np
import pytest
import torch
from diffusers import (
    FirstBlockCacheConfig,
    FluxTransformer2DModel,
)
from diffusers.models.modeling_outputs import Transformer2DModelOutput

import respool
from tests.support.diffusion import (
    Sampler,
    add_lora,
    denoise_with_dit,
    denoise_with_unet,
    dtype_on,
    make_dit,
    make_pipeline,
    make_unet,
    make_vae,
    noise_source,
)
from tests.support.twins import WARM_UP, Twins, assert_same, continued_runs, plan_replays, summary

STEPS = 30


@pytest.fixture(params=[(make_unet, denoise_with_unet), (make_dit, denoise_with_dit)], ids=["unet", "dit"])
def sampler(request, device):
    make, denoise = request.param
    return Sampler(Twins(make().to(device, dtype_on(device)).eval()), denoise)


def test_denoising_loop_replays_whole(sampler):
    sampler.run(STEPS, seed=0, whole=25)
    sampler.run(STEPS, seed=1, whole=STEPS)


def test_lora_is_followed_from_load_to_unload(sampler):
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


def test_loaded_loras_are_switched_mixed_and_disabled(sampler):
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


def test_lora_that_is_merged_and_unloaded_between_two_calls_stays_in_the_weights(sampler):
    def bake(model):
        add_lora("a", rank=4)(model)
        model.fuse_lora()
        model.unload_lora()

    base = sampler.run_after(lambda model: None)
    assert not torch.equal(sampler.run_after(bake), base)


def test_lora_scale_is_passed_with_each_call(sampler):
    sampler.twins.edit(add_lora("a", rank=4))
    weak, strong = (sampler.run(WARM_UP + 4, whole=2, attention_kwargs={"scale": scale}) for scale in (0.5, 0.8))
    assert not torch.equal(weak, strong)


def replaying(target):
    return {region["module"] for region in summary(target)["regions"] if region["mode"] in ("steps", "graph")}


def test_first_block_cache_replays_whole(device):
    twins = Twins(make_dit(single_layers=3).to(device, dtype_on(device)).eval())
    twins.edit(lambda model: model.enable_cache(FirstBlockCacheConfig(threshold=0.2)))
    computed = []
    twins.plain.single_transformer_blocks[1].attn.register_forward_hook(lambda *_: computed.append(True))

    sampler = Sampler(twins, denoise_with_dit)
    sampler.run(2 * STEPS, whole=40)
    assert 20 < len(computed) < 2 * STEPS - 5, "the cache must skip some steps and compute others"
    for seed, whole in enumerate((2 * STEPS - 14, 2 * STEPS - 4, 2 * STEPS - 4), 1):
        twins.edit(lambda model: model._reset_stateful_cache())
        sampler.run(2 * STEPS, seed, whole=whole)
    assert continued_runs(twins.fast) >= 10
    assert plan_replays(twins.fast) >= 4 * STEPS


class SkippingDiT(FluxTransformer2DModel):
    """Like TeaCache: reuses the blocks' last residual until the timestep's embedding has drifted far enough."""

    drift, embedding, residual, computed = 0.0, None, None, 0

    def forward(self, hidden_states, timestep, encoder_hidden_states, pooled_projections, img_ids, txt_ids, **_):
        image, text = self.x_embedder(hidden_states), self.context_embedder(encoder_hidden_states)
        embedding = self.time_text_embed(timestep * 1000, pooled_projections)
        if self.embedding is not None:
            rescale = np.poly1d([0.25, 1.0, 0.0])
            self.drift += rescale(((embedding - self.embedding).abs().mean() / self.embedding.abs().mean()).item())
        self.embedding = embedding
        if self.residual is None or self.drift > 0.6:
            rotary = self.pos_embed(torch.cat([txt_ids, img_ids]))
            result = image
            for block in [*self.transformer_blocks, *self.single_transformer_blocks]:
                text, result = block(result, text, temb=embedding, image_rotary_emb=rotary)
            self.drift, self.residual, self.computed = 0, result - image, self.computed + 1
        return Transformer2DModelOutput(self.proj_out(self.norm_out(image + self.residual, embedding)))


def test_a_forward_that_skips_steps_replays_whole(device):
    twins = Twins(SkippingDiT.from_config(make_dit().config).to(device, dtype_on(device)).eval())

    sampler = Sampler(twins, denoise_with_dit)
    sampler.run(STEPS, whole=12)
    assert 10 < twins.fast.computed == twins.plain.computed < STEPS - 3
    for seed, whole in enumerate((STEPS - 6, STEPS - 4, STEPS - 4), 1):
        twins.edit(lambda model: vars(model).update(drift=0, embedding=None, residual=None))
        sampler.run(STEPS, seed, whole=whole)
        assert_same(twins.fast.drift, twins.plain.drift)
    assert plan_replays(twins.fast) >= 2 * STEPS


def test_vae_replays_through_decode(device):
    twins = Twins(make_vae().to(device, dtype_on(device)).eval())
    for seed in range(WARM_UP + 2):
        latent = noise_source(twins.plain, seed)(1, 4, 8, 8)
        assert_same(twins.fast.decode(latent), twins.plain.decode(latent))
    assert "decode()" in replaying(twins.fast), str(respool.explain(twins.fast))


def test_pipeline_replays_each_of_its_models(device):
    fast = make_pipeline(device)
    plain = copy.deepcopy(fast)
    assert respool.accelerate(fast) is fast

    prompts, steps = ["a red fox", "two boats", "snow", "an old map", "a kite", "rain"], 6
    for seed, prompt in enumerate(prompts):
        actual, expected = (
            pipeline(prompt, num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), output_type="pt")
            for pipeline in (fast, plain)
        )
        assert_same(actual, expected)

    account = str(respool.explain(fast))
    assert {"text_encoder", "unet", "vae.decode()"} <= replaying(fast), account
    assert summary(fast.unet)["replayed_calls"] >= len(prompts) * steps - WARM_UP - 1, account
