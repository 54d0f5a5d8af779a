"""Lets plans call comfy-kitchen's compiled kernels, which ComfyUI uses for rotary embeddings and quantised weights."""

import functools
import sys

import torch

import respool

# Operators that depend on their arguments alone. A version of comfy-kitchen may lack some.
OPERATORS = (
    *(
        f"{kind}_rope{layout}{single}{in_place}"
        for kind in ("apply", "rms")
        for layout in ("", "_split_half")
        for single in ("", "1")
        for in_place in ("", "_")
    ),
    *(f"{way}_{form}" for way in ("quantize", "dequantize") for form in ("fp8", "mxfp8", "nvfp4")),
    "adaln",
    "rms_adaln",
)


@functools.cache
def vouch_for_kernels() -> None:
    """The operators of its eager back end are made of torch's, which respool follows by itself and can fuse."""
    kitchen = sys.modules.get("comfy_kitchen")
    if kitchen is None:
        return
    registry, backends = kitchen.registry, sorted(kitchen.list_backends())
    if not any(registry.is_available(name) for name in backends if name != "eager"):
        return
    for name in OPERATORS:
        if hasattr(torch.ops.comfy_kitchen, name):
            respool.vouch(getattr(torch.ops.comfy_kitchen, name))
    # A graph holds the kernels of one back end, and a node may choose another.
    respool.register_key(lambda: (registry.get_capable_backend("apply_rope"), *map(registry.is_available, backends)))
