"""Methods such as `decode` replay whole, and nobody else notices."""

import copy
import gc
import inspect
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def encode(self, x):
        return nn.functional.gelu(self.up(x))

    def decode(self, x, scale: float = 2.0):
        return self.down(x) * scale + 1

    def forward(self, x):
        return self.decode(self.encode(x), 2.0)


class Drawing(Coder):
    def decode(self, x, generator=None, draws=False):
        return super().decode(x + torch.randn(x.shape, generator=generator) if draws else x)


class Talking(Coder):
    def decode(self, x):
        print(end="")
        return self.down(x)


def modes(model):
    return {region["module"]: region["mode"] for region in summary(model)["regions"]}


def decode(twins, calls=WARM_UP + 2, device="cpu"):
    for rows in range(2, 2 + calls):
        x = torch.randn(rows, 8, device=device)
        assert_same(twins.fast.decode(x), twins.plain.decode(x))
    return twins


def test_each_method_and_the_call_replay_on_their_own(device):
    twins = decode(Twins(Coder().to(device)), device=device)
    assert modes(twins.fast) == {"decode()": "steps"}
    twins.settle(lambda: (torch.randn(2, 4, device=device),))
    twins.edit(lambda model: model.down.register_forward_hook(lambda _, args, y: y * 3))
    before = twins.replayed
    assert decode(twins, device=device).replayed > before
    assert inspect.signature(twins.fast.decode) == inspect.signature(twins.plain.decode)


def test_a_new_generator_for_each_call():
    twins = Twins(Drawing())
    for seed in range(24):
        x, results = torch.randn(2, 8), []
        for model in (twins.fast, twins.plain):
            generator = torch.Generator().manual_seed(seed)
            results.append((model.decode(x, generator, seed >= 10 and seed % 2 == 0), generator.get_state()))
        assert_same(*results)
        assert seed != 9 or twins.replayed >= 5


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate):
    twins = decode(Twins(Coder()))
    other = duplicate(twins.fast)
    other._modules = {"down": nn.Linear(8, 4)}
    x = torch.randn(2, 8)
    assert_same(other.decode(x), other.down(x) * 2.0 + 1)
    assert twins.replayed > 0


def test_dynamo_sees_the_plain_method():
    twins = decode(Twins(Coder()))
    x = torch.randn(2, 4)
    heirs = decode(Twins(Drawing()))  # which inherits `encode`
    for plain in (twins.plain, heirs.plain):
        assert_same(torch.compile(plain, backend="eager", fullgraph=True)(x), plain(x))
    assert_same(torch.export.export(twins.fast, (x,), strict=True).module()(x), twins.plain(x))


def test_calls_through_a_class_reach_that_classs_method():
    class Left(Coder):
        pass

    class Right(Coder):
        def encode(self, x):
            return x * 100

    class Both(Left, Right):
        def encode(self, x):
            return Left.encode(self, x)

    twins, both, x = decode(Twins(Left())), Both(), torch.randn(2, 4)
    assert_same(both.encode(x), Coder.encode(both, x))
    assert_same(Left.encode(types.SimpleNamespace(up=both.up), x), both.encode(x))
    with mock.patch.object(Coder, "encode", return_value=3):
        assert twins.fast.encode(x) == 3


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_finds_a_methods_globals_and_closure():
    activation = torch.tanh

    class Closing(Coder):
        def encode(self, x):
            return activation(self.up(x))

    for twins in (decode(Twins(Coder())), decode(Twins(Closing()))):
        x = torch.randn(2, 4)
        assert_same(torch.jit.script(twins.fast)(x), twins.plain(x))


def test_a_model_that_its_class_holds_is_freed():
    def make():
        class Holding(Coder):
            def decode(self, x):
                return x + 1

        Holding.instance = respool.accelerate(Holding())
        return weakref.ref(Holding.instance)

    alive = make()
    gc.collect()
    assert alive() is None


def test_a_method_that_cannot_replay_leaves_it_to_its_modules():
    twins = decode(Twins(Talking(), fallback="error"), 12)
    assert modes(twins.fast) == {"decode()": "eager", "down": "steps"}


def test_the_class_is_as_it_was_once_the_model_is_restored_or_freed():
    class Own(Coder):
        def encode(self, x):
            return x

    before = dict(vars(Own))
    twins = decode(Twins(Own()))
    assert twins.replayed > 0
    respool.restore(twins.fast)
    assert vars(Own) == before
    alive = weakref.ref(decode(Twins(Own())).fast)
    gc.collect()
    assert alive() is None and vars(Own) == before


def test_a_profile_of_a_method_leaves_its_counters_alone():
    twins = decode(Twins(Coder()))
    before = summary(twins.fast)
    assert "down" in str(respool.profile(twins.fast.decode, torch.randn(2, 8)))
    assert summary(twins.fast) == before
