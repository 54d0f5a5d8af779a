"""What a call stores in its arguments is replayed, and left as eager leaves it."""

import collections
import dataclasses
import gc
import signal
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import respool
from tests.support.object_graphs import describe_graph
from tests.support.processes import in_child
from tests.support.twins import summary

CALLS = 12


def compare(function, make, *, keeps, device="cpu", calls=CALLS, rows=lambda call: 3):
    """Calls it accelerated and plain with a tensor and `make()`. Returns the accelerated function."""
    fast = respool.accelerate(function)
    given = [make(), make()]
    for call in range(calls):
        x = torch.randn(rows(call), 4, device=device)
        given = given if keeps else [make(), make()]
        graphs = [
            describe_graph(own := x.clone(), each(own, state), state)
            for each, state in zip((fast, function), given, strict=True)
        ]
        assert graphs[0] == graphs[1], f"call {call}"
    return fast


def assert_replays(fast, at_least=CALLS // 2):
    assert summary(fast)["replayed_calls"] >= at_least, str(respool.explain(fast))


@dataclasses.dataclass(slots=True)
class Slotted:
    total: object = None
    calls: int = 0


def set_attribute(x, state):
    state.last, state.rows = x * 2, len(x)
    return x + 1


def delete_attribute(x, state):
    scale = state.scale
    del state.scale
    return x * scale


def set_slots(x, state):
    state.total = x.sum(0) if state.total is None else state.total + x.sum(0)
    state.calls += 1
    return x + state.total / state.calls


def reorder(x, state):
    state["a"] = state.pop("a") + 1
    return x * state["b"]


def move_to_end(x, state):
    state.move_to_end("a")
    state["c"] = x.sin()
    return x * 2


def store_aliases(x, state):
    y = x * 2
    shared = [y, y[1:], x]
    state.update(first=shared, second=shared, own=state, pair=(shared, x.shape))
    return y


def swap(x, state):
    state[0], state[1] = state[1], state[0]
    state[0].append(state[1].pop())
    return x + state[0][0]


def edit_nested(x, state):
    options = state["transformer_options"]
    for index in range(3):
        options["block"] = ("double", index)
        options.setdefault("shapes", {})[index] = list(x.shape)
        x = x.tanh() * options["sigma"]
    return x


def count_in_defaultdict(x, state):
    state["calls"] += 1
    return x * state["calls"]


def grow(x, state):
    state.keys = torch.cat([state.keys.to(x.device), x])
    state.length += len(x)
    return state.keys.softmax(0)[-len(x) :] * state.length


def slide(x, state):
    state.keys = torch.cat([state.keys.to(x.device), x])[-7:]
    return state.keys.sum(0) + x


def take_back(x, state):
    state.append(x)
    return state.pop() * 2


FRESH = {
    set_attribute: types.SimpleNamespace,
    delete_attribute: lambda: types.SimpleNamespace(scale=2.0, other=1),
    set_slots: Slotted,
    reorder: lambda: {"a": 1, "b": 2},
    move_to_end: lambda: collections.OrderedDict(a=1, b=2),
    store_aliases: dict,
    swap: lambda: [[1, 2], [3, 4]],
    edit_nested: lambda: {"transformer_options": {"sigma": 0.5}},
    count_in_defaultdict: lambda: collections.defaultdict(int),
    take_back: list,
}
KEPT = {
    **{key: FRESH[key] for key in (set_attribute, set_slots, reorder, edit_nested, count_in_defaultdict)},
    grow: lambda: types.SimpleNamespace(keys=torch.zeros(2, 4), length=2),
    slide: lambda: types.SimpleNamespace(keys=torch.zeros(2, 4)),
}


@pytest.mark.parametrize("function", FRESH)
def test_a_new_object_for_each_call(function, device):
    assert_replays(compare(function, FRESH[function], keeps=False, device=device))


@pytest.mark.parametrize("function", KEPT)
@pytest.mark.parametrize("rows", [lambda call: 3, lambda call: 2 + call], ids=["one size", "new sizes"])
def test_one_object_for_all_calls(function, rows, device):
    assert_replays(compare(function, KEPT[function], keeps=True, device=device, rows=rows))


def test_a_list_that_is_only_appended_to_may_have_any_length():
    fast = compare(lambda x, log: log.append((len(x), x.sum())) or x * 2, list, keeps=True, calls=40)
    assert_replays(fast, 30)


def caught(read):
    try:
        return read() or 3
    except Exception:
        return 1


READS_OF_A_LIST = {
    "len": len,
    "last": lambda log: log[-1],
    "sum": sum,
    "truth": lambda log: 1 + bool(log),
    "copy": lambda log: len([*log]),
    "added": lambda log: len([0] + log),  # noqa: RUF005
    "count": lambda log: log.count(1),
    "method of the class": lambda log: list.__len__(log),
    "text": lambda log: len(f"{log}"),
    "numpy": lambda log: 1 + (np.size(log) > 14),
    "caught": lambda log: caught(lambda: log[-14] + 1),
    "caught deletion": lambda log: caught(lambda: log.__delitem__(14)),
    "caught slice": lambda log: caught(lambda: log[14:][0] + 1),
    "exact type": lambda log: len(log) if type(log) is list else 0,
}


@pytest.mark.parametrize("read", READS_OF_A_LIST)
def test_a_list_that_is_also_read(read):
    def function(x, log):
        log.append(1)
        return x * READS_OF_A_LIST[read](log)

    compare(function, list, keeps=True, calls=20)


def tag(x, state):
    x.tag = state
    return x + 1


class Open:
    pass


def sharing(state):
    other = Open()
    other.__dict__ = state.__dict__
    return other


UNSTATED = {
    "set": (lambda x, state: state.add(len(state)) or x * 2, set),
    "deque": (lambda x, state: state.append(x * 2) or x + 1, lambda: collections.deque(maxlen=2)),
    "layout": (lambda x, state: state.append(x.unsqueeze_(0) * 2), list),
    "closure": (lambda x, state: state.update(read=lambda: x) or x + 1, dict),
    "tag": (tag, dict),
    "shared attributes": (lambda x, state: (x + 1, sharing(state)), Open),
}


@pytest.mark.parametrize("kind", UNSTATED)
def test_what_cannot_be_stated_runs_eager(kind):
    fast = compare(*UNSTATED[kind], keeps=True)
    assert summary(fast)["regions"][0]["mode"] == "eager"


def test_an_error_leaves_the_stores_that_came_before_it():
    def function(x, state):
        state.before = x * 2
        state.calls += 1
        y = x[torch.tensor([0]) + state.index]
        state.after = y + 1
        return y

    fast = respool.accelerate(function)
    states = [types.SimpleNamespace(calls=0, before=None, after=None) for _ in range(2)]
    for call in range(CALLS + 4):
        x = torch.randn(3, 4)
        for each, state in zip((fast, function), states, strict=True):
            state.index = torch.tensor(7 if call % 5 == 4 else 1)
            if call % 5 == 4:
                with pytest.raises(IndexError):
                    each(x, state)
            else:
                each(x, state)
        assert describe_graph(states[0]) == describe_graph(states[1])
    assert_replays(fast)


def test_threads_that_count_in_one_object_lose_no_count():
    def function(x, state):
        y = (x @ x).tanh()
        state.calls += 1
        return y

    @torch.no_grad()
    def work():
        for _ in range(100):
            fast(torch.ones(64, 64), state)

    fast, state = respool.accelerate(function), types.SimpleNamespace(calls=0)
    work()
    before = summary(fast)["replayed_calls"]
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert state.calls == 400
    assert summary(fast)["replayed_calls"] > before


def test_what_a_signals_handler_stores_is_kept():
    def function(x, state):
        state.last = ((x @ x).tanh() @ x + torch.rand(1)).tanh() @ x
        return x + 1

    def handler(*_):
        state.ticks += 1
        ticks.append(None)

    def run():
        for _ in range(CALLS):
            fast(x, state)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        while len(ticks) < 40:
            fast(x, state)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert state.ticks == len(ticks)
        assert_replays(fast)

    fast, x, state, ticks = respool.accelerate(function), torch.randn(300, 300), types.SimpleNamespace(ticks=0), []
    in_child(lambda: (torch.set_num_threads(1), run()))  # which has one thread


def test_nothing_that_was_stored_is_kept_alive():
    fast, seen = respool.accelerate(grow), []
    state = KEPT[grow]()
    for _ in range(CALLS):
        fast(torch.randn(3, 4), state)
        seen.append(weakref.ref(state.keys))
    del state
    gc.collect()
    assert [alive() for alive in seen] == [None] * CALLS
    assert_replays(fast)
