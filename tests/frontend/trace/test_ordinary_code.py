"""Code that reads nothing unusual must replay, whatever it calls on the way."""

import contextlib
import copy
import cProfile
import inspect
import re
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2


def within(manager):
    def forward(x):
        with manager():
            return x * 2

    return forward


def catches(x):
    try:
        return {}["scale"]
    except KeyError:
        return x * 2


LINEAR = nn.Linear(8, 8)

# Each makes a function of one tensor, or a module.
ORDINARY = {
    "autograd function": lambda: lambda x: Double.apply(x),
    "compiler.disable": lambda: lambda x, inner=torch.compiler.disable(catches): inner(x),  # noqa: B008
    "record_function": lambda: within(lambda: torch.profiler.record_function("part")),
    "no_grad": lambda: within(torch.no_grad),
    "default device": lambda: within(lambda: torch.device("cpu")),
    "catch_warnings": lambda: within(warnings.catch_warnings),
    "exit stack": lambda: within(contextlib.ExitStack),
    "try": lambda: catches,
    "version check": lambda: lambda x: x * (torch.__version__ >= "2.0"),
    "mode checks": lambda: lambda x: x + torch.compiler.is_compiling() + torch.jit.is_tracing(),
    "numpy arithmetic": lambda: lambda x: x * np.sqrt(2) * np.prod(x.shape) * np.pi,
    "signature": lambda: lambda x: x * len(inspect.signature(LINEAR.forward).parameters),
    "deepcopy": lambda: lambda x: x * copy.deepcopy({"scales": [2]})["scales"][0],
    "regular expression": lambda: lambda x: x * len(re.sub("a", "bb", "aa")),
    "first parameter": lambda: lambda x: x * torch.finfo(next(LINEAR.parameters()).dtype).eps,
    "distribution": lambda: lambda x: torch.distributions.Normal(x, 1).log_prob(x),
    "torch.ops": lambda: lambda x: torch.ops.aten.mul(x, 2),
    "fft": lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    "named results": lambda: lambda x: x.max(-1),
    "functional_call": lambda: lambda x: torch.func.functional_call(LINEAR, {"bias": x[0, 0]}, (x,)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(),
    "lstm": lambda: nn.LSTM(8, 8),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("code", ORDINARY)
def test_ordinary_code_replays(code):
    Twins(ORDINARY[code]()).settle(lambda: (torch.randn(1, 4, 8),), calls=WARM_UP + 4)


def test_a_new_callback_at_the_address_of_an_old_one():
    twins = Twins(lambda x, callback: callback(x) + 1)
    for scale in [2] * 6 + [3] * 6:
        twins(torch.randn(4), lambda y, scale=scale: y * scale)
    twins(torch.randn(4), lambda y, scale=3: y / scale)
    # The allocator decides whether an address comes again.
    assert twins.replayed > 0 or "changing" in summary(twins.fast)["regions"][0]["reason"]


def test_a_new_number_at_the_address_of_an_old_one():
    scales = [None]
    twins = Twins(lambda x: x * scales[0] + 1)
    x = torch.randn(4)
    for text in ["2"] * 8 + ["3"] * 8:
        scales[0] = None
        scales[0] = float(text)
        twins(x)
    assert twins.replayed >= 2 * (8 - WARM_UP)


def test_a_store_that_the_interpreter_has_specialised():
    class Config:
        scale = 1.0

    def store(value):
        config.scale = value

    config = Config()
    twins = Twins(lambda x: x * config.scale + 1)
    for scale in (2.0, 3.0, 4.0):
        for _ in range(1000):
            store(scale)
        twins.settle(lambda: (torch.randn(4),))


def test_a_change_that_is_followed_by_many_others():
    options, noise = {"scale": 2.0}, {"value": 0}
    twins = Twins(lambda x: x * options["scale"] + noise["value"])
    twins.settle(lambda: (torch.randn(4),))
    options["scale"] = 3.0
    for value in range(100_000, -1, -1):
        noise["value"] = value
    twins.settle(lambda: (torch.randn(4),))


def test_a_function_mode_and_a_subclass_that_count():
    seen = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append("mode")
            return function(*args, **(kwargs or {}))

    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append("subclass")
            return function(args[0].as_subclass(torch.Tensor), *args[1:])

    twins = Twins(lambda x: x * 2 + 1)
    x = torch.randn(4)
    twins.settle(lambda: (x,))
    for _ in range(6):
        with Counting():
            twins.fast(x)
        twins.fast(x.as_subclass(Counted))
    assert seen == ["mode", "mode", "subclass"] * 6


def test_the_callers_profiler_stays_installed():
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    with cProfile.Profile():
        twins.settle(lambda: (torch.randn(4),))
    profiler = lambda *_: None  # noqa: E731
    sys.setprofile(profiler)
    try:
        twins.settle(lambda: (torch.randn(2, 4),))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_a_module_that_calls_itself():
    class Recursive(nn.Linear):
        def forward(self, x, depth):
            return self(super().forward(x).relu(), depth - 1) if depth else x

    twins = Twins(Recursive(4, 4))
    for depth in (3, 2):
        twins.settle(lambda depth=depth: (torch.randn(4), depth))


def test_whether_an_argument_is_a_leaf():
    forward = lambda x: x * (2 if x.grad_fn is None else 3) + 1  # noqa: E731
    fast = respool.accelerate(forward)
    with torch.enable_grad():
        leaf = torch.ones(4, requires_grad=True)
        derived = leaf * 1
    for x in [leaf] * 5 + [derived] * 5:
        assert_same(fast(x), forward(x))
    assert summary(fast)["replayed_calls"] > 0


def test_a_matmul_may_ignore_an_empty_tensor(device):
    def scores(query, key):
        unused = torch.empty(2, 4, 4, device=device)
        return torch.baddbmm(unused, query, key.mT, beta=0, alpha=0.5).softmax(-1) * 2

    Twins(scores).settle(lambda: (torch.randn(2, 4, 8, device=device), torch.randn(2, 4, 8, device=device)))
