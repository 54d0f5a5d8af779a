"""In each step ComfyUI batches as many prompts as the free memory allows, and a batch of another size rounds otherwise.

These bounds on its choice tell where the memory of plans cannot change it.
"""

import collections
from typing import Any

import comfy.model_management  # type: ignore[import-not-found]
import torch

Prompt = dict[str, Any]  # one of ComfyUI's conds

HEADROOM = 1.5  # that ComfyUI wants over its estimate
SURE_SHARE = 0.75  # of the free memory: respool's background thread may take the rest at any moment
SUMS_PER_PROMPT = 4  # tensors of the latent's size that ComfyUI makes before it looks


def free_memory(patcher: Any, latent: torch.Tensor) -> float:
    source = patcher if hasattr(patcher, "get_free_memory") else comfy.model_management
    return float(source.get_free_memory(latent.device))


def memory_for_two(patcher: Any, latent: torch.Tensor) -> float:
    """ComfyUI's estimate for a call with a negative prompt in its batch."""
    return float(patcher.model.memory_required([2 * len(latent), *latent.shape[1:]]))


def surely_batches_all(patcher: Any, prompts: list[Prompt], latent: torch.Tensor) -> bool:
    shapes = collections.defaultdict(list)
    for prompt in prompts:
        for name, cond in prompt["model_conds"].items():
            rows, *rest = cond.size() or [1]
            shapes[name].append([max(rows, len(latent)), *rest])
    needed = patcher.model.memory_required([len(prompts) * len(latent), *latent.shape[1:]], cond_shapes=shapes)
    sums = SUMS_PER_PROMPT * len(prompts) * latent.nbytes
    return bool(needed * HEADROOM + sums < free_memory(patcher, latent) * SURE_SHARE)


def surely_batches_none(patcher: Any, prompts: list[Prompt], latent: torch.Tensor) -> bool:
    if any("area" in prompt for prompt in prompts):
        return False
    return memory_for_two(patcher, latent) * HEADROOM >= free_memory(patcher, latent)
