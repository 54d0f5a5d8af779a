"""Flux under two step caches, for `benchmarks.jobs`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers import FirstBlockCacheConfig, FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel

STEPS = 20


class TeaFlux(FluxTransformer2DModel):
    """In the style of TeaCache: reuses the blocks' residual until their modulated input has drifted far enough."""

    threshold, step, drift = 0.0, 0, 0
    modulated: Any = None
    residual: Any = None

    def forward(self, hidden_states: Any, timestep: Any, encoder_hidden_states: Any, **given: Any) -> Any:
        image, text = self.x_embedder(hidden_states), self.context_embedder(encoder_hidden_states)
        embedding = self.time_text_embed(timestep * 1000, given["pooled_projections"])
        modulated = self.transformer_blocks[0].norm1(image, emb=embedding)[0]
        is_due = self.step in (0, STEPS - 1)
        if not is_due:
            distance = (modulated - self.modulated).abs().mean() / self.modulated.abs().mean()
            self.drift += np.poly1d([0.5, 1.0, 0.0])(distance.cpu().item())
            is_due = self.drift >= self.threshold
        self.modulated, self.step = modulated, (self.step + 1) % STEPS
        if is_due:
            rotary = self.pos_embed(torch.cat([given["txt_ids"], given["img_ids"]]))
            result = image
            for block in [*self.transformer_blocks, *self.single_transformer_blocks]:
                text, result = block(result, text, temb=embedding, image_rotary_emb=rotary)
            self.drift, self.residual = 0, result - image
        return (self.proj_out(self.norm_out(image + self.residual, embedding)),)


def set_tea_threshold(model: Any, threshold: float) -> None:
    model.threshold = threshold


def set_first_block_threshold(model: Any, threshold: float) -> None:
    if model.is_cache_enabled:
        model.disable_cache()
    model.enable_cache(FirstBlockCacheConfig(threshold=threshold))


def denoise(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """One image, as a pipeline makes it."""
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(STEPS, device=model.device)
    scheduler.set_begin_index(0)
    latent: torch.Tensor = inputs["hidden_states"]
    for timestep in scheduler.timesteps:
        with model.cache_context("cond"):
            step = dict(hidden_states=latent, timestep=timestep.expand(1).to(latent.dtype) / 1000)
            prediction = model(**inputs | step)[0]
        latent = scheduler.step(prediction, timestep, latent, return_dict=False)[0]
    model._reset_stateful_cache()
    return latent


def skip_half(model: Any, set_threshold: Callable[[Any, float], None], inputs: dict[str, Any]) -> None:
    """Random weights have no usual threshold, so this finds one at which about half of the steps are skipped."""
    computed: list[None] = []
    low, high = 0.0, 4.0
    with model.single_transformer_blocks[-1].attn.register_forward_hook(lambda *_: computed.append(None)):
        for _ in range(16):
            set_threshold(model, middle := (low + high) / 2)
            computed.clear()
            denoise(model, inputs)
            if abs(len(computed) - STEPS // 2) <= 1:
                return
            low, high = (middle, high) if len(computed) > STEPS // 2 else (low, middle)
    raise RuntimeError(f"no threshold skips half of the steps: the last one computed {len(computed)} of {STEPS}")
