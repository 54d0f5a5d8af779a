"""What the node does during one run of a sampler."""

import abc
import contextlib
from typing import Any

import torch

from .batching import Prompt, surely_batches_all, surely_batches_none

NO_ROOM = "the GPU has no room for all its weights beside a step's memory, so ComfyUI moves them in each step."
TIGHT = "the GPU is so full that the memory of plans could change how ComfyUI batches the prompts, and so the latent."


class Run(abc.ABC):
    def __init__(self, patcher: Any) -> None:
        self.patcher = patcher
        self.obstacle: str | None = None  # why the model runs eager
        self._acceleration = contextlib.ExitStack()
        self._unbatched: set[torch.Size] = set()  # the latents that are too large for a batch even without plans

    def before_batching(self, prompts: list[Prompt], latent: torch.Tensor) -> None:
        """Frees the plans where they might tip ComfyUI's choice, and makes new ones only if they cannot."""
        if self.obstacle or len(prompts) < 2 or latent.shape in self._unbatched:
            return
        if surely_batches_all(self.patcher, prompts, latent):
            return
        self._drop_plans()
        if surely_batches_none(self.patcher, prompts, latent):
            self._unbatched.add(latent.shape)
            self._warm_up()
        else:
            self.obstacle = TIGHT

    def call(self, latent: torch.Tensor) -> contextlib.AbstractContextManager[None]:
        """Surrounds each call of the model."""
        return contextlib.nullcontext()

    def close(self) -> None:
        self._acceleration.close()

    def _drop_plans(self) -> None:
        self.close()

    @abc.abstractmethod
    def _warm_up(self) -> None: ...
