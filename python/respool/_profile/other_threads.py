"""What the program's other threads can reach, of those that have run since a profile began."""

import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from respool._loader.load import engine
from respool._model.places import Place
from respool._model.reach import Part, Walk, is_a, is_foundation, is_namespace, is_programs, package_of
from respool._model.tensor_places import addresses_of
from respool._model.threads import may_use_a_model, package_running, stack_of


class OtherThreads:
    """A thread that the profiled call itself starts is a part of that call."""

    def __init__(self) -> None:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        self._frames = {ident: list(stack_of(frame)) for ident, frame in frames.items()}
        self._native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        self._clocks = {ident: self._clock_of(ident) for ident in frames}
        self._walk = Walk(engine().profiling.attributes_of)
        self._globals: set[tuple[int, str]] = set()
        self._memory: set[range] = set()  # under the tensors and arrays that they reach
        self.packages: set[str] = set()  # whose functions they use

    def look(self) -> None:
        """Call it after reading the state, so that the writer of all that was read is known to have run."""
        now = sys._current_frames()
        for ident, frames in self._frames.items():
            if (clock := self._clock_of(ident)) is not None and clock == self._clocks[ident]:
                continue
            stack = [*frames, *stack_of(now.get(ident))]
            if not any(map(may_use_a_model, stack)):
                self.packages.update(filter(lambda package: not is_foundation(package), map(package_running, stack)))
                continue
            for frame in stack:
                self._add([*list(frame.f_locals.items()), *self._named_by(frame.f_code, frame.f_globals)])

    def reach(self, place: Place, key: object) -> bool:
        if is_namespace(place.owner):
            return (id(place.owner), key) in self._globals
        if id(place.owner) in self._walk.seen:
            return True
        ours = addresses_of(place.owner) if place.is_memory else None
        return ours is not None and any(ours.start < each.stop and each.start < ours.stop for each in self._memory)

    def _clock_of(self, ident: int) -> int | None:
        """Linux's clock of a thread's CPU time. Unlike `pthread_getcpuclockid`, it is safe after the thread's end."""
        native_id = self._native_ids.get(ident)
        try:
            return time.clock_gettime_ns(~native_id << 3 | 6) if native_id else None
        except OSError:
            return None

    def _add(self, roots: list[Part]) -> None:
        while roots:
            found, roots = list(self._walk.onward(roots)), []
            for _, value in found:
                roots += self._beyond(value)
                if addresses := addresses_of(value):
                    self._memory.add(addresses)

    def _beyond(self, value: Any) -> Iterator[Part]:
        """Other threads' lines are not followed, so all that the program's own functions name counts."""
        if is_a(value, nn.Module):
            self.packages.add("torch")
        if is_a(value, (types.ModuleType, types.BuiltinFunctionType, types.FunctionType)):
            self.packages.add(package_of(value))
        if type(value) is types.FunctionType:
            for cell in value.__closure__ or ():
                self._walk.seen[id(cell)] = cell
            if is_programs(value.__code__):
                yield from self._named_by(value.__code__, value.__globals__)
        elif is_a(value, threading.Thread):
            yield from list(vars(value).items())
        elif is_a(value, type) and not is_foundation(package_of(value)):
            yield from (*vars(value).items(), *(("", base) for base in value.__bases__))

    def _named_by(self, code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Part]:
        if is_foundation(str(namespace.get("__name__")).partition(".")[0]):
            return
        names = set(_names_within(code))
        tables = [namespace]
        for table in tables:
            for name in names:
                self._globals.add((id(table), name))
                yield name, (value := table.get(name))
                is_module = is_a(value, types.ModuleType) and not is_foundation(package_of(value))
                if is_module and all(vars(value) is not known for known in tables):
                    tables.append(vars(value))


def _names_within(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_within(constant)
