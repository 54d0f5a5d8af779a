"""What a workload is held against: its result in float64, and the time of its heavy kernels."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from respool._common.measure import Inputs, timed_call

_HEAVY_OP = re.compile(r"aten::(mm|addmm|bmm|baddbmm|\w*attention\w*|\w*conv\w*)")
_LAYOUT_KERNEL = re.compile(r"nchwToNhwc|nhwcToNchw|AddPadding|Memset|Memcpy")  # which those ops also launch


def as_vector(output: object) -> torch.Tensor:
    """All numbers of an output, in float64 on the CPU."""
    if isinstance(output, torch.Tensor):
        return output.flatten().cpu().double()
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, Sequence) else ()
    return torch.cat([torch.empty(0, dtype=torch.float64), *map(as_vector, parts)])


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    return value.to(_widen(value.dtype)) if isinstance(value, torch.Tensor) else value


def _call_widened(self: object, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    args, kwargs = tree_map(_widen, (args, kwargs or {}))
    return tree_map(_widen, func(*args, **kwargs))


class _WideWeights(TorchFunctionMode):
    """Widens a weight for one use at a time, so that the model is never held twice."""

    __torch_function__ = _call_widened


class _WideCasts(TorchDispatchMode):
    """Overrules the casts that a model spells out, such as `x.float()`."""

    __torch_dispatch__ = _call_widened


def in_float64(model: torch.nn.Module, inputs: Inputs) -> torch.Tensor:
    """The result from the same weights and inputs, with every op in float64."""
    with _WideWeights(), _WideCasts():
        output = model(**inputs)
    return as_vector(output)


def relative_error(output: object, reference: torch.Tensor) -> float:
    return float((as_vector(output) - reference).norm() / reference.norm())


def heavy_seconds(model: torch.nn.Module, inputs: Sequence[Inputs], device: torch.device) -> float:
    """The summed time of the matmul, attention and convolution kernels of one eager call."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        for each in inputs:
            timed_call(model, each, device)
    ops = [event for event in profiler.events() if _HEAVY_OP.fullmatch(event.name)]
    if on_gpu:
        total = sum(kernel.duration for op in ops for kernel in op.kernels if not _LAYOUT_KERNEL.search(kernel.name))
    else:
        total = sum(op.self_cpu_time_total for op in ops)
    if not total:
        raise RuntimeError("torch's profiler saw no matmul, attention or convolution")
    return float(total) / 1e6 / len(inputs)
