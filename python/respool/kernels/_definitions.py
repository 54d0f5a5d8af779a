"""Each named kernel in PyTorch's own ops. This is the `pytorch` family, and these are the bits that `exact` means.

The `native` family records these functions, so their ops may depend on shapes, dtypes and numbers, never on values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from respool.kernels._checks import Checks

Lengths = tuple[int, ...] | None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    check = Checks("rms_norm", x)
    check.shaped("weight", weight, x.shape[-1:])
    check.number("eps", eps, float, int)
    return like(x, _rms_norm(x, weight, eps))


def layer_norm_modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    segments: Lengths,
) -> Tensor:
    check = _check_modulation("layer_norm_modulate", x, scale, shift, segments)
    check.shaped("weight", weight, x.shape[-1:])
    check.shaped("bias", bias, x.shape[-1:])
    check.number("eps", eps, float, int)
    wide = x.dtype
    for tensor in (scale, weight, bias):
        wide = wide if tensor is None else torch.promote_types(wide, tensor.dtype)
    weight, bias = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
    normed = torch.layer_norm(x.to(wide), x.shape[-1:], weight, bias, eps)
    return _by_segments(_modulate, x, [normed], [scale, shift], segments)


def rms_norm_modulate(
    x: Tensor, scale: Tensor, shift: Tensor | None, weight: Tensor | None, eps: float, segments: Lengths
) -> Tensor:
    check = _check_modulation("rms_norm_modulate", x, scale, shift, segments)
    check.shaped("weight", weight, x.shape[-1:])
    check.number("eps", eps, float, int)
    return _by_segments(_modulate, x, [_rms_norm(x, weight, eps)], [scale, shift], segments)


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor | None, segments: Lengths) -> Tensor:
    _check_modulation("scale_shift", x, scale, shift, segments)
    return _by_segments(_modulate, x, [x], [scale, shift], segments)


def gated_residual(x: Tensor, update: Tensor, gate: Tensor, segments: Lengths) -> Tensor:
    check = Checks("gated_residual", x, rank=1 if segments is None else 2)
    check.given(update=update, gate=gate)
    check.shaped("update", update, x.shape)
    check.rows(segments, gate=gate)
    return _by_segments(lambda x, update, gate: x + gate * update, x, [x, update], [gate], segments)


def swiglu(x: Tensor, up: Tensor) -> Tensor:
    Checks("swiglu", x).shaped("up", up, x.shape)
    return like(x, F.silu(x) * up)


def geglu(x: Tensor, up: Tensor, approximate: str) -> Tensor:
    check = Checks("geglu", x)
    check.shaped("up", up, x.shape)
    if approximate not in ("none", "tanh"):
        raise check.error(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return like(x, F.gelu(x, approximate=approximate) * up)


def rope(x: Tensor, cos: Tensor, sin: Tensor | None, interleaved: bool) -> Tensor:
    _check_tables(Checks("rope", x), cos, sin, interleaved)
    return _rotate(x, cos, sin, interleaved)


def rms_norm_rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor | None, interleaved: bool, eps: float
) -> Tensor:
    check = Checks("rms_norm_rope", x)
    across_heads = isinstance(weight, Tensor) and weight.dim() == 2 and x.dim() >= 2
    check.shaped("weight", weight, x.shape[-2:] if across_heads else x.shape[-1:])
    check.number("eps", eps, float, int)
    _check_tables(check, cos, sin, interleaved)
    if weight is not None and across_heads:
        normed = _rms_norm(x.flatten(-2), weight.flatten(), eps).unflatten(-1, x.shape[-2:])
    else:
        normed = _rms_norm(x, weight, eps)
    return like(x, _rotate(normed, cos, sin, interleaved))


def group_norm_silu(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    check = Checks("group_norm_silu", x, rank=2)
    check.number("groups", groups, int, torch.SymInt)
    if groups < 1 or x.shape[1] % groups != 0:
        raise check.error(f"groups is {groups}, but x has shape {tuple(x.shape)}: it must divide the channels")
    check.shaped("weight", weight, x.shape[1:2], [x.dtype])
    check.shaped("bias", bias, x.shape[1:2], [x.dtype])
    check.number("eps", eps, float, int)
    return like(x, F.silu(torch.group_norm(x, groups, weight, bias, eps)))


def in_place(definition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def overwrite(x: Tensor, *others: Any) -> Tensor:
        # The backward pass needs the old values.
        arguments = (x, *others)
        if needs_grad(arguments):
            arguments = tuple(a.clone() if isinstance(a, Tensor) else a for a in arguments)
        return x.copy_(definition(*arguments))

    return overwrite


def needs_grad(arguments: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)


def like(x: Tensor, value: Tensor) -> Tensor:
    """`value` with the dtype and the memory order of `x`."""
    result = torch.empty_like(x)
    return value if value.dtype == x.dtype and value.stride() == result.stride() else result.copy_(value)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if weight is None else (weight * normed).to(x.dtype)


def _modulate(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    scaled = x * (1 + scale)
    return scaled if shift is None else scaled + shift


def _by_segments(
    formula: Callable[..., Tensor], x: Tensor, by_token: list[Tensor], rows: list[Tensor | None], segments: Lengths
) -> Tensor:
    if segments is None:
        return like(x, formula(*by_token, *rows))
    if len(segments) == 1 and x.shape[-2] > 0:
        frames = (tensor.unflatten(-2, (-1, segments[0])) for tensor in by_token)
        return like(x, formula(*frames, *(None if row is None else row.unsqueeze(-2) for row in rows)).flatten(-3, -2))
    result = torch.empty_like(x)
    start = 0
    for index, length in enumerate(segments if x.shape[-2] > 0 else ()):
        tokens = (tensor.narrow(-2, start, length) for tensor in by_token)
        value = formula(*tokens, *(None if row is None else row.narrow(-2, index, 1) for row in rows))
        result.narrow(-2, start, length).copy_(value)
        start += length
    return result


def _rotate(x: Tensor, cos: Tensor, sin: Tensor | None, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    if sin is None:
        wide = x.to(torch.promote_types(x.dtype, torch.float64 if cos.dtype == torch.complex128 else torch.float32))
        # Complex numbers need an even offset and even strides, which only a copy is sure to have.
        wide = wide.clone(memory_format=torch.contiguous_format) if wide is x or x.stride(-1) != 1 else wide
        return like(x, torch.view_as_real(torch.view_as_complex(wide.unflatten(-1, (half, 2))) * cos).flatten(-2))

    sides = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(None, half), slice(half, None))
    (x1, x2), (cos1, cos2), (sin1, sin2) = (
        [tensor if tensor.shape[-1] == half else tensor[..., side] for side in sides] for tensor in (x, cos, sin)
    )
    result = torch.empty_like(x)
    result[..., sides[0]].copy_(x1 * cos1 - x2 * sin1)
    result[..., sides[1]].copy_(x2 * cos2 + x1 * sin2)
    return result


def _check_modulation(kernel: str, x: Tensor, scale: Tensor, shift: Tensor | None, segments: Lengths) -> Checks:
    check = Checks(kernel, x, rank=1 if segments is None else 2)
    check.given(scale=scale)
    check.rows(segments, scale=scale, shift=shift)
    return check


def _check_tables(check: Checks, cos: Tensor, sin: Tensor | None, interleaved: bool) -> None:
    x = check.x
    check.given(cos=cos)
    if x.shape[-1] % 2 != 0:
        raise check.error(f"x has shape {tuple(x.shape)}, but its last dimension must be even")
    if not isinstance(interleaved, bool):
        raise TypeError(f"{check.prefix}interleaved is {interleaved!r}, but must be True or False")
    pairs = (*x.shape[:-1], x.shape[-1] // 2)
    if cos.is_complex() != (sin is None) or (sin is None and not interleaved):
        raise check.error(
            f"cos is {cos.dtype}, sin is {'missing' if sin is None else 'given'} and interleaved is {interleaved}: "
            "expected real cos and sin, or one complex table with interleaved=True"
        )
    if sin is None:
        check.operand("the table", cos, (torch.complex64, torch.complex128))
        return check.spread("the table", cos, pairs)
    check.operand("cos", cos)
    check.operand("sin", sin)
    check.spread("cos", cos, pairs if cos.shape[-1:] == pairs[-1:] else x.shape)
    if sin.shape != cos.shape:
        raise check.error(f"sin has shape {tuple(sin.shape)}, but cos has shape {tuple(cos.shape)}")
