"""signpost and label."""

import functools
import types

import pytest
import torch
from torch import nn

import respool
from respool._profile import signposts
from tests.support.reports import modules, sections
from tests.support.twins import summary


class Head(nn.Module):
    def forward(self, x):
        with respool.signpost("head.topk"):
            x = x.topk(2).values
            with respool.signpost("sort"):
                return x.sort().values


class Tools:
    def __init__(self):
        self.steps = [torch.cumsum, functools.partial(torch.cumsum)]
        self.table = {"scan": torch.cumsum}
        self.own = lambda x, dim: x.cumsum(dim)

    def method(self, x, dim):
        return x.cumsum(dim)

    @staticmethod
    def static(x, dim):
        return x.cumsum(dim)

    @classmethod
    def of_class(cls, x, dim):
        return x.cumsum(dim)


class Slotted:
    __slots__ = ("scan",)


def test_signposts_nest_inside_modules_in_both_sections(device):
    model = nn.ModuleDict({"head": Head()})
    for section in sections(respool.profile(lambda x: model["head"](x), torch.randn(4, 8, device=device))).values():
        assert list(modules(section)) == ["", "head", "head.topk", "head.topk.sort"]
        assert section["fallback_us"] == 0


def test_a_signpost_does_not_stop_a_replay(device):
    model, x = respool.accelerate(Head()), torch.randn(4, 8, device=device)
    for _ in range(6):
        model(x)
    replayed = summary(model)["replayed_calls"]
    respool.profile(model, x)
    model(x)
    assert summary(model)["replayed_calls"] == replayed + 1 > 1


def test_signposts_reach_nvtx_and_close_on_an_error(monkeypatch):
    seen = []
    monkeypatch.setattr(signposts, "_HAS_NVTX", True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", seen.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: seen.append("end"))
    with pytest.raises(KeyError), respool.signpost("outer"), respool.signpost("inner"):
        raise KeyError
    assert seen == ["outer", "inner", "end", "end"]


PLACES = {
    "bound method": (lambda tools: (tools, "method"), lambda tools: tools.method),
    "method on the class": (lambda tools: (Tools, "method"), lambda tools: tools.method),
    "static method": (lambda tools: (Tools, "static"), lambda tools: tools.static),
    "class method": (lambda tools: (Tools, "of_class"), lambda tools: tools.of_class),
    "attribute": (lambda tools: (tools, "own"), lambda tools: tools.own),
    "list item": (lambda tools: (tools.steps, -1), lambda tools: tools.steps[1]),
    "dict item": (lambda tools: (tools.table, "scan"), lambda tools: tools.table["scan"]),
    "built-in of a package": (lambda tools: (torch, "cumsum"), lambda tools: torch.cumsum),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_label_gives_a_row_and_is_undone(place):
    tools = Tools()
    owner_and_key, find = PLACES[place]

    def state():
        return dict(vars(tools)), dict(vars(Tools)), list(tools.steps), dict(tools.table), torch.cumsum

    before = state()
    with pytest.raises(KeyError), respool.label(*owner_and_key(tools), "scan"):
        report = respool.profile(lambda x: find(tools)(x, 0).sort(), torch.randn(8))
        raise KeyError
    assert state() == before
    for section in sections(report).values():
        assert [op["name"] for op in section["operators"] if op["module"] == "scan"] == ["aten::cumsum"]
        assert section["fallback_us"] == 0


def test_a_label_on_a_module_or_a_slot():
    model, holder = nn.Sequential(nn.Linear(4, 4)), Slotted()
    holder.scan = torch.cumsum
    with respool.label(model, 0, "projection"), respool.label(holder, "scan", "scan"):
        report = respool.profile(lambda x: holder.scan(model(x), 0), torch.randn(2, 4))
    assert {"0.projection", "scan"} <= set(modules(sections(report)["replay"]))
    assert holder.scan is torch.cumsum and "forward" not in vars(model[0])


def test_a_labelled_item_keeps_its_attributes_and_may_move():
    step = functools.partial(max, 1)
    steps = [step]
    with respool.label(steps, 0, "step"):
        steps[0].size = 3
        assert (steps[0].args, step.size, steps[0](2)) == ((1,), 3, 2)
        steps.insert(0, min)
    assert steps == [min, step]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((max,), 0, "name"), TypeError, "an item of a tuple"),
        ((types.SimpleNamespace(size=3), "size", "name"), TypeError, "'size' is 3"),
        ((Tools(), "absent", "name"), AttributeError, "absent"),
        (([], "append", "name"), TypeError, "cannot replace 'append'"),
        ((Tools(), "method", ""), ValueError, "not empty"),
        ((Tools(), "method", 3), TypeError, "a string for a name"),
    ],
)
def test_bad_labels(arguments, error, message):
    with pytest.raises(error, match=message), respool.label(*arguments):
        pass
