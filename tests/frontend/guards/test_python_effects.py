"""Values that change on each call, effects of the Python, and lazily built state behave as in eager."""

import collections
import contextvars
import datetime
import functools
import io
import itertools
import logging
import os
import queue
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary

CALLS = 0


class Outer(nn.Module):
    """Two plain children around `step(self, x)`."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        self.last = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.step(self, self.first(x)))


def assert_only_children_replay(model, reason, step=None):
    """`step` is a function whose last line is to blame."""
    regions = {region["module"]: region for region in summary(model)["regions"]}
    replays = {name for name, region in regions.items() if region["mode"] in ("steps", "graph")}
    assert replays == {"first", "last"}, str(respool.explain(model))
    assert regions[""]["mode"] == "eager"
    assert reason in regions[""]["reason"]
    if step:
        lines = {f"{__file__}:{line}" for _, _, line in step.__code__.co_lines()}
        assert regions[""]["where"] in lines


def test_numbers_are_told_apart_by_type_and_bits(device):
    twins = Twins(lambda x, scale: x * scale + x)
    x = torch.zeros(4, dtype=torch.int32, device=device)
    for scale in (1, 1.0, True, float("nan"), 2**40):
        twins.settle(lambda scale=scale: (x + 1, scale))
    twins = Twins(lambda x, scale: 1 / (x * scale))
    for scale in (0.0, -0.0):
        twins.settle(lambda scale=scale: (x + 1, scale))


def test_a_cpu_scalar_tensor_is_read_on_every_replay(device):
    def scaled(x, scale):
        for _ in range(8):
            x = (x * scale).cumsum(0).tanh() + offset
        return x

    offset = torch.tensor(1.0)
    twins = Twins(scaled)
    twins.settle(lambda: (torch.randn(8, device=device), torch.tensor(2.0)))
    for step in range(4):
        offset.fill_(step)
        twins.settle(lambda: (torch.randn(8, device=device), torch.rand(())), calls=1)


def test_a_float_that_changes_on_each_call_replays_whole(device):
    twins = Twins(Outer(lambda self, x: x * self.config.scale, config=types.SimpleNamespace(scale=0.0)).to(device))
    for step in range(20):
        twins.edit(lambda model, step=step: setattr(model.config, "scale", step / 2))
        twins(torch.randn(2, 8, device=device))
    assert twins.replayed >= 15
    assert summary(twins.fast)["varies"] == ["self.config.scale"]


def test_attributes_of_arguments():
    def scaled(x, options):
        return x * getattr(x, "scale", 1.0) * options.scales[0] + x._version

    twins = Twins(scaled)
    x, options = torch.randn(4), types.SimpleNamespace(scales=[2.0])
    for change in (lambda: None, lambda: setattr(x, "scale", 3.0), lambda: options.scales.insert(0, 4.0), x.neg_):
        change()
        twins.settle(lambda: (x, options))


@pytest.mark.parametrize("key", [id, hash])
def test_a_table_keyed_by_the_identity_of_an_argument(key):
    known, other = torch.ones(4), torch.ones(4)
    scales = {key(known): 3.0}
    twins = Twins(lambda x: x * scales.get(key(x), 2.0) + 1)
    for x in (other, known):
        twins.settle(lambda x=x: (x,), calls=WARM_UP + 3)


def test_whether_an_argument_is_a_view():
    twins = Twins(lambda x: x * (2 if x._base is None else 3) + 1)
    for x in [torch.ones(4)] * 6 + [torch.ones(8)[:4]] * 6:
        twins(x)
    assert twins.replayed == 6 - WARM_UP  # a view's `_base` is not guarded, so those calls run eager


def test_an_argument_that_is_also_state():
    null = torch.ones(4)
    twins = Twins(lambda x: x * 2 + 1 if x is null else x + null)
    for x in (torch.ones(4), null, null.view(4)):
        twins.settle(lambda x=x: (x,))


def test_a_tensor_from_an_lru_cache_that_is_cleared():
    source = [2.0]
    table = functools.lru_cache(lambda: torch.full((8,), source[0]))
    twins = Twins(Outer(lambda self, x: x * table()))
    for _ in range(2):
        twins.settle(lambda: (torch.randn(2, 8),), calls=WARM_UP + 4)
        source[0] += 1
        table.cache_clear()


UNREADABLE = {
    "time.time": lambda: time.time(),
    "perf_counter": lambda: time.perf_counter(),
    "datetime.now": lambda: datetime.datetime.now(),
    "random": lambda: random.random(),
    "numpy's random": lambda: np.random.rand(),
    "a new numpy generator": lambda: np.random.default_rng().random(),
    "urandom": lambda: os.urandom(1),
    "a file's existence": lambda: os.path.exists(__file__),
    "the thread": lambda: threading.get_ident(),
    "the stack": lambda: sys._getframe(),
    "the seed": lambda: torch.initial_seed(),
    "a clock called by C": lambda: next(iter(time.time, None)),
    "a clock in a new partial": lambda: functools.partial(time.time)(),
    "random called by C": lambda: list(itertools.starmap(random.random, [()])),
}


@pytest.mark.parametrize("source", UNREADABLE)
def test_a_source_that_cannot_be_guarded_is_eager_even_while_its_value_is_steady(source):
    read = UNREADABLE[source]
    twins = Twins(Outer(lambda self, x: x * (2 if read() is not None else 3)))
    for _ in range(12):
        twins(torch.randn(2, 8))
    assert_only_children_replay(twins.fast, "")


ITERATORS = {
    "list": lambda: iter([1.0] * 8 + [2.0] * 8),
    "generator": lambda: (1.0 + step // 8 for step in range(16)),
    "cycle": lambda: itertools.cycle([1.0] * 8 + [2.0] * 8),
}


@pytest.mark.parametrize("kind", ITERATORS)
@pytest.mark.parametrize("step", [lambda s, x: x * next(s.scales), lambda s, x: x * next(getattr(s, "SCALES".lower()))])
def test_an_iterator_advances_once_a_call(kind, step):
    twins = Twins(Outer(step))
    twins.edit(lambda model: setattr(model, "scales", ITERATORS[kind]()))
    for _ in range(16):
        twins(torch.randn(2, 8))
    assert_only_children_replay(twins.fast, "scales")


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("kind", [*ITERATORS, "numpy"])
def test_what_an_lru_cache_holds_advances_once_a_call(kind, size):
    make = ITERATORS.get(kind, lambda: np.random.default_rng(0))
    draw = next if kind in ITERATORS else lambda generator: 1.0 + (generator.random() < 0.8)
    source, expected = functools.lru_cache(size)(make), make()
    fast = respool.accelerate(lambda x: x * draw(source()))
    for _ in range(16):
        assert fast(torch.ones(1)) == draw(expected)
    assert "source[...]" in summary(fast)["regions"][0]["reason"]


def test_a_file_is_read_on_every_call(tmp_path):
    path = tmp_path / "scale"
    twins = Twins(Outer(lambda self, x: x * float(path.read_text())))
    for step in range(14):
        path.write_text(str(1 + step // 8))
        twins(torch.randn(2, 8))
    assert_only_children_replay(twins.fast, "io.")


def count(self, x):
    self.state += 1
    return x


def keep(self, x):
    self.state = x
    return x


def toggle(self, x):
    self.state = not self.state
    return x


def count_in_item(self, x):
    self.state[0] += 1
    return x


def replace_data(self, x):
    self.state.data = self.state.data + 1
    return x + self.state


EFFECTS = {
    "counter": (count, lambda: 0),
    "kept tensor": (keep, lambda: None),
    "toggle": (toggle, lambda: False),
    "append": (lambda self, x: self.state.append(x) or x, list),
    "set": (lambda self, x: self.state.add(len(self.state)) or x, set),
    "Counter": (count_in_item, collections.Counter),
    "defaultdict": (count_in_item, lambda: collections.defaultdict(int)),
    "bytearray": (count_in_item, lambda: bytearray(1)),
    "numpy": (count_in_item, lambda: np.zeros(1)),
    "data": (replace_data, lambda: nn.Parameter(torch.zeros(8))),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_on_the_module_happens_once_a_call(effect, device):
    step, make_state = EFFECTS[effect]
    twins = Twins(Outer(step, state=make_state()).to(device))
    for _ in range(12):
        twins(torch.randn(2, 8, device=device))
        assert_same(twins.fast.state, twins.plain.state)
    if effect in ("set", "bytearray", "numpy", "data"):
        assert_only_children_replay(twins.fast, "state", step)
    else:
        assert twins.replayed >= 5, str(respool.explain(twins.fast))


def test_effects_outside_the_module(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    cell, local, variable = 0, threading.local(), contextvars.ContextVar("calls", default=0)
    owner, layer = type("Owner", (), {"calls": 0, "hits_0": 0}), 0
    ticket, mailbox, text = itertools.count(), queue.SimpleQueue(), io.StringIO()

    def in_global():
        global CALLS
        CALLS += 1

    def in_cell():
        nonlocal cell
        cell += 1

    def in_default(seen=[]):  # noqa: B006
        seen.append(1)

    effects = {
        "global": (in_global, lambda: CALLS),
        "cell": (in_cell, lambda: cell),
        "default": (in_default, lambda: len(in_default.__defaults__[0])),
        "class": (lambda: setattr(owner, "calls", owner.calls + 1), lambda: owner.calls),
        "local": (lambda: setattr(local, "calls", getattr(local, "calls", 0) + 1), lambda: local.calls),
        "context": (lambda: variable.set(variable.get() + 1), variable.get),
        "count": (lambda: next(ticket), lambda: next(ticket)),
        "queue": (lambda: mailbox.put(1), mailbox.qsize),
        "stream": (lambda: text.write("."), text.tell),
        "computed": (
            lambda: setattr(owner, f"hits_{layer}", getattr(owner, f"hits_{layer}") + 1),
            lambda: owner.hits_0,
        ),
    }
    counted = {}
    for name, (effect, total) in effects.items():
        fast = respool.accelerate(lambda x, effect=effect: (effect(), x * 2 + 1)[1])
        for _ in range(8):
            fast(torch.ones(4))
        counted[name] = total(), summary(fast)["regions"][0]["mode"]
    assert counted == {name: (8, "steps" if name in ("global", "cell") else "eager") for name in effects}


def test_a_store_of_the_same_value_replays_and_is_redone_when_undone():
    twins = Twins(Outer(lambda self, x: setattr(self, "shape", x.shape) or x, shape=None))
    for rows in (2, 2, 3, 2):
        twins.settle(lambda rows=rows: (torch.randn(rows, 8),), calls=8)
        assert twins.fast.shape == twins.plain.shape
        twins.edit(lambda model: setattr(model, "shape", None))


def test_an_argument_that_is_kept():
    kept = {}
    fast = respool.accelerate(lambda x: kept.update(last=x) or x * 2 + 1)
    for x in [torch.ones(4)] * 6 + [torch.ones(4)]:
        fast(x)
        assert kept["last"] is x


def test_an_argument_that_is_filled():
    fast = respool.accelerate(lambda x, out: out.update(doubled=x * 2) or x + 1)
    for _ in range(8):
        x, out = torch.randn(4), {}
        assert_same((fast(x, out), out), (x + 1, {"doubled": x * 2}))
    assert summary(fast)["replayed_calls"] == 8 - WARM_UP


def test_an_argument_that_is_emptied():
    fast = respool.accelerate(lambda x, given: x + given.pop("bias"))
    for _ in range(8):
        x, given = torch.randn(4), {"bias": 2}
        assert_same((fast(x, given), given), (x + 2, {}))
    assert summary(fast)["replayed_calls"] == 8 - WARM_UP


def test_a_tag_on_an_argument_or_a_result():
    for tagged in (lambda x, y: x, lambda x, y: y):
        fast = respool.accelerate(lambda x, tagged=tagged: setattr(tagged(x, y := x * 2 + 1), "tag", 1) or y)
        for _ in range(8):
            x = torch.ones(4)
            assert tagged(x, fast(x)).tag == 1


def test_a_result_with_attributes_replays_with_new_ones():
    def step(x):
        y = x * 2 + 1
        y.tag, y.notes, y.half, y.source = "static", [1], y / 2, x
        return y

    twins = Twins(step)
    first = twins.settle(lambda: (torch.randn(4),))
    first.notes.append(2)
    x = torch.randn(4)
    second = twins.settle(lambda: (x,), calls=1)
    assert second.source is x
    assert_same(first.half, first / 2)


def test_a_result_that_is_its_own_attribute():
    fast = respool.accelerate(lambda x: setattr(y := x * 2 + 1, "whole", y) or y)
    for _ in range(WARM_UP + 1):
        x = torch.randn(4)
        y = fast(x)
        assert y.whole is y and torch.equal(y, x * 2 + 1)
    assert summary(fast)["replayed_calls"] == 1


def test_a_result_with_an_attribute_that_cannot_be_made_again():
    fast = respool.accelerate(lambda x: setattr(y := x * 2 + 1, "read", lambda: x) or y)
    for _ in range(8):
        x = torch.randn(4)
        assert fast(x).read() is x
    assert "a new function" in summary(fast)["regions"][0]["reason"]


def test_an_unreadable_object_is_blamed_for_the_ops_that_it_changes():
    model = respool.accelerate(Outer(lambda self, x: x * next(self.scales), scales=itertools.count()))
    for _ in range(12):
        model(torch.randn(2, 8))
    assert_only_children_replay(model, "self.scales")


def test_printing(capsys):
    def step(self, x):
        print("called")
        return x

    model = respool.accelerate(Outer(step))
    for _ in range(12):
        model(torch.randn(2, 8))
    assert capsys.readouterr().out == "called\n" * 12
    assert_only_children_replay(model, "print", step)


def test_logging_that_is_switched_on_later(caplog):
    logger = logging.getLogger("hazard.effects")
    fast = respool.accelerate(lambda x: logger.debug("called") or x * 2 + 1)
    for _ in range(6):
        fast(torch.ones(4))
    assert summary(fast)["replayed_calls"] > 0
    with caplog.at_level(logging.DEBUG, logger.name):
        for _ in range(6):
            fast(torch.ones(4))
    assert caplog.messages == ["called"] * 6


def test_a_warning_that_is_turned_into_an_error_later():
    fast = respool.accelerate(lambda x: warnings.warn("deprecated", stacklevel=1) or x * 2 + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(6):
            fast(torch.ones(4))
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="deprecated"):
            fast(torch.ones(4))


def test_a_hook_that_collects_activations(device):
    twins = Twins(Outer(lambda self, x: self.middle(x), middle=nn.Tanh(), seen=[]).to(device))
    twins.settle(lambda: (torch.randn(2, 8, device=device),))
    twins.edit(lambda model: model.middle.register_forward_hook(lambda _, args, y: model.seen.append(y)))
    for _ in range(12):
        twins(torch.randn(2, 8, device=device))
    assert len(twins.fast.seen) == 12
    assert_same(twins.fast.seen, twins.plain.seen)
    twins.settle(lambda: (torch.randn(2, 8, device=device),), calls=1)


class Table(nn.Module):
    """Its values depend on its length, as with dynamic rotary scaling."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.linspace(0, 1, len(x), device=x.device).cos()
        return x * self.table[: len(x)] + 1


def test_a_table_that_grows(device):
    twins = Twins(Table())
    for length in (4, 16, 4, 32, 16):
        twins.settle(lambda length=length: (torch.randn(length, device=device),), calls=WARM_UP + 4)
        assert_same(twins.fast.table, twins.plain.table)


def test_a_cache_by_shape_that_is_emptied(device):
    def step(self, x):
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.full_like(x, len(self.masks) + 1)
        return x * self.masks[len(x)]

    twins = Twins(Outer(step, masks={}).to(device))
    for rows in (2, 3, None, 3, 2):
        if rows is None:
            twins.edit(lambda model: model.masks.clear())
            continue
        twins.settle(lambda rows=rows: (torch.randn(rows, 8, device=device),), calls=WARM_UP + 4)
        assert_same(twins.fast.masks, twins.plain.masks)


def test_a_lazy_module(device):
    results = []
    for wrap in (lambda model: model, respool.accelerate):
        torch.manual_seed(1)
        model = wrap(nn.Sequential(nn.LazyLinear(8, device=device), nn.ReLU()))
        results.append([model(torch.randn(2, 4, device=device)) for _ in range(8)])
    assert_same(results[1], results[0])
    assert summary(model)["replayed_calls"] > 0, str(respool.explain(model))


def test_a_gradient_that_is_set_on_a_result_is_not_lost():
    def function(x):
        y = x * 2
        y.grad = x + 1
        return y

    fast = respool.accelerate(function)
    for _ in range(WARM_UP + 3):
        x = torch.randn(4)
        assert_same(fast(x).grad, x + 1)
    assert "a new tensor with a gradient" in summary(fast)["regions"][0]["reason"]
