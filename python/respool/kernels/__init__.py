"""Fused kernels by name, for people who write model code, and the policy that chooses their implementations.

A result has the dtype, shape and memory order of `x`. A name that ends in `_` writes it over `x` and returns `x`.
Each also takes `[x]`, which it empties, so that the memory of `x` can be reused or freed.
"""

from respool.kernels import _operators as _operators
from respool.kernels._functions import (
    gated_residual,
    gated_residual_,
    geglu,
    geglu_,
    group_norm_silu,
    group_norm_silu_,
    layer_norm_modulate,
    layer_norm_modulate_,
    rms_norm,
    rms_norm_,
    rms_norm_modulate,
    rms_norm_modulate_,
    rms_norm_rope,
    rms_norm_rope_,
    rope,
    rope_,
    scale_shift,
    scale_shift_,
    swiglu,
    swiglu_,
)
from respool.kernels._policy import policy, register

__all__ = [
    "gated_residual",
    "gated_residual_",
    "geglu",
    "geglu_",
    "group_norm_silu",
    "group_norm_silu_",
    "layer_norm_modulate",
    "layer_norm_modulate_",
    "policy",
    "register",
    "rms_norm",
    "rms_norm_",
    "rms_norm_modulate",
    "rms_norm_modulate_",
    "rms_norm_rope",
    "rms_norm_rope_",
    "rope",
    "rope_",
    "scale_shift",
    "scale_shift_",
    "swiglu",
    "swiglu_",
]
