"""The run that writes a script leaves no trace, and takes back nothing of another thread's."""

import array
import collections
import heapq
import json
import struct
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import respool
from tests.support.scripts import warmed
from tests.support.twins import Twins, assert_same, summary

LOOP = types.SimpleNamespace(turns=0)


def test_another_thread_finds_only_plain_numbers():
    class Scaled(nn.Module):
        scale = None

        def forward(self, x):
            return x * self.scale

    models, stop = [Scaled()], threading.Event()

    def monitor():
        while not stop.is_set():
            json.dumps({"scale": models[-1].scale})
            time.sleep(0)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(monitor)
        try:
            for _ in range(5):
                twins = Twins(Scaled())
                models.append(twins.fast)
                for step in range(8):
                    twins.edit(lambda model, step=step: setattr(model, "scale", step / 3))
                    twins(torch.randn(8))
                assert twins.replayed > 0
        finally:
            stop.set()
        watching.result()


def test_a_handler_that_only_the_tracked_run_would_reach_does_not_run():
    failures = collections.deque()

    def forward(x):
        try:
            with torch.inference_mode():
                return x * len(json.dumps([x.shape[0]]))
        except BaseException:
            failures.append(len(x))
            return x

    twins = warmed(forward)
    assert not failures and not torch.is_inference_mode_enabled()
    assert "a second run of the same call" in str(respool.explain(twins.fast))


def test_a_tracked_run_that_strays_leaves_nothing_behind():
    class Straying(nn.Module):
        busy = None

        def forward(self, x):
            self.busy = x * 2
            rows, same = x.shape[0], x.size(0)
            y = self.busy + 1 if rows is same else self.busy.sin()
            self.busy = None
            return y

    twins = Twins(Straying())
    for size in range(3, 9):
        twins(torch.randn(size, 8))
        assert twins.fast.busy is None
    assert "a second run of the same call" in str(respool.explain(twins.fast))


def act_during_a_tracked_run(forward, act):
    """Another thread acts while `forward` is in its loop, with `rows` and `same` as the sizes of its argument."""
    caller = threading.get_ident()

    def watch(stop):
        while not stop.is_set():
            frame = sys._current_frames()[caller]
            names = frame.f_locals if frame.f_code is forward.__code__ else {}
            # Equal ints of that size are one object.
            if names.get("turn", LOOP.turns) < LOOP.turns - 1 and names["rows"] is not names["same"]:
                act()
                return True
        return False

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for attempt in range(40):
            LOOP.turns = 5000 << min(attempt, 7)  # on a busy machine the other thread can take long to wake
            fast, stop = respool.accelerate(forward), threading.Event()
            fast(torch.ones(3))
            with ThreadPoolExecutor(1) as pool:
                watching = pool.submit(watch, stop)
                try:
                    fast(torch.ones(4))
                finally:
                    stop.set()
            if watching.result():
                return fast
    finally:
        sys.setswitchinterval(interval)
    pytest.fail(f"the other thread never saw a tracked run: {respool.explain(fast)}")


@pytest.mark.parametrize(
    "states", [(False, True), ("running", "cancelled"), (None, object())], ids=["flag", "text", "object"]
)
@pytest.mark.parametrize("resets", ["never", "first", "last", "another object's"])
def test_a_cancel_from_another_thread_during_a_tracked_run_is_not_lost(resets, states):
    class Cancelled(Exception):
        pass

    running, cancelled = states
    job = types.SimpleNamespace(state=running)

    def forward(x):
        if resets == "first":
            job.state = running
        elif resets == "another object's":
            types.SimpleNamespace().state = running
        rows, same = x.shape[0], x.size(0)
        for turn in range(LOOP.turns):  # noqa: B007
            if resets != "last" and job.state is cancelled:
                job.state = running
                raise Cancelled
        if resets == "last":
            job.state = running
        return x * rows + same

    fast = act_during_a_tracked_run(forward, lambda: setattr(job, "state", cancelled))
    assert job.state is cancelled
    if resets in ("never", "another object's"):
        with pytest.raises(Cancelled):
            fast(torch.ones(5))


@pytest.mark.parametrize("where", ["attribute", "slot", "cell", "entry"])
def test_a_store_from_another_thread_survives_lines_that_store_to_other_names(where):
    state, cell = State(), 0

    def forward(x):
        scratch = types.SimpleNamespace(total=state.name + state.slot + cell + state.table[0])
        rows, same = x.shape[0], x.size(0)
        for turn in range(LOOP.turns):
            scratch.total += abs(turn)
        return x * rows + same

    def store():
        nonlocal cell
        state.name, state.slot, cell = where == "attribute" or 0, where == "slot" or 0, where == "cell" or 0
        state.table[0] = where == "entry" or 0

    for _ in range(10):
        state.name = state.slot = cell = state.table[0] = 0
        act_during_a_tracked_run(forward, store)
        assert state.name + state.slot + cell + state.table[0] == 1


@pytest.mark.parametrize("strays", [False, True])
@pytest.mark.parametrize("where", ["attribute", "slot", "cell", "list"])
def test_a_store_from_another_thread_survives_lines_that_assign_to_items(where, strays):
    if strays and (where == "list" or (where == "attribute" and sys.version_info < (3, 12))):
        pytest.skip("nothing tells which thread has changed it")
    state, cell = State(), 0

    def total():
        return state.name + state.slot + cell + state.items[0]

    def forward(x):
        scratch = {0: total()}
        rows, same = x.shape[0], x.size(0)
        for turn in range(LOOP.turns):
            scratch[0] = abs(turn)
        return x.sin() if strays and rows is not same else x * rows

    def store():
        nonlocal cell
        state.name, state.slot, cell = where == "attribute" or 0, where == "slot" or 0, where == "cell" or 0
        state.items[0] = where == "list" or 0

    for _ in range(10):
        state.name = state.slot = cell = state.items[0] = 0
        act_during_a_tracked_run(forward, store)
        assert total() == 1


def test_containers_that_both_threads_change_keep_the_others_changes():
    stack, members, table = ["old"], {"old"}, {"old": 0}

    def forward(x):
        stack.append("own"), members.add("own"), table.update(own=1)
        rows, same = x.shape[0], x.size(0)
        for turn in range(LOOP.turns):  # noqa: B007
            pass
        y = x + 1 if rows is same else x.sin()
        stack.pop(), members.remove("own"), table.pop("own")
        return y

    act_during_a_tracked_run(forward, lambda: (stack.append("other"), members.add("other"), table.update(other=2)))
    assert (stack, members, table) == (["old", "other"], {"old", "other"}, {"old": 0, "other": 2})


class State:
    __slots__ = ("__dict__", "slot")

    def __init__(self):
        self.slot, self.name, self.items, self.members, self.table = 0, 0, [0], {0}, {0: 0}
        self.ordered, self.queue = collections.OrderedDict(a=0, b=0), collections.deque([0], maxlen=4)
        self.data, self.codes, self.array = bytearray(b"a"), array.array("i", [0]), np.zeros((2, 3)).T


def set_items(items, value):
    items[:] = value


def add_in_place(items, value):
    items += value


def set_entry(table, key, value):
    table[key] = value


def drop_entry(table, key):
    del table[key]


def set_name(state, value):
    state.name = value


def set_slot(state, value):
    state.slot = value


def set_global(value):
    global LEVEL
    LEVEL = value


def cell_functions():
    level = 0

    def set_level(value):
        nonlocal level
        level = value

    return lambda: level, set_level


LEVEL = 0
get_cell, set_cell = cell_functions()


def set_real(values, value):
    values.real = value


def drop_slot(state):
    del state.slot


# Each changes a State, and then changes it back.
CHANGES = {
    "attribute": (lambda s: set_name(s, 1), lambda s: set_name(s, 0)),
    "slot": (lambda s: set_slot(s, 1), lambda s: set_slot(s, 0)),
    "global": (lambda s: set_global(1), lambda s: set_global(0)),
    "cell": (lambda s: set_cell(1), lambda s: set_cell(0)),
    "entry of the attributes": (lambda s: set_entry(vars(s), "name", 1), lambda s: set_name(s, 0)),
    "setattr": (lambda s: setattr(s, "other", 1), lambda s: delattr(s, "other")),
    "slot wrapper": (lambda s: object.__setattr__(s, "name", 1), lambda s: s.__setattr__("name", 0)),
    "bound slot wrapper": (lambda s: s.__setattr__("slot", 1), lambda s: s.__setattr__("slot", 0)),
    "deleted slot": (drop_slot, lambda s: setattr(s, "slot", 0)),
    "append": (lambda s: s.items.append(1), lambda s: s.items.pop()),
    "extend by a generator": (lambda s: s.items.extend(i for i in (1,)), lambda s: s.items.pop()),
    "append from C": (lambda s: list(map(s.items.append, [1])), lambda s: s.items.pop()),
    "heap": (lambda s: heapq.heappush(s.items, -1), lambda s: heapq.heappop(s.items)),
    "slice": (lambda s: set_items(s.items, [1, 2]), lambda s: set_items(s.items, [0])),
    "in place": (lambda s: add_in_place(s.items, [1]), lambda s: s.items.pop()),
    "set": (lambda s: s.members.add(1), lambda s: s.members.discard(1)),
    "computed key": (lambda s: set_entry(s.table, 1, 1), lambda s: drop_entry(s.table, 1)),
    "deleted entry": (lambda s: drop_entry(s.table, 0), lambda s: set_entry(s.table, 0, 0)),
    "order": (lambda s: s.ordered.move_to_end("a"), lambda s: s.ordered.move_to_end("b")),
    "deque": (lambda s: s.queue.appendleft(1), lambda s: s.queue.popleft()),
    "bytearray": (lambda s: s.data.append(1), lambda s: s.data.pop()),
    "array": (lambda s: set_entry(s.codes, 0, 1), lambda s: set_entry(s.codes, 0, 0)),
    "NumPy item": (lambda s: set_entry(s.array, 1, 1), lambda s: set_entry(s.array, 1, 0)),
    "NumPy method": (lambda s: s.array.fill(1), lambda s: s.array.fill(0)),
    "ufunc": (lambda s: np.add(s.array, 1, out=s.array), lambda s: s.array.fill(0)),
    "ufunc's last argument": (lambda s: np.add(1, 1, s.array), lambda s: s.array.fill(0)),
    "ufunc's method": (lambda s: np.add.reduce([np.ones((3, 2))], out=(s.array,)), lambda s: s.array.fill(0)),
    "NumPy function": (lambda s: np.concatenate(([[1, 1]] * 3,), out=s.array), lambda s: s.array.fill(0)),
    "view of an array": (lambda s: np.negative(1.0, out=s.array[1:]), lambda s: s.array.fill(0)),
    "property of a view": (lambda s: set_real(s.array[1:], 1), lambda s: s.array.fill(0)),
    "flat iterator": (lambda s: set_entry(s.array.flat, 1, 1), lambda s: s.array.fill(0)),
    "packed": (lambda s: struct.pack_into("c", s.data, 0, b"b"), lambda s: set_entry(s.data, 0, ord("a"))),
    "ordered": (lambda s: s.ordered.update(a=1), lambda s: s.ordered.update(a=0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_straying_run_has_changed_is_taken_back_beside_other_threads(change):
    state, (start, end) = State(), CHANGES[change]

    def forward(x):
        start(state)
        rows, same = x.shape[0], x.size(0)
        y = x + 1 if rows is same else x.sin()
        end(state)
        return y

    fast = respool.accelerate(forward)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for size in range(3, 9):
            x = torch.randn(size, 8)
            assert_same(fast(x), x + 1)
            assert (LEVEL, get_cell(), state.slot, repr(vars(state))) == (0, 0, 0, repr(vars(State())))
    assert "a second run of the same call" in str(respool.explain(fast))


class OtherState(State):
    __slots__ = ()


def set_class(state, weight, is_changed):
    state.__class__ = OtherState if is_changed else State


def set_default(state, weight, is_changed):
    setattr(set_slot, "__defaults__", (1,) if is_changed else None)  # noqa: B010


@pytest.mark.parametrize("change", [set_class, set_default, lambda state, weight, on: weight.requires_grad_(on)])
def test_what_could_not_be_taken_back_gets_no_tracked_run(change):
    state, weight = State(), torch.ones(8)

    def forward(x):
        change(state, weight, True)
        rows, same = x.shape[0], x.size(0)
        y = x + 1 if rows is same else x.sin()
        change(state, weight, False)
        return y

    fast = respool.accelerate(forward)
    for size in [*range(3, 7), *[7] * 6]:
        x = torch.randn(size, 8)
        assert_same(fast(x), x + 1)
        assert type(state) is State and set_slot.__defaults__ is None and not weight.requires_grad
    assert summary(fast)["scripts"] == 0 and summary(fast)["replayed_calls"] > 0
