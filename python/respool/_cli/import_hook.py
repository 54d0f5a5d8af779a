"""Runs something as soon as a module has been imported, without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(importlib.abc.MetaPathFinder):
    """The finder stays until the module has run, since a program may look for a module and never import it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._finish)
        return spec

    def _finish(self) -> None:
        sys.meta_path.remove(self)
        self._action()


class _Loader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, finish: Callable[[], None]) -> None:
        self._spec, self._finish = spec, finish
        self._original: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._original.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._original
        self._original.exec_module(module)
        self._finish()
