"""Runs one object's calls of a method, such as `generate` or a pipeline's `__call__`, inside a scope.

Python looks `__call__` up on the class, and whatever is put on the object would travel with its pickles and copies.
So a wrapper stands in the class that defines the method while any object has a scope, and passes everyone else's calls
on. It is a plain function, since torch.compile and TorchScript can follow no other descriptor.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Is given the bound method and then its arguments, and returns the call's result.
Scope = Callable[..., Any]


class _Scopes:
    """Only its wrapper holds it, so it keeps no class alive."""

    def __init__(self, function: Any, applies: Callable[[Any], bool] | None) -> None:
        self.function, self.applies = function, applies
        self.by_id: dict[int, tuple[weakref.ref[Any], Scope]] = {}  # the objects need not be hashable

    def bind(self, instance: object) -> Any:
        """None if the object has no scope now."""
        if (self.applies is not None and not self.applies(instance)) or id(instance) not in self.by_id:
            return None
        return functools.partial(self.by_id[id(instance)][1], types.MethodType(self.function, instance))

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that is pickled by value."""
        return _Scopes, (self.function, self.applies)


def _template(_respool_scopes: Any) -> Any:
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scoped = _respool_scopes.bind(self)
        return _respool_scopes.function(self, *args, **kwargs) if scoped is None else scoped(*args, **kwargs)

    return wrapper


_WRAPPER_CODE = _template(None).__code__


def _wrap(function: Any, applies: Callable[[Any], bool] | None) -> Any:
    # TorchScript reads the method's source, and looks its names up in the wrapper's globals.
    names = function.__globals__
    if cells := dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)):
        with suppress(ValueError):  # a cell is empty
            names = names | {name: cell.cell_contents for name, cell in cells.items()}
    wrapper: Any = types.FunctionType(_WRAPPER_CODE, names, closure=_template(_Scopes(function, applies)).__closure__)
    functools.update_wrapper(wrapper, function)
    with suppress(NameError, ValueError):  # `inspect.getfullargspec` does not look at what is wrapped
        wrapper.__signature__ = inspect.signature(function)
    return wrapper


def _scopes_of(function: Any) -> _Scopes | None:
    is_wrapper = type(function) is types.FunctionType and function.__code__ is _WRAPPER_CODE
    return function.__closure__[0].cell_contents if is_wrapper else None


def add(instance: object, name: str, scope: Scope, applies: Callable[[Any], bool] | None = None) -> None:
    """Does nothing unless the object's class has such a method as a plain function. `applies` is asked in each call."""
    owner = next((base for base in type(instance).__mro__ if name in vars(base)), None)
    if owner is None or type(function := vars(owner)[name]) is not types.FunctionType:
        return
    wrapper = function if _scopes_of(function) else _wrap(function, applies)
    scopes, key = _scopes_of(wrapper), id(instance)
    assert scopes is not None
    with suppress(TypeError):  # it has `__slots__` and allows no weak reference
        scopes.by_id[key] = weakref.ref(instance, lambda _: _discard(owner, name, scopes, key)), scope
        if wrapper is not function:
            setattr(owner, name, wrapper)


def remove(instance: object, name: str) -> None:
    for owner in type(instance).__mro__:
        if scopes := _scopes_of(vars(owner).get(name)):
            _discard(owner, name, scopes, id(instance))


def _discard(owner: type, name: str, scopes: _Scopes, key: int) -> None:
    scopes.by_id.pop(key, None)
    if not scopes.by_id and _scopes_of(vars(owner).get(name)) is scopes:
        setattr(owner, name, scopes.function)
