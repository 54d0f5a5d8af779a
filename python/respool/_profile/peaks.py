"""The bandwidth and the matmul rates that a device reaches, measured once for each setting."""

import functools
import math
from collections.abc import Callable

import torch

from respool._common.measure import timed_call

_COPIED_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}  # more than the caches hold
_LONG_ENOUGH = 2e-3  # seconds for one matmul
_LARGEST_MATRIX = 4096

# By the names that the engine gives them.
FLOAT_TYPES = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16}


def bytes_per_us(device: torch.device) -> float:
    """Read and written by a plain copy. 0 if there is no room to measure it."""
    return _bandwidth(device, torch.get_num_threads())


def flops_per_us(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of a large square matmul. 0 if there is no room to measure it."""
    return _matmul_rate(device, dtype, torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision)


@functools.cache
def _bandwidth(device: torch.device, *_settings: object) -> float:
    try:
        source, target = torch.ones(2, _COPIED_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    except torch.OutOfMemoryError:
        return 0
    return 2 * _COPIED_BYTES[device.type] / _shortest(lambda: target.copy_(source), device) / 1e6


@functools.cache
def _matmul_rate(device: torch.device, dtype: torch.dtype, *_settings: object) -> float:
    generator = torch.Generator(device).manual_seed(0)  # a GPU multiplies zeros faster
    size, seconds, best = 64, 0.0, 0.0
    while size < _LARGEST_MATRIX and seconds < _LONG_ENOUGH:
        size = _LARGEST_MATRIX if device.type == "cuda" else 2 * size
        try:
            a, b, out = torch.randn(3, size, size, generator=generator, dtype=dtype, device=device)
            seconds = _shortest(functools.partial(torch.mm, a, b.T, out=out), device)
        except torch.OutOfMemoryError:
            return 0
        best = max(best, 2 * size**3 / seconds / 1e6)
    return best


def _shortest(work: Callable[[], object], device: torch.device) -> float:
    repeats = 8 if device.type == "cuda" else 1  # which hides the launch

    def several() -> None:
        for _ in range(repeats):
            work()

    best = math.inf
    for _ in range(3):
        best = min(best, timed_call(several, {}, device) / repeats)
    return best
