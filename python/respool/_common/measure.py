"""Timing and bit comparison, as the demo and the benchmarks do them."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

WARM_UP_CALLS = 4  # record, record again, verify, first replay

Inputs = Mapping[str, Any]
Snapshot = list[tuple[object, ...]]

_MIN_CALLS, _MAX_CALLS = 10, 500


def timed_call(model: Callable[..., object], inputs: Inputs, device: torch.device) -> float:
    """Seconds for one whole call, from an idle device until it is idle again."""
    _synchronize(device)
    start = time.perf_counter()
    model(**inputs)
    _synchronize(device)
    return time.perf_counter() - start


def timed_calls(
    model: Callable[..., object], inputs: Sequence[Inputs], device: torch.device, seconds: float
) -> list[float]:
    """Time calls for about `seconds`, rotating through `inputs`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    for each in itertools.islice(itertools.cycle(inputs), _MAX_CALLS):
        times.append(timed_call(model, each, device))
        if len(times) >= _MIN_CALLS and time.perf_counter() > deadline:
            break
    return times


def snapshot(output: object) -> Snapshot:
    """A host copy of an output that equals another only if every raw byte does: 0.0 is not -0.0, and NaN is NaN."""
    if isinstance(output, torch.Tensor):
        raw = bytearray(output.nbytes)
        if raw:
            torch.frombuffer(raw, dtype=output.dtype).view(output.shape).copy_(output.detach())
        return [(output.dtype, tuple(output.shape), raw)]
    if isinstance(output, Mapping):
        return [(key, *leaf) for key, value in output.items() for leaf in snapshot(value)]
    if isinstance(output, tuple | list):
        return [(index, *leaf) for index, value in enumerate(output) for leaf in snapshot(value)]
    if output is None:
        return [(None,)]
    raise TypeError(f"cannot compare the bits of a {type(output).__name__}: expected tensors, tuples, lists or dicts")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
