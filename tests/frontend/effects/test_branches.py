"""Each outcome of a branch on a tensor's value replays, and goes on from the work before the branch."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import respool
from tests.support.twins import Twins, assert_same, continued_runs, plan_replays, summary


class EarlyExit(nn.Module):
    def __init__(self, is_done):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(12))
        self.is_done = is_done

    def forward(self, x, confidence):
        for index, layer in enumerate(self.layers):
            x = layer(x).tanh()
            if index in (3, 7) and self.is_done(x.abs().mean() + confidence, 11 - index):
                return x, index
        return x * 2, None


TESTS = {
    "bool": lambda score, bar: score > bar,
    "item": lambda score, bar: score.item() > bar,
    "polynomial": lambda score, bar: np.poly1d([0.01, 1.0, 0.0])(score.item()) > bar,
    "ufunc": lambda score, bar: np.float64(bar) < np.sqrt(score.item() ** 2),
}


def call_in_turn(twins, device, rows, calls=70):
    """The last 20 calls must replay."""
    exits = set()
    for index in range(calls):
        confidence = torch.tensor([0.0, 5.0, 9.0, 5.0, 0.0][index % 5], device=device)
        before = twins.replayed
        exits.add(twins(torch.randn(rows(index), 8, device=device), confidence)[1])
        assert index < calls - 20 or twins.replayed > before, str(respool.explain(twins.fast))
    assert exits == {3, 7, None}


@pytest.mark.parametrize("test", TESTS)
def test_an_early_exit_at_new_sizes(test, device):
    twins = Twins(EarlyExit(TESTS[test]).to(device))
    call_in_turn(twins, device, lambda index: 2 + index)
    assert continued_runs(twins.fast) >= 16


@pytest.mark.parametrize("test", TESTS)
def test_an_early_exit_at_one_size_has_plans_between_its_branches(test, device):
    twins = Twins(EarlyExit(TESTS[test]).to(device))
    call_in_turn(twins, device, lambda index: 3)
    assert continued_runs(twins.fast) >= 16
    assert plan_replays(twins.fast) >= 40


def test_writes_and_draws_before_a_branch_happen_once(device):
    def function(x, total, bar):
        total += x.sin().cos().tanh().sum(0)
        y = (x + torch.randn_like(x)).sin().cos().exp()
        return y.sin().cos().tanh() * 2 if y.mean().item() > bar else y + total

    results = []
    for each in (fast := respool.accelerate(function), function):
        torch.manual_seed(1)
        total = torch.zeros(8, device=device)
        results.append([each(torch.randn(3, 8, device=device), total, index % 3 * 9.0) for index in range(40)])
        results[-1] += [total, torch.rand(2, device=device)]
    assert_same(*results)
    assert summary(fast)["replayed_calls"] >= 25, str(respool.explain(fast))


def test_numpys_floats_vary_and_keep_their_type(device):
    twins = Twins(lambda x, scale: (x * scale + 1, scale / 3 * x, scale * 2, scale > -1))
    for index in range(24):
        twins(torch.ones(4, device=device), [float, np.float64][index % 2](index / 7))
    assert twins.replayed >= 16


@pytest.mark.parametrize("is_inside", [False, True])
def test_numpys_error_state_is_kept(is_inside):
    def function(x, scale):
        if not is_inside:
            return x * (1 / scale)
        with np.errstate(divide="raise"):
            return x * (1 / scale)

    twins = Twins(function)
    for index in range(1, 9):
        twins(torch.ones(4), np.float64(index))
    assert is_inside or twins.replayed > 0
    with warnings.catch_warnings(), np.errstate(divide="ignore" if is_inside else "raise"):
        warnings.simplefilter("ignore")
        with pytest.raises(FloatingPointError):
            twins.fast(torch.ones(4), np.float64(0))


@pytest.mark.parametrize("zero", [np.float64(0), np.False_, np.float32(0), np.zeros(())], ids=repr)
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_plan_is_only_for_numpys_error_state(zero, is_argument):
    kept = (zero,)
    twins = Twins((lambda x, given: x * float(1 / given[0])) if is_argument else lambda x, _: x * float(1 / kept[0]))
    given = kept if is_argument else None
    with np.errstate(all="ignore"):
        twins.settle(lambda: (torch.ones(4), given))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        twins.fast(torch.ones(4), given)
