"""Accelerated models under a default device, and device_explicit."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import respool
from tests.support.budgets import MARGIN
from tests.support.checkpoints import save
from tests.support.factories import where
from tests.support.twins import WARM_UP, Twins, assert_same, summary


class Maker(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).relu() + 1, torch.arange(4) * 2

    def generate(self, x, steps=1):
        """Has a factory of its own."""
        return where(), [self(x)[1].device.type for _ in range(steps)]


class Heir(Maker):
    pass


class Pipeline:
    def __init__(self):
        self.components = {"maker": Maker()}

    def __call__(self, x):
        return where(), self.components["maker"](x)[1].device.type


X = torch.ones(2, 4)


def test_a_plan_is_only_for_the_default_that_it_was_made_under(device):
    with respool.default_device("meta"):  # its first use changes torch's modules, which every plan guards
        pass
    model = respool.accelerate(Maker().to(device))
    x = X.to(device)
    for _ in range(WARM_UP + 2):
        assert model(x)[1].device.type == "cpu"
    assert summary(model)["replayed_calls"] == 2
    other = "meta" if device == "cpu" else device
    for _ in range(WARM_UP + 2):
        with respool.default_device(other):
            assert model(x)[1].device.type == other
        assert model(x)[1].device.type == "cpu"
    assert summary(model)["replayed_calls"] >= WARM_UP + 4


def test_it_records_the_ops_of_explicit_devices_and_replays_in_later_blocks(device):
    def function(x, **given):
        return (x + torch.arange(4, **given)) * torch.full((4,), 2.0, **given)

    x = X.to(device)
    implicit, explicit = Twins(lambda x: function(x)), Twins(lambda x: function(x, device=device))
    explicit.settle(lambda: (x,))
    for _ in range(WARM_UP + 2):
        with respool.default_device(device):
            assert_same(implicit(x), explicit.plain(x))
    assert implicit.replayed == 2
    plans = [twins.fast.entry.describe()["plans"][0] for twins in (implicit, explicit)]
    assert len({(plan["ops"], plan["steps"], repr(plan["kernels"])) for plan in plans}) == 1


def test_code_that_sets_or_asks_for_the_default_replays(device):
    def function(x):
        with respool.default_device(device):
            return x + torch.ones(4) + torch.ones(4, device=torch.get_default_device())

    result = Twins(function).settle(lambda: (X.to(device),), calls=WARM_UP + 3)
    assert_same(result, X.to(device) + 2)


@pytest.mark.parametrize("default", [respool.default_device, torch.device])
@pytest.mark.parametrize("options", [{}, {"budget": 1 << 20, "host_budget": "1MB"}], ids=["plain", "budget"])
def test_device_explicit_suspends_the_default_and_replays(default, options, device):
    if options:
        options = options | {"budget": options["budget"] + 2 * MARGIN[device], "device": device}
    model, x = Maker().to(device), X.to(device)
    expected = model(x)
    respool.accelerate(model, device_explicit=True, **options)
    with default("meta"):
        results = [model(x) for _ in range(WARM_UP + 3)]
        assert model.generate(x, steps=2) == ("cpu", ["cpu", "cpu"])
        assert where() == "meta"
    for result in results:
        assert_same(result, expected)
    assert summary(model)["replayed_calls"] >= 3
    respool.restore(model)
    with default("meta"):
        assert model.generate(x) == ("meta", ["meta"])


def test_a_function_and_its_errors():
    def function(fail):
        if fail:
            torch.set_default_device("cpu")
            raise KeyError
        return torch.ones(2) + 1

    fast = respool.accelerate(function, device_explicit=True)
    with respool.default_device("meta"):
        assert all(fast(False).device.type == "cpu" for _ in range(WARM_UP + 1))
        with pytest.raises(KeyError):
            fast(True)
        assert where() == "meta" and respool.restore(fast)(False).is_meta


def test_a_default_that_the_model_sets_for_its_parts_holds():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.maker = Maker()

        def forward(self, x):
            with torch.device("meta"):
                return self.maker(x)[1]

    assert respool.accelerate(Outer(), device_explicit=True)(X).is_meta


@pytest.mark.parametrize("kind", [Maker, Heir, Pipeline])
def test_only_that_object_is_changed_and_restore_undoes_it(kind):
    name = "__call__" if kind is Pipeline else "generate"
    model, other = kind(), kind()
    attributes, function, signature = dict(vars(kind)), getattr(kind, name), inspect.signature(getattr(model, name))
    respool.accelerate(model, device_explicit=True)
    assert (
        type(model) is kind
        and inspect.unwrap(getattr(kind, name)) is inspect.unwrap(function)
        and name not in vars(model)
    )
    assert inspect.signature(getattr(model, name)) == signature
    plain = [other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with torch.device("meta"):
        assert getattr(model, name)(X)[0] == "cpu"
        assert [getattr(each, name)(X)[0] for each in plain] == ["meta"] * 3
        respool.restore(model)
        assert getattr(model, name)(X)[0] == "meta"
    assert {key: value for key, value in vars(kind).items() if key != "__slotnames__"}.items() <= attributes.items()
    assert attributes.keys() <= vars(kind).keys()


def test_accelerating_again_or_deleting_the_model_ends_it():
    original = vars(Maker)["generate"]
    model = respool.accelerate(respool.accelerate(Maker(), device_explicit=True))
    with torch.device("meta"):
        assert model.generate(X) == ("meta", ["meta"])
    alive = weakref.ref(respool.accelerate(model, device_explicit=True))
    del model
    assert alive() is None and vars(Maker)["generate"] is original


def test_load_weights_with_a_budget_keeps_it(tmp_path):
    model = respool.accelerate(Maker(), device_explicit=True)
    respool.load_weights(model, save(Maker(), tmp_path / "model.safetensors"), "cpu", budget="1MB")
    with torch.device("meta"):
        assert model(X)[1].device.type == model.generate(X)[0] == "cpu"
    respool.restore(model)


def test_device_explicit_takes_a_bool():
    with pytest.raises(TypeError, match="device_explicit must be True or False, not 'cuda'"):
        respool.accelerate(Maker(), device_explicit="cuda")
