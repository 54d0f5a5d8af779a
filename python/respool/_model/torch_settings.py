"""Torch's process-wide settings, as places: a forward may switch one and leave it so."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from respool._model.places import Place

_Setting = tuple[str, Callable[[], Any], Callable[[Any], object]]

_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
_FLAGS = (
    (cudnn, ("enabled", "benchmark", "deterministic")),
    (mkldnn, ("enabled", "deterministic")),
    (cuda.matmul, ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")),
    (cuda.matmul, ("allow_fp16_accumulation",)),
)
# Each comes before those that inherit from it.
_FLOAT32_OPS = (
    ("generic", "all"),
    *((name, op) for name in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)


def places() -> Iterator[Place]:
    for name, read, write in _settings():
        place = Place(f"torch's setting of {name}", read, read, write, operator.eq)
        place.is_setting = True
        yield place


def _settings() -> Iterator[_Setting]:
    yield "the default dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "threads", torch.get_num_threads, torch.set_num_threads
    yield "denormals", lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal
    yield "determinism", _determinism, _set_determinism
    yield "float32 precision", _float32_precisions, _set_float32_precisions
    for name in _ATTENTION_BACKENDS:
        yield f"{name} attention", getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    for owner, names in _FLAGS:
        for name in names:
            yield name, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(saved: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(saved[0], warn_only=saved[1])


def _float32_precisions() -> list[Any]:
    """Torch has an older and a newer interface, and refuses to read the older one while they disagree."""
    older: list[Any] = [None, None]
    for index, read in enumerate((torch.get_float32_matmul_precision, torch._C._get_cudnn_allow_tf32)):
        with contextlib.suppress(RuntimeError):
            older[index] = read()
    return older + [torch._C._get_fp32_precision_getter(*op) for op in _FLOAT32_OPS]


def _set_float32_precisions(saved: list[Any]) -> None:
    writers: list[Any] = [torch.set_float32_matmul_precision, torch._C._set_cudnn_allow_tf32]
    writers += [functools.partial(torch._C._set_fp32_precision_setter, *op) for op in _FLOAT32_OPS]
    for index, write in enumerate(writers):
        if saved[index] not in (None, _float32_precisions()[index]):
            write(saved[index])
