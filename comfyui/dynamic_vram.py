"""Under dynamic VRAM each layer asks a C library for its weights in each call, which no plan can repeat.

A layer that ComfyUI has prefetched does not ask. So once a call has left the weights on the GPU, each later call pins
them all at once and marks them as prefetched. Their values are those that ComfyUI has uploaded and patched itself.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.model_management  # type: ignore[import-not-found]
import comfy.ops  # type: ignore[import-not-found]
import torch

import respool

from .batching import memory_for_two
from .run import NO_ROOM, Run

Place = tuple[Any, int, int]  # an address space of the library, an address in it and a size

FEWEST_STEPS = 10
QUIET_LEVELS = (-1, 1, 2, 3, 4)  # from none to INFO; 0 logs all

FLAG = "--disable-dynamic-vram"
TOO_OLD = f"this ComfyUI's dynamic VRAM cannot prefetch. Update ComfyUI, or start it with {FLAG}."
TOO_SHORT = f"under dynamic VRAM a run needs {FEWEST_STEPS} steps to repay its warm-up. Start ComfyUI with {FLAG}."
PREFETCHES = f"under dynamic VRAM it asks for the weights of each block itself. Start ComfyUI with {FLAG}."
TAKEN_BACK = "ComfyUI has taken its weights back during the run, for other patches or for their memory."


def background() -> bool | None:
    """False where the C library logs its hooks on CUDA's allocations, as under `--verbose DEBUG`.

    It logs through Python. In respool's background thread it would wait for the GIL while it holds the lock of torch's
    allocator, for which ComfyUI's thread may be waiting with the GIL.
    """
    level = getattr(getattr(sys.modules.get("comfy_aimdo.control"), "lib", None), "log_level", None)
    return None if level is None or ctypes.cast(level, ctypes.POINTER(ctypes.c_int))[0] in QUIET_LEVELS else False


@contextlib.contextmanager
def pinned(place: Place) -> Iterator[Any]:
    """Gives the pages' signature, which changes when one has been given back, or None if they do not fit."""
    from comfy_aimdo import model_vbar  # type: ignore[import-not-found]

    signature = model_vbar.vbar_fault(place)
    try:
        yield None if signature is None else list(signature)
    finally:
        if signature is not None:
            model_vbar.vbar_unpin(place)


def spanning(places: Iterable[Place]) -> list[Place]:
    """One place for all those in each address space."""
    ends: dict[Any, list[int]] = {}
    for space, start, size in places:
        ends.setdefault(space, []).extend((start, start + size))
    return [(space, min(each), max(each) - min(each)) for space, each in ends.items()]


def prefetch_queues() -> int:
    return len(getattr(sys.modules.get("comfy.model_prefetch"), "PREFETCH_QUEUES", ()))


class DynamicRun(Run):
    """Accelerates one run from its second call on, for as long as the weights stay on the GPU.

    The plans end with the run: ComfyUI makes the small weights anew for the next, and takes memory back without a word.
    """

    def __init__(self, patcher: Any, steps: int) -> None:
        super().__init__(patcher)
        can_prefetch = hasattr(comfy.ops, "resolve_cast_module_with_vbar")
        self.obstacle = TOO_OLD if not can_prefetch else TOO_SHORT if steps < FEWEST_STEPS else None
        self._calls = 0
        self._layers: list[tuple[Any, object, object]] = []  # each with its signature and its mark
        self._places: list[tuple[Place, object]] = []  # that hold them all, each with its signature

    @contextlib.contextmanager
    def call(self, latent: torch.Tensor) -> Iterator[None]:
        """Pins and marks last only this long: between calls ComfyUI may want the memory, or load other patches."""
        self._calls += 1
        if self._calls == 2 and not self.obstacle and not self._start(latent):
            self._give_up(NO_ROOM)
        queues = prefetch_queues()
        with contextlib.ExitStack() as held:
            if not self._hold(held):
                held.close()
                self._give_up(TAKEN_BACK)
            yield
        if prefetch_queues() > queues:
            self._give_up(PREFETCHES)

    def close(self) -> None:
        self._layers, self._places = [], []
        super().close()

    def _warm_up(self) -> None:
        self._calls = 0

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.close()

    def _hold(self, held: contextlib.ExitStack) -> bool:
        if any(layer._v_signature is not signature for layer, signature, _ in self._layers):  # it is patched anew
            return False
        if any(held.enter_context(pinned(place)) != signature for place, signature in self._places):
            return False
        for layer, _, mark in self._layers:
            vars(layer)["_prefetch"] = mark
            held.callback(vars(layer).pop, "_prefetch", None)
        return True

    def _has_room(self, latent: torch.Tensor) -> bool:
        needed = memory_for_two(self.patcher, latent)
        free = comfy.model_management.get_free_memory(self.patcher.load_device)
        return bool(free >= needed + comfy.model_management.extra_reserved_memory())

    def _start(self, latent: torch.Tensor) -> bool:
        from comfy_aimdo import model_vbar

        model = self.patcher.model.diffusion_model
        with contextlib.ExitStack() as held:
            signatures = {each: held.enter_context(pinned(each._v)) for each in model.modules() if hasattr(each, "_v")}
            if None in signatures.values() or not self._has_room(latent):
                return False
            used = [layer for layer, signature in signatures.items() if signature == list(layer._v_signature or ())]
            comfy.ops.cast_modules_with_vbar(used, None, self.patcher.load_device, None, True)
            for layer in used:
                model_vbar.vbar_unpin(layer._v)  # that has pinned it again
                self._layers.append((layer, layer._v_signature, vars(layer).pop("_prefetch")))
            self._places = [(place, held.enter_context(pinned(place))) for place in spanning(each._v for each in used)]
        if any(signature is None for _, signature in self._places):
            return False
        self._acceleration.enter_context(respool.Acceleration(model, background=background()))
        return True
