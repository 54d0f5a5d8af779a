"""Runs one object's calls of a method, such as `generate` or a pipeline's `__call__`, inside a scope.

Python looks `__call__` up on the class, and whatever is put on the object would travel with its pickles and copies.
So a descriptor stands in the class while any of its objects has a scope. Everyone else gets the plain method from it.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Is given the call, makes it, and returns its result.
Scope = Callable[[Callable[[], Any]], Any]


class _ScopedMethod:
    def __init__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name
        self._own = vars(owner).get(name)  # None if it is inherited
        self._scopes: dict[int, tuple[weakref.ref[Any], Scope]] = {}  # by id: the objects need not be hashable

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self._own is None:
            method = getattr(super(self._owner, owner if instance is None else instance), self._name)
        else:
            method = self._own.__get__(instance, owner)
        if id(instance) not in self._scopes:
            return method
        scope = self._scopes[id(instance)][1]

        @functools.wraps(getattr(method, "__func__", method))
        def scoped(_: object, /, *args: Any, **kwargs: Any) -> Any:
            return scope(lambda: method(*args, **kwargs))

        return types.MethodType(scoped, instance)

    def add(self, instance: object, scope: Scope) -> None:
        key = id(instance)
        self._scopes[key] = weakref.ref(instance, lambda _: self.discard(key)), scope
        setattr(self._owner, self._name, self)

    def discard(self, key: int) -> None:
        self._scopes.pop(key, None)
        if self._scopes or vars(self._owner).get(self._name) is not self:
            return
        if self._own is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


def add(instance: object, name: str, scope: Scope) -> None:
    """Does nothing unless the object's class has such a method in Python."""
    owner = type(instance)
    if not inspect.isfunction(getattr(owner, name, None)):
        return
    method = vars(owner).get(name)
    if not isinstance(method, _ScopedMethod):
        method = _ScopedMethod(owner, name)
    with suppress(TypeError):  # it has `__slots__` and allows no weak reference
        method.add(instance, scope)


def remove(instance: object, name: str) -> None:
    if isinstance(method := vars(type(instance)).get(name), _ScopedMethod):
        method.discard(id(instance))
