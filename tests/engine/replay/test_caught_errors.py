"""A forward's own `except` gets an op's error, and its `finally` and `__exit__` run, also after a write."""

import contextlib
import resource

import pytest
import torch
from torch import nn

import respool
from tests.support.twins import Twins, assert_same, summary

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


@pytest.mark.parametrize("counts_first", [False, True])
@pytest.mark.parametrize("solve", CATCHING)
def test_a_handler_gets_the_error_of_a_replay(device, solve, counts_first):
    twins = Twins(Counting(solve, counts_first).to(device))
    twins.settle(lambda: (torch.eye(3, device=device),))
    twins(-torch.eye(3, device=device))
    assert_same(twins.fast.calls, twins.plain.calls)


@pytest.mark.parametrize("solve", [only_others, cleaned_up, elsewhere])
def test_blocks_that_let_the_error_pass_replay(device, solve):
    twins = Twins(Counting(solve).to(device))
    twins.settle(lambda: (torch.eye(3, device=device),))
    for model in (twins.plain, twins.fast):
        with pytest.raises(torch.linalg.LinAlgError):
            model(-torch.eye(3, device=device))
    assert_same(twins.fast.calls, twins.plain.calls)


def test_a_handler_around_the_write_itself():
    def store(table, index):
        try:
            return table.index_fill_(0, index, 1).sum()
        except IndexError:
            return table.sum() - 1

    fast = respool.accelerate(store)
    for index in [1] * 6 + [9]:
        assert_same(*(call(torch.zeros(4), torch.tensor([index])) for call in (fast, store)))
    assert summary(fast)["replayed_calls"] == 3


@contextlib.contextmanager
def merged(weight, delta):
    weight.add_(delta)
    try:
        yield
    finally:
        weight.sub_(delta)


WRITES = {
    "whole": lambda m, at: m.cache.mul_(0.5),
    "slice": lambda m, at: m.cache[3:5, ::2].add_(1),
    "index_copy": lambda m, at: m.cache.index_copy_(0, at, m.cache[:2] + 1),
    "index_put": lambda m, at: m.cache.index_put_((at, at), m.cache[0, :2] + 1, accumulate=True),
    "scatter": lambda m, at: m.cache.scatter_add_(1, at[None], m.cache[:1, :2] + 1),
    "mask": lambda m, at: m.cache.masked_fill_(m.cache > 1, 0),
    "mask in memory": lambda m, at: m.cache.masked_fill_(torch.isin(torch.arange(64, device=at.device), at), 0),
    "twice": lambda m, at: (m.cache[:2].add_(1), m.cache.mul_(2), m.cache[1].neg_()),
    "index that moves": lambda m, at: (m.cache.index_fill_(0, m.place, 7), m.place.add_(1)),
    "random": lambda m, at: m.cache[0].normal_(),
}


class Merging(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.layer = write, nn.Linear(3, 3)
        self.register_buffer("cache", torch.randn(128, 64))
        self.register_buffer("place", torch.tensor([0]))

    def forward(self, x, at):
        WRITES[self.write](self, at)
        with merged(self.layer.weight, self.cache[:3, :3]):
            return self.layer(factor(x)).tanh() * 2


@pytest.mark.parametrize("write", WRITES)
def test_an_error_leaves_the_state_that_eager_leaves(device, write):
    def states(model):
        torch.manual_seed(1)
        for call, sign in enumerate([1, 1, 1, 1, 1, -1, 1, -1, 1]):
            with pytest.raises(torch.linalg.LinAlgError) if sign < 0 else contextlib.nullcontext():
                model(sign * torch.eye(3, device=device), torch.tensor([call, 20], device=device))
            yield [tensor.clone() for tensor in model.state_dict().values()], torch.rand(2, device=device)

    twins = Twins(Merging(write).to(device))
    assert_same(list(states(twins.fast)), list(states(twins.plain)))
    assert twins.replayed == 4


@pytest.mark.measures_memory
def test_a_handler_for_running_out_of_memory_runs_after_a_write():
    def forward(x, count):
        count += 1
        try:
            return x.repeat(1 << 22).flip(0)[:4] + count
        except RuntimeError:
            return -count

    fast, x, count = respool.accelerate(forward), torch.ones(16), torch.zeros(4)
    for _ in range(5):
        fast(x, count)
    assert summary(fast)["replayed_calls"] == 2
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20), limits[1]))
    try:
        result = fast(x, count)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_same(result, torch.full((4,), -6.0))


@pytest.mark.gpu
def test_a_handler_around_a_kernel_that_cannot_raise_replays():
    def select(x):
        try:
            return x.index_select(0, x.argmax(0))
        except IndexError:
            return -x

    Twins(Counting(select).cuda()).settle(lambda: (torch.randn(3, 3, device="cuda"),))
