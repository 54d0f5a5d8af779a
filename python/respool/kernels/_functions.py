"""The public functions. docs/kernels.md gives each one's formula and shapes."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from respool.kernels import _catalog as catalog
from respool.kernels._checks import Checks
from respool.kernels._dispatch import call, unwrap

Held = Tensor | list[Tensor]
Segments = int | Sequence[int] | None
Approximation = Literal["none", "tanh"]


def rms_norm(x: Held, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """RMSNorm over the last dimension, in float32 and rounded to the dtype of `x` before `weight` scales it."""
    return call(catalog.RMS_NORM, x, weight, eps)


def rms_norm_(x: Held, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`rms_norm`, written over `x`."""
    return call(catalog.RMS_NORM, x, weight, eps, in_place=True)


def layer_norm_modulate(
    x: Held,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    segments: Segments = None,
) -> Tensor:
    """`layer_norm(x) * (1 + scale) + shift`. The norm runs in the widest dtype of `x`, `scale`, `weight` and `bias`."""
    return call(catalog.LAYER_NORM_MODULATE, x, scale, shift, weight, bias, eps, _lengths(segments))


def layer_norm_modulate_(
    x: Held,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    segments: Segments = None,
) -> Tensor:
    """`layer_norm_modulate`, written over `x`."""
    return call(catalog.LAYER_NORM_MODULATE, x, scale, shift, weight, bias, eps, _lengths(segments), in_place=True)


def rms_norm_modulate(
    x: Held,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    segments: Segments = None,
) -> Tensor:
    """`rms_norm(x, weight) * (1 + scale) + shift`."""
    return call(catalog.RMS_NORM_MODULATE, x, scale, shift, weight, eps, _lengths(segments))


def rms_norm_modulate_(
    x: Held,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    segments: Segments = None,
) -> Tensor:
    """`rms_norm_modulate`, written over `x`."""
    return call(catalog.RMS_NORM_MODULATE, x, scale, shift, weight, eps, _lengths(segments), in_place=True)


def scale_shift(x: Held, scale: Tensor, shift: Tensor | None = None, *, segments: Segments = None) -> Tensor:
    """`x * (1 + scale) + shift`.

    With `segments`, which splits the tokens as torch.split does, `scale` and `shift` have a row for each segment.
    """
    return call(catalog.SCALE_SHIFT, x, scale, shift, _lengths(segments))


def scale_shift_(x: Held, scale: Tensor, shift: Tensor | None = None, *, segments: Segments = None) -> Tensor:
    """`scale_shift`, written over `x`."""
    return call(catalog.SCALE_SHIFT, x, scale, shift, _lengths(segments), in_place=True)


def gated_residual(x: Held, update: Tensor, gate: Tensor, *, segments: Segments = None) -> Tensor:
    """`x + gate * update`."""
    return call(catalog.GATED_RESIDUAL, x, update, gate, _lengths(segments))


def gated_residual_(x: Held, update: Tensor, gate: Tensor, *, segments: Segments = None) -> Tensor:
    """`gated_residual`, written over `x`."""
    return call(catalog.GATED_RESIDUAL, x, update, gate, _lengths(segments), in_place=True)


def swiglu(x: Held, up: Tensor | None = None) -> Tensor:
    """`silu(x) * up`. Without `up`, `x` is packed: the gate is the first half of its last dimension."""
    return call(catalog.SWIGLU, *_gate_and_up(catalog.SWIGLU, x, up))


def swiglu_(x: Held, up: Tensor | None = None) -> Tensor:
    """`swiglu`, written over the gate. Of a packed `x` it returns the first half."""
    return call(catalog.SWIGLU, *_gate_and_up(catalog.SWIGLU, x, up), in_place=True)


def geglu(x: Held, up: Tensor | None = None, *, approximate: Approximation = "none") -> Tensor:
    """`gelu(x) * up`. Without `up`, `x` is packed: the gate is the first half of its last dimension."""
    gate, up = _gate_and_up(catalog.GEGLU, x, up)
    return call(catalog.GEGLU, gate, up, approximate)


def geglu_(x: Held, up: Tensor | None = None, *, approximate: Approximation = "none") -> Tensor:
    """`geglu`, written over the gate. Of a packed `x` it returns the first half."""
    gate, up = _gate_and_up(catalog.GEGLU, x, up)
    return call(catalog.GEGLU, gate, up, approximate, in_place=True)


def rope(x: Held, cos: Tensor, sin: Tensor | None = None, *, interleaved: bool) -> Tensor:
    """Rotates pairs of features: neighbours if `interleaved`, or else one from each half of the last dimension.

    The tables have a column for each feature or for each pair. Without `sin`, `cos` is one complex table.
    """
    return call(catalog.ROPE, x, cos, sin, interleaved)


def rope_(x: Held, cos: Tensor, sin: Tensor | None = None, *, interleaved: bool) -> Tensor:
    """`rope`, written over `x`."""
    return call(catalog.ROPE, x, cos, sin, interleaved, in_place=True)


def rms_norm_rope(
    x: Held, weight: Tensor | None, cos: Tensor, sin: Tensor | None = None, *, interleaved: bool, eps: float = 1e-6
) -> Tensor:
    """`rope(rms_norm(x, weight))`. With a `weight` of shape (heads, head width), the norm spans all heads."""
    return call(catalog.RMS_NORM_ROPE, x, weight, cos, sin, interleaved, eps)


def rms_norm_rope_(
    x: Held, weight: Tensor | None, cos: Tensor, sin: Tensor | None = None, *, interleaved: bool, eps: float = 1e-6
) -> Tensor:
    """`rms_norm_rope`, written over `x`."""
    return call(catalog.RMS_NORM_ROPE, x, weight, cos, sin, interleaved, eps, in_place=True)


def group_norm_silu(
    x: Held, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`silu(group_norm(x))`, for `x` of shape (batch, channels, ...)."""
    return call(catalog.GROUP_NORM_SILU, x, groups, weight, bias, eps)


def group_norm_silu_(
    x: Held, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`group_norm_silu`, written over `x`."""
    return call(catalog.GROUP_NORM_SILU, x, groups, weight, bias, eps, in_place=True)


def _lengths(segments: Segments) -> tuple[int, ...] | None:
    if segments is None:
        return None
    return tuple(segments) if isinstance(segments, Sequence) else (segments,)


def _gate_and_up(kernel: catalog.Kernel, x: Held, up: Tensor | None) -> tuple[Held, Tensor]:
    if up is not None:
        return x, up
    packed = unwrap(kernel, x)
    if packed.dim() == 0 or packed.shape[-1] % 2 != 0:
        raise Checks(kernel.name, packed).error(
            f"x has shape {tuple(packed.shape)}, but without `up` its last dimension must be even"
        )
    half = packed.shape[-1] // 2
    return packed.narrow(-1, 0, half), packed.narrow(-1, half, half)
