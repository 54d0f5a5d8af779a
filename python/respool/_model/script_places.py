"""The attributes of a TorchScript module, which it keeps in C++ and hands out as copies."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from respool._model.places import Place

_OPAQUE = (torch._C.ScriptModule, torch._C.ScriptObject)


def places_of(module: Any) -> Iterator[Place]:
    try:
        attributes = torch._C._jit_debug_module_iterators(module)["named_attributes"]  # type: ignore[attr-defined]
    except RuntimeError:  # a loaded module can hold a class that Python does not know
        return
    for name, value in attributes:
        if not isinstance(value, _OPAQUE):
            read, write = (functools.partial(method, name) for method in (module.getattr, module.setattr))
            yield Place(name, module, read, write, _same_copies)


def _same_copies(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or isinstance(a, torch.Tensor):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same_copies, a, b))
    if isinstance(a, dict):
        return _same_copies(list(a.items()), list(b.items()))
    if a is b or isinstance(a, _OPAQUE):
        return True
    return _same_copies(vars(a), vars(b)) if hasattr(a, "__dict__") else repr(a) == repr(b)  # a NaN equals itself
