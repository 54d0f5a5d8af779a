"""clear_memory."""

import ctypes
import gc
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn

from respool._accelerate import budget
from respool._common.arguments import name_of
from respool._model import entries

_Device = torch.device | str | int


def clear_memory(tensors: list[Any] | None = None, devices: _Device | Iterable[_Device] | None = None) -> None:
    """Empties the list `tensors`, collects garbage, and gives cached memory back, that of respool's graphs included.

    `devices` are strings, indices or torch.devices; by default, all in use. One that is not in use is not started.
    """
    if tensors is not None and not isinstance(tensors, list):
        raise TypeError(f"respool.clear_memory empties a list, not {name_of(tensors)}")
    named = None if devices is None else [_parse(device) for device in _each(devices)]
    chosen = [device for device in _in_use() if named is None or any(_means(name, device) for name in named)]

    if tensors is not None:
        tensors.clear()
    for device in chosen:
        torch.accelerator.synchronize(device)
    if gpus := {device for device in chosen if device.type == "cuda"}:
        for target in list(entries.accelerated):
            if _may_have_run_on(target, gpus):
                entries.drop_plans(target, lambda plan: plan["graph"])
    budget.empty_arenas(lambda device: named is None or any(_means(name, device) for name in named))
    gc.collect()
    for device in chosen:
        _empty_cache(device)
    if named is None or any(name.type == "cpu" for name in named):
        _trim_host()


def _each(devices: object) -> Iterable[object]:
    return devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]


def _parse(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, _Device):
        raise TypeError(f"a device must be a string, an index or a torch.device, not {name_of(device)}")
    try:
        if isinstance(device, int):
            return torch.device((torch.accelerator.current_accelerator() or torch.device("cuda")).type, device)
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device: {error}") from None


def _in_use() -> list[torch.device]:
    """The devices where torch's allocator holds memory. Asking for that starts no context."""
    devices = [
        torch.device(kind, index)
        for kind, backend in (("cuda", torch.cuda), ("xpu", torch.xpu))
        if backend.is_initialized()
        for index in range(backend.device_count())
        if backend.memory_reserved(index) > 0
    ]
    return [*devices, torch.device("mps", 0)] if torch.backends.mps.is_available() else devices


def _means(name: torch.device, device: torch.device) -> bool:
    if name.type != device.type:
        return False
    if name.type == "cpu":
        return True
    bare = name.index is None and name.type != "mps"
    return bool(device.index == (torch.get_device_module(name).current_device() if bare else name.index or 0))


def _may_have_run_on(target: object, gpus: set[torch.device]) -> bool:
    # A model that has been moved off a GPU still has its graphs there.
    tensors = chain(target.parameters(), target.buffers()) if isinstance(target, nn.Module) else ()
    homes = {tensor.device for tensor in tensors if tensor.is_cuda}
    return not homes or not homes.isdisjoint(gpus)


def _empty_cache(device: torch.device) -> None:
    backend = torch.get_device_module(device)
    if device.type == "mps":
        backend.empty_cache()
        return
    with backend.device(device):
        backend.empty_cache()
        if device.type == "cuda" and hasattr(torch._C, "_host_emptyCache"):
            torch._C._host_emptyCache()  # pinned memory, such as the ring of load_weights


def _trim_host() -> None:
    """glibc keeps freed memory for itself until it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
