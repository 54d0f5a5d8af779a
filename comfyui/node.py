"""The node, and the wrapper that it puts around a sampler's run."""

import html
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from comfy.patcher_extension import WrappersMP  # type: ignore[import-not-found]
from server import PromptServer  # type: ignore[import-not-found]

import respool

from .kitchen import vouch_for_kernels
from .plans import Plans

KEY = "respool"

FLAG = "--disable-dynamic-vram"
LEFT_DYNAMIC_VRAM = f"respool: this model does not use dynamic VRAM, as if ComfyUI had been started with {FLAG}."
KEPT_DYNAMIC_VRAM = (
    "respool: the model runs eager: it uses dynamic VRAM. Put this node right after one of ComfyUI's own loaders, "
    f"or start ComfyUI with {FLAG}."
)


class RespoolAccelerate:
    CATEGORY = "model/patch"
    DESCRIPTION = "Makes sampling faster. Put it right after the loader. After each run it shows what was replayed."
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "hidden": {"node_id": "UNIQUE_ID"}}

    def accelerate(self, model: Any, node_id: str) -> tuple[Any]:
        # Under dynamic VRAM each layer asks a C library for its weights, so none could replay. Leaving it means
        # loading a second module from the file, which would lack what earlier nodes have done to the first.
        is_dynamic = hasattr(model, "is_dynamic") and model.is_dynamic()
        if is_dynamic and (model.parent is not None or model.cached_patcher_init is None):
            show(KEPT_DYNAMIC_VRAM, node_id)
            return (model,)
        clone = model.clone(disable_dynamic=True) if is_dynamic else model.clone()
        notes = (LEFT_DYNAMIC_VRAM,) if is_dynamic else ()
        clone.set_attachments(KEY, Attachment(Plans(), node_id, notes))
        clone.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, KEY)
        clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, sample)
        vouch_for_kernels()
        return (clone,)


@dataclass(frozen=True)
class Attachment:
    """What the node's output shares with its clones.

    It is no part of the wrapper, since ComfyUI puts all wrappers among the arguments, which guards compare.
    """

    plans: Plans
    node_id: str
    notes: tuple[str, ...]


def sample(executor: Callable[..., Any], guider: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs once the weights are loaded and patched. The module is shared, so it is accelerated for this run alone."""
    patcher = guider.model_patcher
    own = patcher.get_attachment(KEY)
    if own is None:  # another node has copied only the wrappers
        return executor(guider, *args, **kwargs)
    model = patcher.model.diffusion_model
    with own.plans.use(model, patcher):
        latent = executor(guider, *args, **kwargs)
        show("\n".join((str(respool.explain(model)), *own.notes)), own.node_id)
    return latent


def show(text: str, node_id: str) -> None:
    logging.info("%s", text)
    PromptServer.instance.send_progress_text(html.escape(text, quote=False), node_id)  # the page takes it for HTML
