"""The methods of accelerated modules that get more than their modules' replays."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from respool._loader.load import engine
from respool._model import entries, method_scopes

# Methods that users call in place of `forward`.
_REPLAYED = re.compile(r"(en|de)code(_\w+)?|get_\w+_features")
# With a static cache, transformers' generate() asks this for a compiled forward.
_COMPILED_CALL = "get_compiled_call"


def install(model: nn.Module) -> None:
    for module, name in _methods_of(model):
        if name == _COMPILED_CALL:
            method_scopes.add(module, name, _plain_call)
        else:
            method_scopes.add(module, name, functools.partial(_replay, name), _is_outermost)


def remove(model: nn.Module) -> None:
    for module, name in _methods_of(model):
        method_scopes.remove(module, name)


def _methods_of(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    modules = list(model.modules())
    names = {owner: [name for name in dir(owner) if _is_wanted(owner, name)] for owner in set(map(type, modules))}
    return ((module, name) for module in modules for name in names[type(module)])


def _is_wanted(owner: type, name: str) -> bool:
    if name != _COMPILED_CALL and not _REPLAYED.fullmatch(name):
        return False
    function = inspect.getattr_static(owner, name, None)
    pauses = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return not any(test(function) for test in pauses)


def _is_outermost(module: object) -> bool:
    """Inside another call, a method is part of that."""
    has_entry = not is_dynamo_compiling() and getattr(module, entries.SLOT, None) is not None
    return has_entry and not engine().calls.is_in_call()


def _replay(name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method that is given no tensor, as SentenceTransformer's `encode` is, has a tokenizer's work to do first."""
    module = method.__self__
    entry = entries.entry_of(module)
    if entry is None or entry.session.budget or not any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
        return method(*args, **kwargs)
    own = entry.methods.get(name)
    if own is None or own.inner is not method.__func__:
        own = entry.methods[name] = engine().Entry(module, entry.session, True, method.__func__, True)
    return own(*args, **kwargs)


def _plain_call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = method.__self__
    return module.__call__ if entries.entry_of(module) else method(*args, **kwargs)
