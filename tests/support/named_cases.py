"""Calls of the named kernels, each beside the same computation as models spell it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional as F

from respool import kernels
from respool.kernels import _dispatch

# Calls of a signature before the first that runs its plan: record, verify.
PREPARING = 2


def native_replays():
    """How often the plan for the last call's signature has run."""
    plan = _dispatch.engine().describe_last()
    return plan["replays"] if plan else 0


def llama_norm(x, weight=None, eps=1e-6):
    hidden = x.to(torch.float32)
    hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps)
    return hidden.to(x.dtype) if weight is None else weight * hidden.to(x.dtype)


def llama_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def flux_rope(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], -1).flatten(-2).float() * sin).to(x.dtype)


def complex_rope(x, table):
    wide = x.to(table.real.dtype).contiguous()
    return torch.view_as_real(torch.view_as_complex(wide.unflatten(-1, (-1, 2))) * table).flatten(-2).type_as(x)


def by_token(rows, lengths):
    return rows.repeat_interleave(torch.tensor(lengths, device=rows.device), -2)


@dataclass
class Case:
    kernel: str
    # A tuple is the shape of a tensor in the dtype under test, unless it ends in a dtype of its own.
    arguments: list[Any]
    reference: Any
    options: dict[str, Any] = field(default_factory=dict)

    def inputs(self, device="cpu", dtype=torch.float32):
        def make(spec):
            if not isinstance(spec, tuple):
                return spec
            shape, kind = (spec[:-1], spec[-1]) if isinstance(spec[-1], torch.dtype) else (spec, dtype)
            return torch.randn(shape, dtype=kind, device=device)

        return [make(spec) for spec in self.arguments]

    def __call__(self, *arguments, suffix=""):
        return getattr(kernels, self.kernel + suffix)(*arguments, **self.options)


X, ROW, HEADS, TABLE = (2, 6, 37), (2, 1, 37), (2, 5, 3, 14), (1, 5, 1, 14)
F32, F64 = torch.float32, torch.float64

# The first case of each kernel has the kernel's name.
CASES = {
    "rms_norm": Case("rms_norm", [X, (37,), 1e-5], llama_norm),
    "rms_norm without weight": Case("rms_norm", [X], llama_norm),
    "layer_norm_modulate": Case(
        "layer_norm_modulate", [X, ROW, ROW], lambda x, a, b: F.layer_norm(x, (37,), eps=1e-6) * (1 + a) + b
    ),
    "layer_norm_modulate in float32": Case(
        "layer_norm_modulate",
        [X, (*ROW, F32), (*ROW, F32)],
        lambda x, a, b: (F.layer_norm(x.float(), (37,), eps=1e-3) * (1 + a) + b).type_as(x),
        dict(eps=1e-3),
    ),
    "rms_norm_modulate": Case("rms_norm_modulate", [X, ROW, (37,)], lambda x, a, b: llama_norm(x) * (1 + a) + b),
    "rms_norm_modulate by frames": Case(
        "rms_norm_modulate", [X, (2, 2, 37)], lambda x, a: llama_norm(x) * (1 + by_token(a, [3, 3])), dict(segments=3)
    ),
    "scale_shift": Case("scale_shift", [X, X, X], lambda x, a, b: x * (1 + a) + b),
    "scale_shift by frames": Case(
        "scale_shift",
        [X, (2, 3, 37), (1, 3, 37)],
        lambda x, a, b: x * (1 + by_token(a, [2, 2, 2])) + by_token(b, [2, 2, 2]),
        dict(segments=2),
    ),
    "scale_shift by segments": Case(
        "scale_shift",
        [X, (2, 3, 37), (2, 3, 37)],
        lambda x, a, b: x * (1 + by_token(a, [1, 0, 5])) + by_token(b, [1, 0, 5]),
        dict(segments=[1, 0, 5]),
    ),
    "gated_residual": Case("gated_residual", [X, X, (*ROW, F32)], lambda x, y, g: (x.float() + y * g).type_as(x)),
    "gated_residual by segments": Case(
        "gated_residual", [X, X, (2, 2, 37)], lambda x, y, g: x + by_token(g, [4, 2]) * y, dict(segments=(4, 2))
    ),
    "swiglu": Case("swiglu", [X, X], lambda x, up: F.silu(x) * up),
    "swiglu packed": Case("swiglu", [(3, 74)], lambda x: F.silu(x[:, :37]) * x[:, 37:]),
    "geglu": Case("geglu", [X, X], lambda x, up: F.gelu(x, approximate="tanh") * up, dict(approximate="tanh")),
    "geglu packed": Case("geglu", [(3, 74)], lambda x: F.gelu(x[:, :37]) * x[:, 37:]),
    "rope": Case("rope", [HEADS, TABLE, TABLE], llama_rope, dict(interleaved=False)),
    "rope interleaved": Case("rope", [HEADS, (*TABLE, F32), (*TABLE, F32)], flux_rope, dict(interleaved=True)),
    "rope by pairs in float64": Case(
        "rope",
        [HEADS, (1, 5, 1, 7, F64), (1, 5, 1, 7, F64)],
        lambda x, cos, sin: flux_rope(x, cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)),
        dict(interleaved=True),
    ),
    "rope complex": Case("rope", [HEADS, (1, 5, 1, 7, torch.complex128)], complex_rope, dict(interleaved=True)),
    "rms_norm_rope": Case(
        "rms_norm_rope",
        [HEADS, (14,), TABLE, TABLE],
        lambda x, w, cos, sin: llama_rope(llama_norm(x, w), cos, sin),
        dict(interleaved=False),
    ),
    "rms_norm_rope across heads": Case(
        "rms_norm_rope",
        [HEADS, (3, 14), (*TABLE, F32), (*TABLE, F32)],
        lambda x, w, cos, sin: flux_rope(llama_norm(x.flatten(2), w.flatten()).view(x.shape), cos, sin),
        dict(interleaved=True),
    ),
    "group_norm_silu": Case(
        "group_norm_silu", [(2, 6, 5, 3), 3, (6,), (6,)], lambda x, g, w, b: F.silu(F.group_norm(x, g, w, b))
    ),
}
NAMES = [name for name, case in CASES.items() if name == case.kernel]
