"""signpost and label: names in a profile for what is not a module."""

import contextlib
import functools
import inspect
import reprlib
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

_HAS_NVTX = hasattr(torch._C, "_nvtx")

# The engine's side of signposts while a profile runs. At other times a signpost does not need the engine.
listener: ModuleType | None = None


@contextlib.contextmanager
def heard_by(engine: ModuleType) -> Iterator[None]:
    global listener
    before, listener = listener, engine
    try:
        yield
    finally:
        listener = before


def signpost(name: str) -> contextlib.AbstractContextManager[None]:
    """Gives the ops inside the `with` block a row of their own in a profile, and a range in NVTX."""
    return _Signpost(_checked_name("signpost", name))


class _Signpost:
    def __init__(self, name: str) -> None:
        self._name = name
        self._depth = 0

    def __enter__(self) -> None:
        if _HAS_NVTX:
            torch.cuda.nvtx.range_push(self._name)
        if listener is not None:
            self._depth = listener.enter_signpost(self._name)

    def __exit__(self, *_: object) -> None:
        if listener is not None:
            listener.leave_signpost(self._depth)
            self._depth = 0
        if _HAS_NVTX:
            torch.cuda.nvtx.range_pop()


@contextlib.contextmanager
def label(owner: Any, key: object, name: str) -> Iterator[None]:
    """Inside the `with` block, each call of `owner.key` or `owner[key]` runs under the signpost `name`."""
    name = _checked_name("label", name)
    is_item = not isinstance(key, str) or (isinstance(owner, Mapping | nn.ModuleDict) and key in owner)
    value = owner[key] if is_item else getattr(owner, str(key))
    if not callable(value):
        raise TypeError(f"respool.label needs something to call, but {key!r} is {reprlib.repr(value)}")
    if isinstance(value, nn.Module):  # its parent takes nothing else in its place
        owner, key, is_item = value, "forward", False
    with _replaced_item(owner, key, name) if is_item else _replaced_attribute(owner, str(key), name):
        yield


@contextlib.contextmanager
def _replaced_item(owner: Any, key: Any, name: str) -> Iterator[None]:
    if not isinstance(owner, MutableSequence | MutableMapping):
        raise TypeError(f"respool.label cannot replace an item of a {type(owner).__name__}: make it a list or a dict")
    original = owner[key]
    owner[key] = labelled = _labelled(original, name)
    try:
        yield
    finally:  # it may have moved
        for place in list(owner) if isinstance(owner, Mapping) else range(len(owner)):
            if owner[place] is labelled:
                owner[place] = original


@contextlib.contextmanager
def _replaced_attribute(owner: Any, key: str, name: str) -> Iterator[None]:
    stored = inspect.getattr_static(owner, key, None)
    if isinstance(owner, type) and isinstance(stored, staticmethod | classmethod):
        labelled: Any = type(stored)(_labelled(stored.__func__, name))
    else:
        labelled = _labelled(getattr(owner, key), name)
    is_slot = inspect.isdatadescriptor(stored) and not isinstance(owner, type)
    is_own = is_slot or key in getattr(owner, "__dict__", ())
    original = getattr(owner, key) if is_slot else stored
    try:
        setattr(owner, key, labelled)
    except (AttributeError, TypeError) as error:
        raise TypeError(f"respool.label cannot replace {key!r}: {error}. Use respool.signpost at its call.") from None
    try:
        yield
    finally:
        if is_own:
            setattr(owner, key, original)
        else:
            delattr(owner, key)


def _labelled(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    if not isinstance(function, types.FunctionType | types.MethodType):
        return _LabelledObject(function, name)

    @functools.wraps(function)
    def labelled(*args: Any, **kwargs: Any) -> Any:
        with _Signpost(name):
            return function(*args, **kwargs)

    return labelled


class _LabelledObject:
    """Stands in for a callable object, whose attributes stay within reach."""

    __slots__ = ("_respool_callable", "_respool_name")

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        object.__setattr__(self, "_respool_callable", function)
        object.__setattr__(self, "_respool_name", name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _Signpost(self._respool_name):
            return self._respool_callable(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._respool_callable), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, key: str) -> Any:
        return getattr(object.__getattribute__(self, "_respool_callable"), key)

    def __setattr__(self, key: str, value: object) -> None:
        setattr(self._respool_callable, key, value)


def _checked_name(caller: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"respool.{caller} takes a string for a name, not {reprlib.repr(name)}")
    if not name:
        raise ValueError(f"respool.{caller} needs a name that is not empty")
    return name
