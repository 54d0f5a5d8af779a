"""Follows the lines of a call, so that the state which each names is saved before it runs."""

import contextlib
import dis
import importlib._bootstrap
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from respool._model import reach
from respool._model.places import Place
from respool._model.saved_state import SavedState

_IMPORT = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_ADVANCING = {"next", "__next__", "send", "GET_ITER"}


class IteratorInUse(RuntimeError):
    """Raised inside a call, before the line that would take an item which nothing could give back."""


@dataclass
class _Line:
    globals: set[str] = field(default_factory=set)
    locals: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # of globals and attributes, and texts that may be those
    stored: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    advances: bool = False


class LineWatch:
    def __init__(self, state: SavedState) -> None:
        self.stored: set[str] = set()  # the names that the lines may have assigned to
        self._state = state
        self._codes: dict[int, tuple[types.CodeType, dict[int, _Line] | None]] = {}
        self.lines: set[tuple[int, int]] = set()  # that ran in the last call
        self._imports: list[tuple[str, str]] = []  # of the last line, each with its package
        self._import_depth = 0
        self._iterators: list[Place] = []
        self._places_seen = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The lines of torch, of the standard library and of imports are left out."""
        debugger = sys.gettrace()
        self.lines, self._import_depth = set(), 0
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if code is _IMPORT:
            self._import_depth += 1
            return self._on_import
        if self._import_depth:
            return None
        if id(code) not in self._codes:
            compiler = _set_compiler(None)
            is_followed = not reach.is_foundation(str(frame.f_globals.get("__name__")).partition(".")[0])
            self._codes[id(code)] = code, _lines_of(code) if is_followed else None
            _set_compiler(compiler)
        return self._on_line if self._codes[id(code)][1] else None

    def _on_import(self, frame: types.FrameType, event: str, _: object) -> Any:
        self._import_depth -= event == "return"
        return self._on_import

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> Any:
        key = id(frame.f_code), frame.f_lineno
        if event == "line" and key not in self.lines:
            self.lines.add(key)
            compiler = _set_compiler(None)
            try:
                self._before(frame, (self._codes[key[0]][1] or {})[key[1]])
            finally:
                _set_compiler(compiler)
        return self._on_line

    def _before(self, frame: types.FrameType, line: _Line) -> None:
        while self._imports:
            name, package = self._imports.pop()
            parts = package.split(".")
            for depth in range(len(parts) + 1):  # whichever a relative import means
                self._state.add_module(sys.modules.get(".".join([*parts[:depth], name]).strip(".")))
            self._state.add_module(sys.modules.get(name.partition(".")[0]))
        self._imports += [(name, str(frame.f_globals.get("__package__") or "")) for name in line.imports]
        if not line.names.isdisjoint(("modules", "import_module")):
            for name in line.names:
                self._state.add_module(sys.modules.get(name))
        self.stored |= line.stored
        self._state.before_line(frame.f_globals, line.globals, line.names)
        if line.advances:
            self._refuse_iterators(frame, line)

    def _refuse_iterators(self, frame: types.FrameType, line: _Line) -> None:
        new = self._state.places[self._places_seen :]
        self._places_seen += len(new)
        self._iterators += [p for p in new if p.problem and reach.is_iterator(p.owner) and not p.is_born]
        for place in self._iterators:
            is_named = place.name in line.names and reach.is_programs(frame.f_code)
            if is_named or any(frame.f_locals.get(name) is place.owner for name in line.locals):
                raise IteratorInUse(place.problem)


def _set_compiler(callback: Any) -> Any:
    """Before Python 3.12, torch.compile would take the hooks for a part of the model."""
    return torch._C._dynamo.eval_frame.set_eval_frame(callback)


def _lines_of(code: types.CodeType) -> dict[int, _Line]:
    lines: dict[int, _Line] = defaultdict(_Line)
    for step in dis.get_instructions(code):
        line, value = lines[(step.positions and step.positions.lineno) or 0], step.argval
        is_text = step.opname == "LOAD_CONST" and isinstance(value, str)
        if step.opcode in dis.hasname or is_text:
            line.names.add(value)
            line.advances |= value in _ADVANCING
            if step.opname.endswith(("_GLOBAL", "_NAME")) or is_text:
                (line.imports if step.opname == "IMPORT_NAME" else line.globals).add(value)
            if step.opname.startswith(("STORE_", "DELETE_")) or is_text:
                line.stored.add(value)
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            line.locals.update(value if isinstance(value, tuple) else [value])
            if step.opcode in dis.hasfree:
                line.names.add(value)
        line.advances |= step.opname in _ADVANCING
    for line in lines.values():
        if "globals" not in line.names:  # or a text may be the name of one
            line.globals -= {value for value in code.co_consts if isinstance(value, str)} - set(code.co_names)
    return lines
