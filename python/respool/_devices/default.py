"""default_device and keep_default_device."""

import functools
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from respool._loader.load import engine


@contextmanager
def default_device(device: torch.device | str | int | None) -> Iterator[None]:
    """On this thread, factories such as `torch.zeros` that are given no device use this one. No other op is slowed.

    None suspends any default, torch's too. The block leaves the default as it found it.
    """
    chosen = None if device is None else _parse(device)
    saved = engine().devices.SavedDefault()
    try:
        saved.replace(chosen)
        yield
    finally:
        saved.restore()


@contextmanager
def keep_default_device() -> Iterator[None]:
    """Puts the thread's default device back after code that changes it, such as by `torch.set_default_device`."""
    saved = engine().devices.SavedDefault()
    try:
        yield
    finally:
        saved.restore()


def _parse(device: object) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(
            f"respool.default_device takes a string, an index, a torch.device or None, not {reprlib.repr(device)}"
        )
    return _usable(device)


@functools.cache
def _usable(name: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"respool.default_device: {name!r} is not a device: {error}") from None
    if device.type == "cuda" and not 0 <= (device.index or 0) < (count := torch.cuda.device_count()):
        raise ValueError(f"respool.default_device: there is no device {name!r}: torch sees {count} CUDA devices")
    if device.type not in ("cpu", "cuda", "meta"):
        try:
            torch.empty(0, device=device)
        except Exception as error:  # each missing back end fails in its own way
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ValueError(f"respool.default_device: torch cannot make a tensor on {name!r}: {cause}") from error
    return device
