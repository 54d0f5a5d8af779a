"""Generated modules store to themselves and to their arguments. After every call, all that they lead to is as an
untouched twin has it, also after an error in mid-call and when two threads share the model.

For a longer run, with other examples for each seed:

    RESPOOL_EXAMPLES=2000 pytest tests/frontend/effects/test_generated_effects.py --hypothesis-seed=1
"""

import contextlib
import os
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.object_graphs import describe_graph
from tests.support.twins import Twins, summary

WIDTH = 4


def set_or_delete(owner, x):
    if hasattr(owner, "extra"):
        del owner.extra
    else:
        owner.extra = x[0]


def swap(owner, x):
    owner.last, owner.table["a"] = owner.table["a"], owner.last


def count(owner, x):
    owner.calls += 1
    return x * (owner.calls % 3)


def measure(owner, x):
    owner.drift += x.abs().mean().item()
    if owner.drift > 1.5:
        owner.drift, owner.last = 0.0, x.sin()


def grow(owner, x):
    owner.keys = torch.cat([owner.keys, x])[-9:]
    return x + owner.keys.mean(0)


def slide(owner, x):
    owner.window.append(x * 2)
    return x + owner.window.pop(0).sum(0)


def take_back(owner, x):
    old, owner.last = owner.last, x
    try:
        return x + torch.linalg.cholesky(owner.square)
    finally:
        owner.last = old


# Each takes the owner of some state and a value. It may give the next value.
STEPS = {
    "compute": lambda owner, x: (x * 2 + 1).tanh().sin() - x,
    "in place": lambda owner, x: x.mul_(0.5),
    "noise": lambda owner, x: x + torch.randn_like(x),
    "read": lambda owner, x: x + owner.last.mean(0),
    "keep": lambda owner, x: setattr(owner, "last", x),
    "keep a view": lambda owner, x: setattr(owner, "last", x[:1]),
    "keep a size": lambda owner, x: setattr(owner, "shape", (x.shape, len(x) / 2)),
    "keep an object": lambda owner, x: setattr(owner, "box", types.SimpleNamespace(items=[x, owner.table])),
    "write": lambda owner, x: (owner.total.add_(x.sum(0)), None)[1],
    "write what is kept": lambda owner, x: (owner.last.neg_(), None)[1],
    "toggle": lambda owner, x: setattr(owner, "flag", not owner.flag),
    "branch on state": lambda owner, x: x + 1 if owner.flag else -x,
    "branch on data": lambda owner, x: setattr(owner, "last", x + 1) if x.sum() > 0 else x.cos(),
    "item": lambda owner, x: owner.table.update(b=x * 3),
    "reorder": lambda owner, x: owner.table.update(a=owner.table.pop("a")),
    "log": lambda owner, x: owner.log.append(x.sum()),
    "read the log": lambda owner, x: x * min(len(owner.log), 3),
    "may fail": lambda owner, x: x * torch.linalg.cholesky(owner.square),
    **{step.__name__: step for step in (set_or_delete, swap, count, measure, grow, slide, take_back)},
}


def furnish(owner, device):
    last, total, keys, square, first, second = (torch.ones(rows, WIDTH, device=device) for rows in (2, 1, 1, 1, 2, 2))
    vars(owner).update(last=last, total=total[0], keys=keys, square=square[:, :1], table={"a": first, "b": None})
    vars(owner).update(window=[second], log=[], calls=0, drift=0.0, flag=False)
    return owner


class Generated(nn.Module):
    def __init__(self, steps, device):
        super().__init__()
        self.steps, self.linear = steps, nn.Linear(WIDTH, WIDTH, device=device)
        furnish(self, device)
        self.helper = furnish(types.SimpleNamespace(), device)

    def forward(self, x, state):
        for name, place in self.steps:
            result = STEPS[name]((state, self, self.helper)[place], x)
            x = x if result is None else result
        return self.linear(x), x


EDITS = {
    "nothing": lambda model, state: None,
    "reset": lambda model, state: furnish(model, model.last.device),
    "reset the argument": lambda model, state: furnish(state, model.last.device),
    "new helper": lambda model, state: setattr(model, "helper", furnish(types.SimpleNamespace(), model.last.device)),
    "clear logs": lambda model, state: [owner.log.clear() for owner in (model, model.helper, state)],
    "share a tensor": lambda model, state: setattr(state, "last", model.last),
    "share a table": lambda model, state: setattr(state, "table", model.helper.table),
    "share a log": lambda model, state: setattr(model, "log", state.log),
    "count": lambda model, state: setattr(model, "calls", 100),
}


def programs(names, places):
    return st.lists(st.tuples(st.sampled_from(names), st.sampled_from(places)), min_size=1, max_size=5)


# An edit, and then calls: how many, whether their sizes vary, and which one has its ops fail.
stretches = st.tuples(st.sampled_from(list(EDITS)), st.sampled_from([12, 20, 3]), st.booleans(), st.integers(0, 24))


def call(model, state, x, fails):
    for owner in (state, model, model.helper) if fails is not None else ():
        owner.square.fill_(-4 if fails else 4)
    with contextlib.suppress(torch.linalg.LinAlgError):
        return model(x, state)
    return "failed"


def run(model, script, device):
    torch.manual_seed(1)
    state = furnish(types.SimpleNamespace(), device)
    history = []
    for edit, calls, varies, failing in script:
        EDITS[edit](model, state)
        for index in range(calls):
            x = torch.randn(2 + index * varies, WIDTH, device=device)
            result = call(model, state, x, index == failing)
            history.append(describe_graph(result, x, state, model, torch.rand(1, device=device)))
    return history


def generated(quick_examples, device):
    examples = int(os.environ.get("RESPOOL_EXAMPLES", 0))
    return settings(
        max_examples=examples or (quick_examples if device == "cpu" else 6),
        derandomize=not examples,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def assert_no_refusal(model):
    """A script that fails its comparison gives the right result too, and so would hide a fault."""
    for region in summary(model)["regions"]:
        assert not any(words in region["reason"] for words in ("other bits", "other things")), region


def test_generated_effects_are_eagers(device):
    totals = Counter()

    @generated(100, device)
    @given(
        programs(list(STEPS), [0, 1, 2]),
        st.lists(stretches, min_size=2, max_size=3),
        st.sampled_from([torch.no_grad, torch.inference_mode]),
    )
    def check(program, script, mode):
        torch.manual_seed(0)
        twins = Twins(Generated(program, device))
        with mode():
            actual, expected = run(twins.fast, script, device), run(twins.plain, script, device)
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert ours == theirs, f"after call {index}"
        assert_no_refusal(twins.fast)
        totals.update(calls=len(actual), replayed=twins.replayed)

    check()
    assert totals["replayed"] >= totals["calls"] / 3, totals


def test_two_threads_share_a_model_and_keep_their_own_state(device):
    totals = Counter()
    torch.linalg.cholesky(torch.ones(1, 1, device=device))  # torch fails if two threads load CUDA's linalg at once

    @torch.no_grad()
    def work(model, inputs):
        state = furnish(types.SimpleNamespace(), device)
        return [describe_graph(call(model, state, own := x.clone(), None), own, state) for x in inputs]

    @generated(25, device)
    @given(programs([name for name in STEPS if name != "noise"], [0]))
    def check(program):
        torch.manual_seed(0)
        twins = Twins(Generated([*program, ("log", 1)], device))
        inputs = [[torch.randn(2 + index % 3, WIDTH, device=device) for index in range(30)] for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            actual = list(pool.map(work, [twins.fast] * 2, inputs))
        assert actual == [work(twins.plain, each) for each in inputs]
        assert sorted(map(float, twins.fast.log)) == sorted(map(float, twins.plain.log))

        twins = Twins(Generated(program, device))
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(work, [twins.fast] * 2, inputs)) == [work(twins.plain, each) for each in inputs]
        assert_no_refusal(twins.fast)
        totals.update(calls=60, replayed=twins.replayed)

    check()
    assert totals["replayed"] >= totals["calls"] / 3, totals
