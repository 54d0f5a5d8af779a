"""Wrappers around torch's private functions that can be taken off again."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undos: list[Callable[[], None]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Makes `owner.name(...)` call `wrapper(original, ...)`."""
        original, own = getattr(owner, name), vars(owner).get(name, _ABSENT)
        active = [wrapper]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            for current in active:
                return current(original, *args, **kwargs)
            return original(*args, **kwargs)

        def undo() -> None:
            active.clear()  # another tool may have wrapped it since, and then it stays and only passes calls on
            if vars(owner).get(name) is patched:
                delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)

        setattr(owner, name, patched)
        self._undos.append(undo)

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()
