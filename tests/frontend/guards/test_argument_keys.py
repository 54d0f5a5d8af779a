"""Arguments that look alike, and that the code tells apart by their identity or by a rarely used property."""

import collections
import functools

import numpy as np
import pytest
import torch

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary


def cached_by(key):
    table = {}

    def project(context):
        if key(context) not in table:
            table[key(context)] = context.sin()
        return table[key(context)]

    return project


CACHES = {
    "functools.cache": lambda: functools.cache(lambda context: context.sin()),
    "lru_cache": lambda: functools.lru_cache(lambda context: context.sin()),
    "id": lambda: cached_by(id),
    "id in a text": lambda: cached_by(lambda context: f"kv_{id(context)}_0"),
    "id in hexadecimal": lambda: cached_by(lambda context: hex(id(context))),
}


def assert_each_context_is_its_own(fast, *more):
    contexts = [torch.randn(8), torch.randn(8)]
    for context in contexts:
        before = summary(fast)["replayed_calls"]
        for _ in range(WARM_UP + 4):
            x = torch.randn(8)
            assert_same(fast(x, context, *more), x + context.sin())
        assert summary(fast)["replayed_calls"] > before


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_that_is_keyed_by_an_argument(kind):
    project = CACHES[kind]()
    assert_each_context_is_its_own(respool.accelerate(lambda x, context: x + project(context)))


def test_a_cache_that_is_itself_an_argument():
    def function(x, context, table):
        if id(context) not in table:
            table[id(context)] = context.sin()
        return x + table[id(context)]

    assert_each_context_is_its_own(respool.accelerate(function), {})


SQUARE = np.arange(4.0).reshape(2, 2)


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (lambda array: float(array.ravel(order="K")[1]), [SQUARE, np.asfortranarray(SQUARE)]),
        (lambda queue: queue.maxlen, [collections.deque([1], maxlen=2), collections.deque([1], maxlen=3)]),
    ],
)
def test_equal_contents_in_another_form(read, values):
    twins = Twins(lambda x, value: x * read(value))
    for value in values:
        twins.settle(lambda value=value: (torch.randn(8), value))


def test_a_duration_in_another_unit():
    twins = Twins(lambda x, duration: x * float(duration / np.timedelta64(1, "ms")))
    for unit in ["s"] * 6 + ["ms"] * 2:
        twins(torch.randn(8), np.timedelta64(5, unit))
    assert summary(twins.fast)["regions"][0]["reason"]
