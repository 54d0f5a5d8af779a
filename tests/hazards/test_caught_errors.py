"""R18: a forward's own `except` gets an op's error, also after a write that a replay could not undo."""

import contextlib

import pytest
import torch
from torch import nn

import respool
from twins import Twins, assert_same

factor = torch.linalg.cholesky


def named(x):
    try:
        return factor(x)
    except RuntimeError:
        return -x


def dotted(x):
    try:
        return factor(x)
    except torch.linalg.LinAlgError as error:
        return x * len(error.args)


def in_a_tuple(x):
    try:
        return factor(x)
    except (KeyError, RuntimeError, TypeError):
        return -x


def bare_after_another(x):
    try:
        return factor(x)
    except TypeError as error:
        raise ValueError from error
    except:  # noqa: E722
        return -x


def only_others(x):
    try:
        return factor(x)
    except (KeyError, NotImplementedError):
        return x
    except TypeError as error:
        raise ValueError from error


def in_a_caller(x):
    try:
        return only_others(x)
    except Exception:
        return -x


def around_other_blocks(x):
    try:
        with torch.no_grad():
            try:
                x = factor(x)
            finally:
                x = x * 2
    except RuntimeError:
        return -x
    return x


def suppressed(x):
    with contextlib.suppress(RuntimeError):
        return factor(x)
    return -x


def cleaned_up(x):
    with torch.no_grad():
        try:
            x = factor(x)
        finally:
            x = x * 2
    return x


def elsewhere(x):
    try:
        x = x * 2
    except RuntimeError:
        return x
    return factor(x)


class Counting(nn.Module):
    def __init__(self, solve, counts_first=True):
        super().__init__()
        self.solve, self.counts_first = solve, counts_first
        self.register_buffer("calls", torch.zeros(3))
        self.layer = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        if self.counts_first:
            self.calls += 1
        y = self.layer(self.solve(x))
        if not self.counts_first:
            self.calls += y[0]
        return y + self.calls


CATCHING = [named, dotted, in_a_tuple, bare_after_another, in_a_caller, around_other_blocks, suppressed]


@pytest.mark.parametrize("solve", CATCHING)
def test_r18_a_handler_after_a_write_keeps_the_module_eager(device, solve):
    twins = Twins(Counting(solve).to(device))
    for _ in range(12):
        twins(torch.eye(3, device=device))
    text = respool.explain(twins.fast)
    assert "catches the errors of linalg_cholesky" in str(text) and "test_caught_errors.py" in str(text)
    assert twins.replayed == 0 and text.to_dict()["replayed_op_share"] > 0
    twins(-torch.eye(3, device=device))


@pytest.mark.parametrize("solve", CATCHING)
def test_r18_a_handler_before_any_write_gets_the_error_of_a_replay(device, solve):
    twins = Twins(Counting(solve, counts_first=False).to(device))
    twins.settle(lambda: (torch.eye(3, device=device),))
    twins(-torch.eye(3, device=device))


@pytest.mark.parametrize("solve", [only_others, cleaned_up, elsewhere])
def test_r18_blocks_that_let_the_error_pass_replay(device, solve):
    twins = Twins(Counting(solve).to(device))
    twins.settle(lambda: (torch.eye(3, device=device),))
    for model in (twins.plain, twins.fast):
        with pytest.raises(torch.linalg.LinAlgError):
            model(-torch.eye(3, device=device))
    assert_same(twins.fast.calls, twins.plain.calls)


def test_r18_a_handler_around_the_write_itself():
    def store(table, index):
        try:
            return table.index_fill_(0, index, 1).sum()
        except IndexError:
            return table.sum() - 1

    fast = respool.accelerate(store)
    for index in [1] * 6 + [9]:
        assert_same(*(call(torch.zeros(4), torch.tensor([index])) for call in (fast, store)))
    assert "catches the errors of index_fill_" in str(respool.explain(fast))


@pytest.mark.gpu
def test_r18_a_handler_around_a_kernel_that_cannot_raise_replays():
    def select(x):
        try:
            return x.index_select(0, x.argmax(0))
        except IndexError:
            return -x

    Twins(Counting(select).cuda()).settle(lambda: (torch.randn(3, 3, device="cuda"),))
