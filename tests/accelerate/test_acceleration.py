"""Acceleration: a module replays inside its blocks, and is untouched between them."""

import copy

import pytest
import torch
from torch import nn

import respool
from respool._model.entries import SLOT, entry_of
from tests.support.twins import WARM_UP, assert_same, has_live_entry, summary


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(8, 8), nn.ReLU()

    def forward(self, x):
        return self.activation(self.layer(x)) * 2 + 1

    def decode(self, x):
        return self.layer(x).tanh() + 1


def run(model, calls):
    """Returns how many of the calls replayed."""
    plain, before = copy.deepcopy(model), summary(model)["replayed_calls"]
    for x in torch.randn(calls, 4, 8).unbind():
        assert_same(model(x.clone()), plain(x))
    return summary(model)["replayed_calls"] - before


def state_of(model):
    return [list(vars(module)) for module in model.modules()], dict(vars(Coder))


def test_plans_last_from_block_to_block_and_leave_no_trace():
    model = Coder()
    untouched, acceleration = state_of(model), respool.Acceleration(model)
    for expected in (2, WARM_UP + 2):
        assert state_of(model) == untouched
        assert run(model, WARM_UP + 2) == 0
        with acceleration:
            assert run(model, WARM_UP + 2) == expected
    with pytest.raises(KeyError), acceleration:
        raise KeyError
    assert state_of(model) == untouched


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layer.weight.mul_(2),
        lambda model: setattr(model.layer, "weight", nn.Parameter(torch.randn(8, 8))),
        lambda model: setattr(model, "activation", nn.Tanh()),
        lambda model: model.layer.register_forward_hook(lambda module, args, result: result + 1),
    ],
    ids=["values", "weight", "submodule", "hook"],
)
def test_changes_between_blocks_are_noticed(change):
    model = Coder()
    acceleration = respool.Acceleration(model)
    with acceleration:
        run(model, WARM_UP + 2)
    change(model)
    with acceleration:
        assert run(model, WARM_UP + 2) >= 2


def test_a_call_that_is_set_between_blocks_is_kept():
    model = Coder()
    acceleration = respool.Acceleration(model)
    with acceleration:
        run(model, WARM_UP + 2)
    own = vars(model.activation)[SLOT] = torch.neg
    x = torch.randn(4, 8)
    expected = model(x)
    with acceleration:
        for _ in range(WARM_UP + 2):
            assert_same(model(x), expected)
        assert summary(model)["replayed_calls"] == 2
    assert vars(model.activation)[SLOT] is own


def test_a_submodule_that_leaves_during_a_block_is_untouched_too():
    model = Coder()
    old = model.activation
    with respool.Acceleration(model):
        model.activation = nn.Tanh()
    assert SLOT not in vars(old)


def test_blocks_nest():
    model = Coder()
    acceleration = respool.Acceleration(model)
    with acceleration:
        with acceleration, respool.Acceleration(model):
            run(model, WARM_UP)
        assert run(model, 2) == 2
    assert entry_of(model) is None


@pytest.mark.parametrize("path", ["", "layer"])
def test_what_is_accelerated_already_stays_as_it_is(path):
    model = Coder()
    part = respool.accelerate(model.get_submodule(path))
    run(part, WARM_UP)
    with respool.Acceleration(model):
        assert run(part, 2) == 2
    assert run(part, 2) == 2


def test_deleting_it_frees_the_plans():
    model = Coder()
    acceleration = respool.Acceleration(model)
    with acceleration:
        assert run(model, WARM_UP + 1) == 1
    assert has_live_entry(model)
    del acceleration
    assert not has_live_entry(model)


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a torch.nn.Module, not"):
        respool.Acceleration(len)
    with pytest.raises(TypeError, match="background must be"), respool.Acceleration(Coder(), background="yes"):
        pass
