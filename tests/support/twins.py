"""Runs an accelerated model beside an untouched twin, and compares them bit for bit."""

import copy
import gc

import torch

import respool
from respool._loader.load import engine
from respool._model.entries import named_entries

# Calls of a kind before the first that replays: record, record again, verify.
WARM_UP = 3


def raw_bytes(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8)


def assert_same(actual, expected, path="result"):
    """The same types, structure, strides and bits, all the way down."""
    assert type(actual) is type(expected), path
    if isinstance(expected, torch.Tensor):
        describe = lambda t: (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_inference())  # noqa: E731
        assert describe(actual) == describe(expected), path
        assert torch.equal(raw_bytes(actual), raw_bytes(expected)), f"{path} has other bits"
        return
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
            assert_same(a, e, f"{path}[{index}]")
    elif isinstance(expected, type) or not hasattr(expected, "__dict__"):
        assert actual == expected or repr(actual) == repr(expected), path
        return
    if hasattr(expected, "__dict__"):
        assert_same(vars(actual), vars(expected), f"vars({path})")


def assert_same_but_for_nans(actual, expected, name):
    """Which NaN a fused kernel gives is not promised."""
    nans = expected.isnan()
    assert torch.equal(actual.isnan(), nans), f"{name} has its NaNs elsewhere"
    assert_same(actual[~nans], expected[~nans], name)


def summary(target):
    return respool.explain(target).to_dict()


def _regions(target):
    return [entry.describe() for _, entry in named_entries(target)]


def has_live_entry(module):
    """Whether its plans still exist anywhere, on the module or off it."""
    return any(type(each) is engine().Entry and each.module is module for each in gc.get_objects())


def continued_runs(target):
    """The runs of scripts that went on from where another had stopped."""
    return sum(script["continued_runs"] for region in _regions(target) for script in region["scripts"])


def steady_runs(target):
    """The runs of scripts in which a stretch that keeps its sizes has replayed."""
    return sum(script["steady_runs"] for region in _regions(target) for script in region["scripts"])


def plan_replays(target):
    return sum(plan["replays"] for plan in plans(target))


def plan_steps(target):
    return sum(plan["steps"] for plan in plans(target))


def plans(target):
    return [plan for region in _regions(target) for plan in region["plans"]]


def launches(target):
    """The ops of each launch of a fused kernel."""
    return [kernel["ops"] for kernel in summary(target)["kernels"] for _ in range(kernel["launches"])]


def fused_ops(target):
    return {op for kernel in summary(target)["kernels"] for op in kernel["ops"]}


def follow(read, change):
    """Compares with eager before and after a change of what a forward reads. Returns how it ran at the end of each."""

    def forward(x):
        return (x * read()).relu() + 1

    fast, modes, values = respool.accelerate(forward), [], []
    for prepare in (lambda: None, change):
        prepare()
        values.append(read())
        for x in torch.rand(WARM_UP + 3, 4).unbind():
            assert_same(fast(x.clone()), forward(x))
        modes.append(summary(fast)["regions"][0]["mode"])
    assert values[0] != values[1]
    return modes


class Twins:
    """`fast` is accelerated; `plain` is a copy made before that, or the same function."""

    def __init__(self, model, **options):
        self.plain = copy.deepcopy(model)
        self.fast = respool.accelerate(model, **options)

    def __call__(self, *args, **kwargs):
        """Calls both with the same arguments, which must not be changed. Returns the accelerated one's result."""
        actual = self.fast(*args, **kwargs)
        assert_same(actual, self.plain(*args, **kwargs))
        return actual

    def edit(self, change):
        change(self.plain)
        change(self.fast)

    @property
    def replayed(self):
        return summary(self.fast)["replayed_calls"]

    def settle(self, make_args, calls=WARM_UP + 2):
        """Makes calls on fresh arguments (a tuple or a dict), and asserts that the last one replayed whole."""
        for _ in range(calls):
            before = self.replayed
            args = make_args()
            result = self(**args) if isinstance(args, dict) else self(*args)
        assert self.replayed == before + 1, str(respool.explain(self.fast))
        return result
