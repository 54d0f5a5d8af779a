"""The node, and the wrappers that it puts around a sampler's run and the model's calls."""

import contextlib
import html
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from comfy.patcher_extension import WrappersMP  # type: ignore[import-not-found]
from server import PromptServer  # type: ignore[import-not-found]

import respool

from .dynamic_vram import DynamicRun
from .kitchen import vouch_for_kernels
from .plans import Plans, StaticRun, yield_memory_to_comfyui
from .run import Run

KEY = "respool"


class RespoolAccelerate:
    CATEGORY = "model/patch"
    DESCRIPTION = "Makes sampling faster. Put it right after the loader. After each run it shows what was replayed."
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "hidden": {"node_id": "UNIQUE_ID"}}

    def accelerate(self, model: Any, node_id: str) -> tuple[Any]:
        clone = model.clone()
        clone.set_attachments(KEY, Attachment(Plans(), node_id))
        for kind, wrapper in (
            (WrappersMP.SAMPLER_SAMPLE, sample),
            (WrappersMP.CALC_COND_BATCH, calc_cond_batch),
            (WrappersMP.APPLY_MODEL, apply_model),
        ):
            clone.remove_wrappers_with_key(kind, KEY)
            clone.add_wrapper_with_key(kind, KEY, wrapper)
        vouch_for_kernels()
        yield_memory_to_comfyui()
        return (clone,)


@dataclass
class Attachment:
    """What the node's output shares with its clones.

    It is no part of a wrapper, since ComfyUI puts all wrappers among the arguments, which guards compare.
    """

    plans: Plans
    node_id: str
    current_run: Run | None = None

    @contextlib.contextmanager
    def run(self, patcher: Any, steps: int) -> Iterator[None]:
        """The module is shared, so it is accelerated for this run alone."""
        is_dynamic = hasattr(patcher, "is_dynamic") and patcher.is_dynamic()
        run = DynamicRun(patcher, steps) if is_dynamic else StaticRun(patcher, self.plans)
        outer, self.current_run = self.current_run, run
        try:
            yield
            self._show(patcher.model.diffusion_model, run.obstacle)
        finally:
            self.current_run = outer
            run.close()

    def _show(self, model: Any, obstacle: str | None) -> None:
        text = f"respool: {type(model).__name__} runs eager: {obstacle}" if obstacle else str(respool.explain(model))
        logging.info("%s", text)
        # The page takes it for HTML.
        PromptServer.instance.send_progress_text(html.escape(text, quote=False), self.node_id)


def sample(executor: Callable[..., Any], guider: Any, sigmas: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs once the weights are loaded and patched."""
    own = guider.model_patcher.get_attachment(KEY)  # None if another node has copied only the wrappers
    with own.run(guider.model_patcher, len(sigmas) - 1) if own else contextlib.nullcontext():
        return executor(guider, sigmas, *args, **kwargs)


def run_of(model: Any) -> Run | None:
    own = model.current_patcher.get_attachment(KEY) if model.current_patcher else None
    run: Run | None = own.current_run if own else None
    # With several GPUs, copies of the model have the same attachment.
    return run if run and run.patcher.model is model else None


def calc_cond_batch(executor: Any, model: Any, conds: Any, latent: Any, /, *args: Any, **kwargs: Any) -> Any:
    if run := run_of(model):
        run.before_batching([prompt for group in conds for prompt in group or ()], latent)
    return executor(model, conds, latent, *args, **kwargs)


def apply_model(executor: Any, latent: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = run_of(executor.class_obj)
    with run.call(latent) if run else contextlib.nullcontext():
        return executor(latent, *args, **kwargs)
