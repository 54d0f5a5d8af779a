"""Describes all that some objects lead to, so that twins can be compared with their aliasing."""

import collections
import types

import torch
from torch import nn

from tests.support.twins import raw_bytes

_MODULE_PARTS = set(vars(nn.Module())) - {"_buffers", "_modules", "training"} | {"_compiled_call_impl"}


def describe_graph(*roots):
    """Objects and storages are numbered in the order in which they are met."""
    numbers, storages, kept = {}, {}, []

    def describe(value):
        if value is None or isinstance(value, bool | int | float | str | torch.dtype | torch.device | type):
            return type(value), repr(value)
        if isinstance(value, types.FunctionType):
            return value.__code__
        if isinstance(value, tuple):
            return type(value), [describe(item) for item in value]
        if id(value) in numbers:
            return "again", numbers[id(value)]
        numbers[id(value)] = len(numbers)
        kept.append(value)
        names = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        attributes = {name: getattr(value, name) for name in names if hasattr(value, name)} | getattr(
            value, "__dict__", {}
        )
        skipped = _MODULE_PARTS if isinstance(value, nn.Module) else ()
        return type(value), contents(value), [(k, describe(v)) for k, v in attributes.items() if k not in skipped]

    def contents(value):
        if isinstance(value, torch.Tensor):
            storage = storages.setdefault(value.untyped_storage()._cdata, len(storages))
            layout = value.shape, value.stride(), value.storage_offset(), value.dtype
            return layout, storage, raw_bytes(value).numpy().tobytes()
        if isinstance(value, dict):
            return [(describe(key), describe(item)) for key, item in value.items()]
        if isinstance(value, set):
            return sorted(map(repr, value))
        return [describe(item) for item in value] if isinstance(value, list | collections.deque) else None

    return [describe(root) for root in roots]
