"""Undoes the calls of a profile: wholly, or else not at all.

Saving cannot be known to be complete, since a model may note in C or in a file that it has done something. So an undo
that takes back a set-up is put to the test: the call must then do that set-up again. What it does not do again stays.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from respool._model import reach, saved_state
from respool._model.places import ORDER, Origin, Place, Table
from respool._model.saved_state import Field, SavedState, State, difference, value_in
from respool._model.tensor_places import Memory
from respool._profile.line_watch import IteratorInUse, LineWatch
from respool._profile.other_threads import OtherThreads

_MAX_TESTS = 4
MOST_SETTLING_CALLS = 2 + 2 * _MAX_TESTS
_MAX_INTERRUPTS = 8
_ADVICE = "`respool run --profile` watches a script's own calls, and repeats none."


class CannotUndo(RuntimeError):
    """A call has an effect that a profile could not take back."""


@dataclass
class _Outcome:
    state: State
    lines: set[tuple[int, int]]
    writes: dict[Place, int]
    error: BaseException | None

    def did_more_than(self, other: "_Outcome") -> bool:
        more_writes = any(count > other.writes.get(place, 0) for place, count in self.writes.items())
        return more_writes or not self.lines <= other.lines


class Rewinder:
    def __init__(self, model: object, args: object, kwargs: object, engine: Any) -> None:
        self.settling_calls = 0
        self._engine = engine
        self._threads = OtherThreads()
        self._saved = SavedState([("argument", args), ("argument", kwargs)], ("model", model))
        self._watch = LineWatch(self._saved)
        self._end: State | None = None  # what is safe to leave behind at this moment; None for the state as it is
        self._start: State = {}  # of each call
        self._interrupt: BaseException | None = None  # of a call so far
        self._usual: dict[Place, None] = {}  # the places that ever changed
        self._written: set[Place] = set()  # by this thread's ops
        self._spared: set[Field] = set()  # since they are another thread's

    def settle(self, call: Callable[[contextlib.AbstractContextManager[Any]], object]) -> None:
        """Makes the first calls. `call` must keep an undo log, and run the model in the context that it is given."""
        try:
            self._settle(call)
        except CannotUndo:
            if self._interrupt:
                raise self._interrupt from None
            raise

    def _settle(self, call: Callable[[Any], object]) -> None:
        first = self._traced(call)
        if first.error:
            with contextlib.suppress(CannotUndo):
                self._end = self._tested(call, {}, first)
            _raise(first.error)
        self._end = first.state
        # What the first call builds on the model, such as a table, stays until the end.
        self._start = {field: value for field, value in first.state.items() if field[0].origin is not Origin.ARGUMENT}
        self._move(self._start, first.state)
        second = self._traced(call)
        self._end = end = self._tested(call, {}, first) if first.did_more_than(second) else {}
        if second.error:
            _raise(second.error)
        if second.did_more_than(first):
            start = self._tested(call, self._start, second)
            self._end = end | {field: value_in(start, field) for field in difference(self._start, start)}
            self._start = start
        self.rewind()

    def rewind(self, is_quick: bool = False) -> None:
        """Gets ready for the next call. If quick, it looks only where something has changed before."""
        places = list(self._usual) if is_quick else self._likely_places()
        self._move(self._start, self._read(places, reads_memory=False))

    def finish(self) -> None:
        """An interrupt has to wait until all is put back."""
        interrupts: list[BaseException] = []
        while self._end is not None and len(interrupts) < _MAX_INTERRUPTS:
            try:
                self._written |= self._saved.take_writes(self._engine).keys()
                self._move(self._end)
                break
            except BaseException as error:
                interrupts.append(error)
        if interrupts:
            raise interrupts[0]

    def finish_in_child(self) -> None:
        """A fork may have caught a generator locked, and leaves OpenMP without its threads. So neither is used."""
        if (end := self._end) is None:
            return
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            places = [place for place in self._likely_places() if _is_safe_in_child(place)]
            with contextlib.suppress(CannotUndo):
                self._move({f: v for f, v in end.items() if _is_safe_in_child(f[0])}, self._read(places, False))
        finally:
            torch.set_num_threads(threads)

    def warnings(self) -> list[str]:
        titles = _titles(field for field in self._end or () if field[0].origin is not Origin.LIBRARY)
        lines = [f"What the model set up in {titles} stays, since it would not do that again."] if titles else []
        if titles := _titles(field for field in self._spared if field[0].is_generator):
            lines.append(f"Another thread may be drawing from {titles}, so that was not rewound.")
        return lines

    def _likely_places(self) -> list[Place]:
        """Reading all memory takes long."""
        return [place for place in self._saved.places if not isinstance(place, Memory) or place in self._usual]

    def _traced(self, call: Callable[[Any], object]) -> _Outcome:
        self.settling_calls += 1
        failure = None
        try:
            call(self._watch.watching())
        except BaseException as error:  # an interrupt too can come right after a set-up
            failure = error
            if not isinstance(error, Exception):
                self._interrupt = error
        writes = self._saved.take_writes(self._engine)
        self._written |= writes.keys()
        state = self._read(self._saved.places)
        self._saved.add_born(state)
        return _Outcome(state, self._watch.lines, writes, failure)

    def _tested(self, call: Callable[[Any], object], start: State, outcome: _Outcome) -> State:
        """The state nearest to `start` from which the call has the outcome that it had from there."""
        self._end, was_interrupted = outcome.state, self._interrupt is not None
        effects = {field for field in difference(start, outcome.state) if field not in self._spared}
        if not effects and not any(place.is_born for place in self._usual):
            return start
        # A library's own set-up, such as starting a thread, is better not done twice.
        kept = {field for field in effects if field[0].origin is Origin.LIBRARY}
        doubtful: Collection[Field] = ()
        for _ in range(_MAX_TESTS):
            candidate = start | {field: value_in(outcome.state, field) for field in kept}
            self._move(candidate)
            for place in self._usual:
                if place.problem:
                    place.save_again()
            again = self._traced(call)
            if again.error and again.error is self._interrupt and not was_interrupted:
                raise again.error
            changed = set(difference(candidate, again.state)) | self._lost_since_saved()
            missed = _missed(effects - kept, changed, outcome, again)
            redone = changed & kept
            survivors = {field for field in changed - effects if not start and _is_born_in_program(field[0])}
            if not (missed or redone or survivors) and (outcome.error or not again.error):
                return candidate
            doubtful = redone or missed or survivors or effects
            kept = kept - redone if redone else kept | (missed or effects)
        self._move(outcome.state)
        self._refuse(
            f"changes {_titles(doubtful) or 'a tensor'} in a way that it does not repeat once that is put back"
        )

    def _lost_since_saved(self) -> set[Field]:
        return set(self._saved.changes(place for place in self._usual if place.problem))

    def _read(self, places: list[Place], reads_memory: bool = True) -> State:
        """The changes that are this thread's. Raises if one of them cannot be undone."""
        if not reads_memory:
            places = [place for place in places if not (isinstance(place, Memory) and place.problem)]
        state = {f: v for f, v in self._saved.changes(places, reads_memory).items() if f not in self._spared}
        if state:
            self._threads.look()
        for field in list(state):
            place, key = field
            if self._is_other_threads(place, key):
                self._spared.add(field)
                del state[field]
                continue
            self._usual[place] = None
            if place.problem and not place.is_born:
                self._refuse(f"{place.problem}, which cannot be put back")
            if place.problem:
                del state[field]  # it is dropped with what holds it
        return state

    def _is_other_threads(self, place: Place, key: object) -> bool:
        if self._saved.packages.get(place) in self._threads.packages:
            return True
        if not self._threads.reach(place, key):
            return False
        if place.is_generator or place.origin is Origin.LIBRARY or not self._may_have_written(place, key):
            return True
        self._refuse(f"may change `{place.title(key)}`, which another running thread can reach")

    def _may_have_written(self, place: Place, key: object) -> bool:
        if isinstance(place, Memory):
            return place in self._written
        if isinstance(place, Table) and (key in self._watch.stored or place.holds_attributes):
            return key in self._watch.stored
        return place.origin is Origin.ARGUMENT or place.name.partition(".")[0] in self._saved.names

    def _move(self, target: State, current: State | None = None) -> None:
        current = self._read(self._saved.places) if current is None else current
        saved_state.move(*({f: v for f, v in each.items() if f not in self._spared} for each in (current, target)))

    def _refuse(self, problem: str) -> NoReturn:
        self._end = None
        raise CannotUndo(
            f"respool.profile cannot repeat this call: it {problem}. Nothing has been taken back, so the model is as "
            f"a call leaves it. {_ADVICE}"
        )


def _missed(effects: set[Field], changed: set[Field], outcome: _Outcome, again: _Outcome) -> set[Field]:
    """The effects that did not come again, or not in full."""
    expected, found = (Counter(place for place, _ in fields) for fields in (effects, changed))

    def is_repeated(field: Field) -> bool:
        place, key = field
        if field not in changed:  # a dict's keys may be new each time, as ids are
            return isinstance(place, Table) and not place.holds_attributes and found[place] >= expected[place]
        if key is None and reach.is_a(place.owner, reach.SEQUENCES):
            return len(value_in(outcome.state, field)) == len(value_in(again.state, field))
        return again.writes.get(place, 0) >= outcome.writes.get(place, 0)

    return {field for field in effects if not is_repeated(field)}


def _is_safe_in_child(place: Place) -> bool:
    return not (place.is_generator or place.is_setting)


def _is_born_in_program(place: Place) -> bool:
    return place.is_born and place.origin is not Origin.LIBRARY


def _raise(error: BaseException) -> NoReturn:
    if isinstance(error, IteratorInUse):
        message = f"respool.profile cannot repeat this call: it {error}, which cannot be put back. {_ADVICE}"
        raise CannotUndo(message).with_traceback(error.__traceback__) from None
    raise error


def _titles(fields: Any) -> str:
    titles = sorted({title for place, key in fields if key is not ORDER and (title := place.title(key))})
    return ", ".join(f"`{title}`" for title in titles[:4]) + (" and more" if len(titles) > 4 else "")
