"""Holders: one-element lists through which a caller gives up its reference to an activation."""

from typing import TypeVar

_Item = TypeVar("_Item")


def take(holder: list[_Item]) -> _Item:
    """Empties a one-element list and returns its item, whose memory can then be freed or reused."""
    if not isinstance(holder, list) or len(holder) != 1:
        found = f"a list of {len(holder)}" if isinstance(holder, list) else f"a {type(holder).__name__}"
        hint = "; each holder can be used once" if isinstance(holder, list) and not holder else ""
        raise ValueError(f"respool: a holder is a list of one element, such as [x], not {found}{hint}")
    return holder.pop()
