"""A script stores the sizes and the results that eager does, in the model and in its arguments."""

import collections
import contextvars
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import respool
from tests.support.processes import in_child
from tests.support.scripts import SCRIPT_WARM_UP, warmed
from tests.support.twins import Twins, assert_same, summary


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.longest, self.shape = 0, 100, None

    def forward(self, x):
        self.calls += 1
        self.longest = max(self.longest, len(x))
        return x * 2 + 1


def test_numbers_that_the_call_stores_are_stored():
    def alone():
        torch.set_num_threads(1)
        twins = warmed(Keeper())
        for size in (9, 200, 10, 300, 10, 10, 10, 10, 10):
            twins(torch.randn(size, 8))
            assert_same([twins.fast.calls, twins.fast.longest], [twins.plain.calls, twins.plain.longest])
        assert twins.replayed >= 8
        assert summary(twins.fast)["plans"] == 1

    in_child(alone)


def test_threads_that_start_later_lose_no_count():
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.counts = {"rows": 0, "place": 0}

        def forward(self, x):
            rows = x.repeat(2, 1).shape[0]
            self.counts["rows"] += rows
            self.counts["place"] = 0 if self.counts["place"] == 49 else self.counts["place"] + 1
            return x @ x.T

    @torch.no_grad()
    def call_often(model):
        for size in range(100):
            model(torch.ones(2 + size, 8))

    def alone_at_first():
        torch.set_num_threads(1)
        twins = warmed(Ring(), sizes=range(5, 12))
        assert twins.replayed > 0
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(call_often, [twins.fast] * 4))
        for _ in range(4):
            call_often(twins.plain)
        assert twins.fast.counts == twins.plain.counts

    in_child(alone_at_first)


def test_a_shape_that_the_call_stores_is_never_stale():
    class ShapeKeeper(Keeper):
        def forward(self, x):
            self.shape = x.shape
            return x * 2

    twins = Twins(ShapeKeeper(), background=True)
    for size in [5] * 5 + [6, 7, 8, 9, 5]:
        twins(torch.randn(size, 8))
        assert_same(list(twins.fast.shape), [size, 8])
    assert twins.replayed > 0


def test_a_size_that_is_kept_in_a_context_variable():
    longest = contextvars.ContextVar("longest", default=20)

    def forward(x):
        longest.set(max(longest.get(), len(x)))
        return x * 2

    fast = respool.accelerate(forward)
    for size in (5, 6, 7, 8, 9, 30):
        fast(torch.ones(size))
    assert longest.get() == 30
    assert "keeps a value in a ContextVar" in str(respool.explain(fast))


@pytest.mark.parametrize("make", [dict, collections.UserDict])
@pytest.mark.parametrize("sizes", [[5] * 8, range(5, 13)], ids=["one size", "new sizes"])
def test_results_that_are_put_into_a_dict_argument(make, sizes):
    def forward(features):
        features["rows"] = len(features["x"])
        features["x"] = features["x"] * 2
        features.update(mean=features["x"].mean(0))
        return features

    fast = respool.accelerate(forward)
    for size in sizes:
        x = torch.randn(size, 8)
        ours, theirs = make(x=x, name="text"), make(x=x, name="text")
        assert fast(ours) is ours
        assert_same(ours, forward(theirs))
    assert summary(fast)["replayed_calls"] == 8 - SCRIPT_WARM_UP


def reorder(given):
    x = given.pop("x")
    given["skip"] = x + 1
    given["x"] = x * 2


def test_a_dict_argument_keeps_eagers_order():
    fast = respool.accelerate(reorder)
    for _ in range(8):
        x = torch.randn(3)
        ours, theirs = {"x": x}, {"x": x}
        assert_same((fast(ours), ours), (reorder(theirs), theirs))
    assert summary(fast)["replayed_calls"] == 8 - SCRIPT_WARM_UP


def test_a_dict_argument_that_is_another_arguments_attributes():
    def forward(attributes, owner):
        return owner.x * (2 if attributes is vars(owner) else 3)

    twins = Twins(forward)
    for take in [dict] * 5 + [lambda attributes: attributes] * 5:
        owner = types.SimpleNamespace(x=torch.randn(3))
        twins(take(vars(owner)), owner)
    assert twins.replayed >= 3
