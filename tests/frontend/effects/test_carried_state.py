"""What a model keeps from one call for the next is replayed."""

import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import respool
from tests.support.object_graphs import describe_graph
from tests.support.twins import Twins, assert_same, summary


class Remembering(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.first, self.last, self.step = nn.Linear(8, 8), nn.Linear(8, 8), step
        self.register_buffer("average", torch.zeros(8))
        vars(self).update(attributes)

    def forward(self, x):
        return self.last(self.step(self, self.first(x).tanh()))


def call(twins, x):
    """Returns whether it replayed whole."""
    before = twins.replayed
    graphs = [describe_graph(model, own, model(own)) for model, own in ((twins.fast, x), (twins.plain, x.clone()))]
    assert graphs[0] == graphs[1]
    return twins.replayed > before


def keep_last(self, x):
    y = x if self.state is None else x - self.state.mean()
    self.state = x
    return y


def rebind_buffer(self, x):
    self.average = self.average * 0.9 + x.mean(0) * 0.1
    return x - self.average


def toggle(self, x):
    self.state = not self.state
    return x * 2 if self.state else x + 1


def keep_in_helper(self, x):
    self.state.parts = (x, x[:1] * self.state.calls)
    self.state.calls += 1
    return x


def keep_in_dict(self, x):
    self.state["sum"] = self.state.get("sum", 0) + x.sum(0)
    return x + self.state["sum"]


def keep_a_window(self, x):
    self.state.append(x.sum(0))
    del self.state[:-2]
    return x + sum(self.state)


def set_and_delete(self, x):
    if hasattr(self, "extra"):
        x = x + self.extra
        del self.extra
    else:
        self.extra = x.mean()
    return x


STEPS = {
    keep_last: lambda: None,
    rebind_buffer: lambda: None,
    toggle: lambda: False,
    keep_in_helper: lambda: types.SimpleNamespace(calls=0),
    keep_in_dict: dict,
    keep_a_window: list,
    set_and_delete: lambda: None,
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("rows", [lambda index: 3, lambda index: 2 + index], ids=["one size", "new sizes"])
def test_stores_on_the_model_replay(step, rows, device):
    twins = Twins(Remembering(step, state=STEPS[step]()).to(device))
    replays = [call(twins, torch.randn(rows(index), 8, device=device)) for index in range(30)]
    assert sum(replays[-12:]) >= 10, str(respool.explain(twins.fast))


def test_a_cell_and_a_global():
    def make():
        scope = {}
        exec(
            "total = 0\n"
            "def make(last=None):\n"
            "    def forward(x):\n"
            "        global total\n"
            "        nonlocal last\n"
            "        total, last, y = total + x, x * 2, x if last is None else x * last\n"
            "        return y + total\n"
            "    return forward\n",
            scope,
        )
        return scope["make"](), scope

    (function, ours), (plain, theirs) = make(), make()
    fast = respool.accelerate(function)
    for x in torch.randn(16, 4):
        assert_same((fast(x), ours["total"]), (plain(x), theirs["total"]))
    assert summary(fast)["replayed_calls"] >= 8, str(respool.explain(fast))


def test_what_the_user_stores_between_calls_is_seen():
    twins = Twins(Remembering(keep_last, state=None))
    replays = []
    for index in range(60):
        if index % 5 == 0:
            value = [None, torch.ones(2), torch.ones(3, 8, dtype=torch.float64)][index // 5 % 3]
            twins.edit(lambda model, value=value: setattr(model, "state", copy.deepcopy(value)))
        replays.append(call(twins, torch.randn(3, 8)))
    assert sum(replays[-15:]) >= 12, str(respool.explain(twins.fast))


def test_the_order_of_buffers_is_followed():
    twins = Twins(Remembering(lambda self, x: rebind_buffer(self, x + next(self.buffers()))))
    twins.edit(lambda model: model.register_buffer("other", torch.ones(8)))
    assert [call(twins, torch.randn(3, 8)) for _ in range(12)][-1]
    twins.edit(lambda model: model.register_buffer("average", model._buffers.pop("average")))
    assert [call(twins, torch.randn(3, 8)) for _ in range(12)][-1]


def test_a_hook_that_collects_for_a_long_time():
    twins = Twins(Remembering(lambda self, x: x, seen=[]))
    twins.edit(lambda model: model.first.register_forward_hook(lambda _, args, y: model.seen.append(y[0])))
    for index in range(60):
        if index == 40:
            twins.edit(lambda model: model.seen.clear())
        twins(torch.randn(3, 8))
        assert describe_graph(twins.fast.seen) == describe_graph(twins.plain.seen)
    assert twins.replayed >= 45, str(respool.explain(twins.fast))


def test_a_model_with_carried_state_is_freed():
    twins = Twins(Remembering(keep_in_helper, state=types.SimpleNamespace(calls=0)))
    assert [call(twins, torch.randn(3, 8)) for _ in range(12)][-1]
    references = [weakref.ref(twins.fast), weakref.ref(twins.fast.state.parts[0])]
    del twins
    gc.collect()
    assert [reference() for reference in references] == [None, None]
