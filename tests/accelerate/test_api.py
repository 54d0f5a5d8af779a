"""accelerate, explain, restore and register_key, as a user meets them."""

import gc
import inspect
import json
import pickle
import re
import types

import pytest
import torch
from torch import nn

import respool
from respool._loader.load import EngineUnavailable
from tests.support.twins import WARM_UP, Twins, assert_same, summary


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x, scale=2.0):
        return self.body(x) * scale + 1

    def decode(self, x):
        return self.body(x) - 1


class Counting(Net):
    calls = ""

    def forward(self, x):
        self.calls += "I"
        return self.body(x)


COUNTING_LINE = Counting.forward.__code__.co_firstlineno + 1


def shifted(x, *, by=1):
    """Doubles and shifts."""
    return x * 2 + by


def make_args():
    return (torch.randn(2, 4),)


def call(model, times):
    for _ in range(times):
        model(*make_args())


def modes(target):
    return {region["module"]: region["mode"] for region in summary(target)["regions"]}


@pytest.mark.parametrize("value", ["best", "Exact", None, 3, ["exact"]])
@pytest.mark.parametrize(
    ("option", "accepted"), [("precision", "'exact', 'strict', 'fast'"), ("fallback", "'eager', 'error'")]
)
def test_a_bad_option_is_named_with_what_is_accepted(option, accepted, value):
    model = Net()
    with pytest.raises(ValueError) as caught:
        respool.accelerate(model, **{option: value})
    assert all(part in str(caught.value) for part in (option, accepted, repr(value)))
    assert "not accelerated" in str(respool.explain(model))


@pytest.mark.parametrize(
    ("target", "name"), [(None, "None"), ("gpt2", "'gpt2'"), (Net, "the class Net"), ([Net()], "list")]
)
def test_a_bad_target_is_named_with_what_is_accepted(target, name):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, a pipeline or a function") as caught:
        respool.accelerate(target)
    assert name in str(caught.value)


@pytest.mark.parametrize("function", [respool.explain, respool.restore, respool.register_key])
def test_the_other_functions_name_a_bad_argument(function):
    with pytest.raises(TypeError, match=rf"respool\.{function.__name__} takes .*, not 'gpt2'"):
        function("gpt2")


@pytest.mark.parametrize("precision", ["exact", "strict", "fast"])
def test_a_module_is_changed_in_place_and_replays_from_the_fourth_call(precision):
    model = Net()
    twins = Twins(model, precision=precision)
    assert twins.fast is model
    assert [(twins(*make_args()), twins.replayed)[1] for _ in range(5)] == [0, 0, 0, 1, 2]


@pytest.mark.parametrize("stage", range(WARM_UP + 2))
def test_an_exception_reaches_the_caller_unchanged(stage):
    class Invalid(Exception):
        pass

    def forward(x):
        if x.isnan().any():
            raise Invalid("not a number", x)
        return x * 2 + 1

    twins = Twins(forward)
    call(twins, stage)
    bad = torch.full((2, 4), float("nan"))
    with pytest.raises(Invalid) as caught:
        twins.fast(bad)
    assert caught.value.args[1] is bad
    assert caught.value.__context__ is None
    assert caught.traceback[-1].name == "forward"
    twins.settle(make_args)


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((torch.ones(3),), {}), ((torch.ones(4),), {"size": 1})])
def test_a_wrong_call_raises_what_eager_raises(args, kwargs):
    twins = Twins(Net())
    twins.settle(make_args)
    errors = []
    for model in (twins.fast, twins.plain):
        with pytest.raises((TypeError, RuntimeError)) as caught:
            model(*args, **kwargs)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    twins.settle(make_args, calls=1)


def test_a_function_keeps_its_name_and_signature():
    twins = Twins(shifted)
    twins.settle(lambda: dict(x=torch.randn(4), by=3))
    assert (twins.fast.__name__, twins.fast.__doc__) == ("shifted", shifted.__doc__)
    assert inspect.signature(twins.fast) == inspect.signature(shifted)
    assert_same(pickle.loads(pickle.dumps(twins.fast))(torch.ones(4)), shifted(torch.ones(4)))
    assert respool.restore(twins.fast) is shifted
    twins(torch.randn(4))


@pytest.fixture
def no_dead_models():
    """Freeing an accelerated Net changes the wrapper of `decode` in its class, which can cost a recording."""
    gc.collect()


@pytest.mark.usefixtures("no_dead_models")
def test_a_bound_method():
    model = Net()
    decode = respool.accelerate(model.decode)
    for _ in range(WARM_UP + 2):
        args = make_args()
        assert_same(decode(*args), model.decode(*args))
    assert summary(decode)["replayed_calls"] == 2


@pytest.mark.usefixtures("no_dead_models")
def test_a_decorated_method_tells_its_instances_apart():
    class Decorated(Net):
        decode = respool.accelerate(Net.decode)

    models = [Decorated(), Decorated()]
    replayed = []
    for model in models * (2 * WARM_UP + 2):
        args = make_args()
        assert_same(model.decode(*args), Net.decode(model, *args))
        replayed.append(summary(Decorated.decode)["replayed_calls"])
    assert replayed[-1] == replayed[-5] + 4
    assert summary(models[0].decode)["replayed_calls"] == replayed[-1]


@pytest.mark.parametrize(("method", "region"), [("forward", "body"), ("decode", "decode()")])
def test_what_replays_when_a_method_is_called_directly(method, region):
    twins = Twins(Net())
    for _ in range(WARM_UP + 1):
        args = make_args()
        assert_same(getattr(twins.fast, method)(*args), getattr(twins.plain, method)(*args))
    assert modes(twins.fast) == {region: "steps"}


def test_an_accelerated_function_around_an_accelerated_module():
    twins = Twins(Net())
    twins.settle(make_args)
    outer = respool.accelerate(lambda x: twins.fast(x) - 1)
    for _ in range(WARM_UP + 3):
        args = make_args()
        assert_same(outer(*args), twins.plain(*args) - 1)
    assert modes(outer) == {"": "steps"}, str(respool.explain(outer))


def test_a_pipeline_is_accelerated_module_by_module():
    pipeline = types.SimpleNamespace(components={"unet": Net(), "vae": Net(), "scheduler": object(), "safety": None})
    assert respool.accelerate(pipeline) is pipeline
    call(pipeline.components["unet"], WARM_UP + 1)
    call(pipeline.components["vae"], 1)
    assert modes(pipeline) == {"unet": "steps", "vae": "warming"}
    assert respool.restore(pipeline) is pipeline
    assert modes(pipeline) == {}


@pytest.mark.parametrize("times", [1, 2])
def test_restore_leaves_no_trace(times):
    twins = Twins(Net())
    for _ in range(times - 1):
        twins.settle(make_args)
        assert respool.accelerate(twins.fast) is twins.fast
    twins.settle(make_args)
    for _ in range(2):
        assert respool.restore(twins.fast) is twins.fast
    assert_same(twins.fast, twins.plain)
    twins(*make_args())
    assert str(respool.explain(twins.fast)) == "respool: Net is not accelerated."


def test_accelerating_a_function_twice_wraps_it_once():
    assert respool.restore(respool.accelerate(respool.accelerate(shifted))) is shifted


def test_restore_from_inside_a_call():
    for stage in range(WARM_UP + 1):
        twins = Twins(Net())
        call(twins, stage)
        twins.fast.body.register_forward_pre_hook(lambda *_, model=twins.fast: respool.restore(model) and None)
        call(twins, 2)
        assert modes(twins.fast) == {}


@pytest.mark.parametrize(("value", "replayed"), [("1", 0), ("0", 1), ("", 1)])
def test_respool_disable(value, replayed, monkeypatch):
    monkeypatch.setenv("RESPOOL_DISABLE", value)
    twins = Twins(Net())
    call(twins, WARM_UP + 1)
    assert twins.replayed == replayed
    assert (respool.accelerate(shifted) is shifted) == (not replayed)


def test_a_registered_key_selects_among_plans():
    twins, version = Twins(Net()), ["a"]
    twins.settle(make_args)
    key = lambda: {"version": version[0]}  # noqa: E731
    assert respool.register_key(key) is key
    counts = []
    for version[0] in "aaaabbbbab":
        twins(*make_args())
        counts.append(twins.replayed - 2)
    assert counts == [0, 0, 0, 1, 1, 1, 1, 2, 3, 4]


def test_an_error_of_a_registered_key_reaches_the_caller():
    model = respool.accelerate(Net())
    respool.register_key(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call(model, 1)


def test_a_registered_key_that_needs_arguments_is_rejected_at_once():
    with pytest.raises(TypeError, match="without arguments"):
        respool.register_key(lambda model: model.training)


def test_fallback_error_raises_with_the_words_of_explain():
    lenient, strict = respool.accelerate(Counting()), respool.accelerate(Counting(), fallback="error")
    call(lenient, 10)
    with pytest.raises(respool.FallbackError) as caught:
        call(strict, 10)
    assert str(caught.value) in str(respool.explain(lenient)).splitlines()
    assert f"Counting runs eager: it changes self.calls (test_api.py:{COUNTING_LINE}). Do that" in str(caught.value)
    with pytest.raises(respool.FallbackError):
        call(strict, 10)


def test_fallback_error_allows_warm_up_and_a_few_shapes():
    twins = Twins(Net(), fallback="error")
    for rows in (1, 2, 3):
        twins.settle(lambda rows=rows: (torch.randn(rows, 4),))


def test_fallback_error_with_gradients_on():
    model = respool.accelerate(Net(), fallback="error")
    with torch.enable_grad(), pytest.raises(respool.FallbackError, match=r"gradients are on.*torch\.no_grad\(\)"):
        call(model, 1)
    call(model, WARM_UP + 1)
    assert modes(model) == {"": "steps"}


def test_explain_at_each_stage():
    model = respool.accelerate(Net())
    assert str(respool.explain(model)) == "respool: Net has not been called yet."
    call(model, 1)
    assert "Net is warming up" in str(respool.explain(model))
    call(model, WARM_UP + 1)
    headline, gain = str(respool.explain(model)).splitlines()
    assert headline == "respool: Net replayed 2 of 5 calls whole, and 100% of the ops of the last one."
    assert re.fullmatch(r"respool: Net replays step by step: \d+ ops in \d+ steps?, .* where eager took .*s\.", gain)


def test_explain_of_a_model_whose_children_replay():
    model = respool.accelerate(Counting())
    call(model, 10)
    account = summary(model)
    assert modes(model) == {"": "eager", "body": "steps"}
    assert (account["calls"], account["replayed_calls"], account["replayed_op_share"]) == (10, 0, 1)
    assert account["regions"][0]["where"] == f"{__file__}:{COUNTING_LINE}"
    assert "1 submodule replays" in str(respool.explain(model))


def test_the_keys_of_to_dict():
    model = respool.accelerate(Net())
    call(model, WARM_UP + 2)
    account = summary(model)
    assert json.loads(json.dumps(account)) == account
    assert [account[key] for key in ("calls", "replayed_calls", "replayed_op_share", "plans")] == [5, 2, 1, 1]
    assert account["regions"][0].keys() >= {"module", "mode", "reason", "where"}
    assert account["kernels"][0].keys() >= {"name", "family", "precision", "ops"}
    assert account["memory"].keys() >= {"device_peak_bytes", "resident_bytes", "streamed_bytes", "pinned_bytes"}
    assert account["memory"]["resident_bytes"] == sum(weight.nbytes for weight in model.parameters())


@pytest.fixture
def no_engine(monkeypatch):
    def engine():
        raise EngineUnavailable("no C++ compiler was found")

    monkeypatch.setattr("respool._accelerate.api.engine", engine)


@pytest.mark.usefixtures("no_engine")
@pytest.mark.parametrize("make", [Net, lambda: shifted])
def test_without_an_engine_it_warns_and_runs_eager(make):
    with pytest.warns(RuntimeWarning, match=r"runs eager: no C\+\+ compiler") as warned:
        twins = Twins(make())
    assert warned[0].filename == inspect.getfile(Twins)
    call(twins, WARM_UP + 1)
    assert modes(twins.fast) == {"": "eager"}
    assert "no C++ compiler" in str(respool.explain(twins.fast))
    assert "not accelerated" in str(respool.explain(respool.restore(twins.fast)))


@pytest.mark.usefixtures("no_engine")
def test_without_an_engine_fallback_error_raises():
    with pytest.raises(respool.FallbackError, match=r"no C\+\+ compiler"):
        respool.accelerate(Net(), fallback="error")
