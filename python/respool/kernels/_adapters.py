"""Liger's kernels as the `triton` family, and comfy-kitchen's as `kitchen`. Neither is imported before it is tried.

All count as `fast`: they sum in another order than ATen, and promise nothing about their error.
"""

import importlib
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from respool.kernels import _catalog as catalog
from respool.kernels._implementation import Implementation

PACKAGES = {"kitchen": "comfy_kitchen", "triton": "liger_kernel"}

_WIDEST_LIGER_ROW = 65536
_found: dict[str, Any] = {}  # by path; None if it does not import


def _find(path: str) -> Any:
    if path not in _found:
        module, _, name = path.rpartition(".")
        try:
            _found[path] = getattr(importlib.import_module(module), name)
        except Exception as error:  # a package built for another torch can raise anything
            logging.getLogger("respool.kernels").info("%s cannot be used: %s", path, error)
            _found[path] = None
    return _found[path]


def _call_kitchen(path: str, tensors: list[Tensor], eps: float | None) -> Tensor:
    result: Tensor = _find(path)(*tensors, *([] if eps is None else [eps]))
    return result


# Its functions end in C, which a recording cannot follow. As calls of this operator they are steps of a plan.
_library = torch.library.Library("respool_steps", "FRAGMENT")
_library.define("kitchen(str path, Tensor[] tensors, float? eps) -> Tensor")
_library.impl("kitchen", _call_kitchen, "CompositeExplicitAutograd")


def function_at(path: str) -> Any:
    if not path.startswith(PACKAGES["kitchen"]):
        return _find(path)

    def as_step(*arguments: Any) -> Tensor:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        result: Tensor = torch.ops.respool_steps.kitchen(path, tensors, *(arguments[len(tensors) :] or [None]))
        return result

    return as_step


def _adapt(
    kernel: catalog.Kernel, family: str, path: str, call: Callable[..., Tensor], fits: Callable[..., bool]
) -> Implementation:
    def run(x: Tensor, *others: Any) -> Tensor:
        with torch.cuda.device(x.device.index if x.is_cuda else -1):
            return call(function_at(path), x, *others)

    def supports(*arguments: Any) -> bool:
        return fits(*arguments) and _find(path) is not None

    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    return Implementation(kernel, run, family, "fast", dtypes, capability=(7, 5), supports=supports)


def _dense(x: Tensor, *others: Tensor | None) -> bool:
    """All are contiguous, aligned for 16-byte loads, and of the dtype of `x`."""
    return all(t is None or (t.dtype == x.dtype and t.is_contiguous() and t.data_ptr() % 16 == 0) for t in (x, *others))


def _fits_liger(x: Tensor, *others: Tensor | None) -> bool:
    return x.shape[-1] <= _WIDEST_LIGER_ROW and _dense(x, *others)


def _fits_liger_modulation(
    x: Tensor, scale: Tensor, shift: Tensor | None, weight: Tensor | None, eps: float, segments: object
) -> bool:
    # Each row of `scale` has to serve one run of consecutive rows of `x`.
    rows = scale.numel() // scale.shape[-1]
    leading = next(n for n in range(scale.dim()) if math.prod(scale.shape[:n]) == rows)
    in_runs = scale.shape[:leading] == x.shape[:leading]
    same_rows = shift is None or shift.shape == scale.shape
    return segments is None and in_runs and same_rows and _fits_liger(x, scale, shift, weight)


def _fits_kitchen_modulation(x: Tensor, scale: Tensor, shift: Tensor | None, *options: object) -> bool:
    only_eps = sum(option is not None for option in options) == 1
    return only_eps and shift is not None and x.dtype == scale.dtype == shift.dtype and _dense(x)


def _kitchen_modulation(kernel: catalog.Kernel, name: str) -> Implementation:
    def call(function: Callable[..., Tensor], x: Tensor, scale: Tensor, shift: Tensor, *options: Any) -> Tensor:
        return function(x, scale, shift, options[-2])

    return _adapt(kernel, "kitchen", f"comfy_kitchen.{name}", call, _fits_kitchen_modulation)


def rotation_matrices(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The tables as comfy-kitchen takes them: a 2x2 matrix for each pair of features."""
    half = x.shape[-1] // 2

    def sides(table: Tensor) -> tuple[Tensor, ...]:
        if table.shape[-1] == half:
            return table, table
        return table.unflatten(-1, (half, 2)).unbind(-1) if interleaved else table.chunk(2, -1)

    (cos1, cos2), (sin1, sin2) = sides(cos), sides(sin)
    return torch.unflatten(torch.stack([cos1, -sin1, sin2, cos2], -1), -1, (2, 2))


def _fits_kitchen_rope(x: Tensor, cos: Tensor, sin: Tensor | None) -> bool:
    return sin is not None and x.dim() == cos.dim() == 4 and x.itemsize == 2 and cos.dtype == sin.dtype and _dense(x)


def _kitchen_ropes(interleaved: bool) -> list[Implementation]:
    suffix = "1" if interleaved else "_split_half1"
    return [
        _adapt(
            catalog.ROPE,
            "kitchen",
            f"comfy_kitchen.apply_rope{suffix}",
            lambda function, x, *tables: function(x, rotation_matrices(x, *tables)),
            lambda x, cos, sin, layout: layout == interleaved and _fits_kitchen_rope(x, cos, sin),
        ),
        _adapt(
            catalog.RMS_NORM_ROPE,
            "kitchen",
            f"comfy_kitchen.rms_rope{suffix}",
            lambda function, x, weight, cos, sin, layout, eps: function(
                x, rotation_matrices(x, cos, sin, layout), weight, eps
            ),
            lambda x, weight, cos, sin, layout, eps: (
                layout == interleaved
                and weight is not None
                and weight.dim() == 1
                and _dense(x, weight)
                and _fits_kitchen_rope(x, cos, sin)
            ),
        ),
    ]


ADAPTERS = [
    _adapt(
        catalog.RMS_NORM,
        "triton",
        "liger_kernel.ops.rms_norm.LigerRMSNormFunction",
        lambda function, x, weight, eps: function.apply(x, weight, float(eps)),
        lambda x, weight, eps: weight is not None and _fits_liger(x, weight),
    ),
    _adapt(
        catalog.RMS_NORM_MODULATE,
        "triton",
        "liger_kernel.ops.modulated_rms_norm.LigerModulatedRMSNormFunction",
        lambda function, x, scale, shift, weight, eps, segments: function.apply(x, weight, scale, shift, float(eps)),
        _fits_liger_modulation,
    ),
    _adapt(
        catalog.SWIGLU,
        "triton",
        "liger_kernel.ops.swiglu.LigerSiLUMulFunction",
        lambda function, x, up: function.apply(x, up),
        _fits_liger,
    ),
    _adapt(
        catalog.GEGLU,
        "triton",
        "liger_kernel.ops.geglu.LigerGELUMulFunction",
        lambda function, x, up, approximate: function.apply(x, up),
        lambda x, up, approximate: approximate == "tanh" and _fits_liger(x, up),
    ),
    _kitchen_modulation(catalog.LAYER_NORM_MODULATE, "adaln"),
    _kitchen_modulation(catalog.RMS_NORM_MODULATE, "rms_adaln"),
    *_kitchen_ropes(interleaved=True),
    *_kitchen_ropes(interleaved=False),
]
