"""device_explicit= and RESPOOL_AUDIT_DEFAULT_DEVICE: what happens to the default device in an accelerated call."""

import functools
import os
import reprlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from respool._devices import audit
from respool._devices.default import default_device
from respool._model import entries, method_scopes

_Target = TypeVar("_Target")

_VARIABLE = "RESPOOL_AUDIT_DEFAULT_DEVICE"


class _Thread(threading.local):
    is_audited = False  # the calls inside an audited one belong to its block


_thread = _Thread()


@dataclass(frozen=True)
class Rules:
    is_explicit: bool
    log: str | None  # if there is one, calls are audited, and keep their default

    @staticmethod
    def of(device_explicit: bool) -> "Rules":
        """Fails, before anything has been changed, if the log cannot be written."""
        if not isinstance(device_explicit, bool):
            raise TypeError(f"device_explicit must be True or False, not {reprlib.repr(device_explicit)}")
        if not (log := os.environ.get(_VARIABLE)):
            return Rules(device_explicit, None)
        with audit.open_log(log, f"the file that {_VARIABLE} names") as file:
            return Rules(device_explicit, os.path.abspath(file.name))

    @staticmethod
    def kept_by(model: nn.Module) -> "Rules":
        entry = entries.entry_of(model)
        return Rules.of(entry is not None and entry.session.is_device_explicit)

    def apply(self, target: _Target) -> _Target:
        """To what has just been accelerated."""
        remove(target)
        if not (self.is_explicit or self.log):
            return target
        title = entries.title_of(target)
        sessions = [(path, entry.session) for path, entry in entries.named_entries(target) if entry.is_root]
        for path, session in sessions:
            session.is_device_explicit = self.is_explicit
            if self.log:
                session.audit = functools.partial(_audited, self.log, f"{title}.{path}" if path else title)
        for owner, name in _outer_methods(target) if sessions else ():
            label = type(owner).__name__ + ("" if name == "__call__" else f".{name}")
            method_scopes.add(owner, name, functools.partial(_audited, self.log, label) if self.log else _explicit)
        return target


def remove(target: object) -> None:
    """Unwraps the outer methods. The rules of modules go with their entries."""
    for owner, name in _outer_methods(target):
        method_scopes.remove(owner, name)


def _outer_methods(target: object) -> Iterator[tuple[object, str]]:
    """The methods that run Python of their own around the calls of modules."""
    models = entries.models_in(target)
    if models is None:
        return
    if not isinstance(target, nn.Module):
        yield target, "__call__"
    for model in models.values():
        yield from ((module, "generate") for module in model.modules())


def _explicit(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with default_device(None):
        return method(*args, **kwargs)


def _audited(log: str, label: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _thread.is_audited:
        return call(*args, **kwargs)
    try:
        _thread.is_audited = True
        with audit.audit_default_device(log, label):
            return call(*args, **kwargs)
    finally:
        _thread.is_audited = False
