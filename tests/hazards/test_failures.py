"""R18: a failure reaches the caller as it would have, and leaves the model and the process usable."""

import gc
import signal
import sys
import time

import pytest
import torch
from torch import nn

import respool
from twins import WARM_UP, Twins, assert_same, summary


def layers(width=16, depth=8):
    return nn.Sequential(*[part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())])


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = layers()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x, fail=None):
        self.total += self.body(x).sum(0) + torch.rand_like(self.total)
        if fail:
            fail()
        return self.body(x) + self.total


def history(model, calls):
    """What each call gave or raised, and the state that it left."""
    torch.manual_seed(1)
    events = []
    for call in calls:
        try:
            result = call(model)
        except (Exception, KeyboardInterrupt) as error:
            result = type(error), str(error).splitlines()[:1]
        events.append((result, model.total.clone(), torch.rand(2, device=model.total.device)))
    return events


def assert_no_hook_is_left():
    assert sys.getprofile() is None
    assert gc.isenabled()
    assert not torch._C._dispatch_tls_local_include_set().has(torch._C._parse_dispatch_key("Fake"))


@pytest.mark.parametrize("stage", range(WARM_UP + 2))
@pytest.mark.parametrize("failure", ["exception", "ctrl-c"])
def test_r18_a_failure_of_the_python_at_each_stage(failure, stage, device):
    twins = Twins(Fragile().to(device))
    x, armed = torch.randn(4, 16, device=device), [False]

    def fail():
        if armed[0] and failure == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        if armed[0]:
            raise ValueError("out of range")

    def call(model, fails=False):
        armed[0] = fails
        return model(x, fail)

    calls = [call] * stage + [lambda model: call(model, True)] + [call] * 6
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_same(history(twins.fast, calls), history(twins.plain, calls))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_no_hook_is_left()
    assert twins.replayed >= 2


def test_r18_ctrl_c_at_any_moment(device):
    x = torch.randn(4, 16, device=device)
    Twins(layers().to(device)).settle(lambda: (x,))
    gc.collect()  # Python drops an interrupt that arrives in a finalizer
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    kept = []
    try:
        for step in range(20):
            kept.append(twins := Twins(layers().to(device)))
            deadline = time.monotonic() + 5
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 2e-4 * 1.33**step)
                while time.monotonic() < deadline:
                    twins.fast(x)
            assert_no_hook_is_left()
            twins.settle(lambda: (x.normal_(),))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


# Each raises for a `t` of -1 and accepts one of 1.
RAISING_OPS = {
    "index": lambda t: torch.ones(2)[t.long() * 2 - 1],
    "embedding": lambda t: torch.embedding(torch.ones(2, 2), t.long()),
    "divide": lambda t: torch.ones(1, dtype=torch.long) // (t.long() + 1),
    "divide in place": lambda t: torch.ones(1, dtype=torch.long).floor_divide_(t.long() + 1),
    "remainder in place": lambda t: torch.ones(1, dtype=torch.long).remainder_(t.long() + 1),
    "cholesky": lambda t: torch.linalg.cholesky(t[None]),
    "cholesky_inverse": lambda t: torch.cholesky_inverse(t[None] + 1),
    "bernoulli": lambda t: torch.bernoulli(t),
    "poisson": lambda t: torch.poisson(t),
    "normal": lambda t: torch.normal(t, t),
    "histc": lambda t: torch.histc(1 / (t + 1)),
    "assert": lambda t: torch._assert_async(t > 0),
}


@pytest.mark.parametrize("op", RAISING_OPS)
def test_r18_an_op_that_raises_during_replay_after_a_write(op):
    twins = Twins(Fragile())
    x, t = torch.randn(4, 16), torch.ones(1)
    fail = lambda: RAISING_OPS[op](t)  # noqa: E731
    calls = [lambda model, v=v: (t.fill_(v), model(x, fail))[1] for v in [1, 1, -1, 1, 1, 1, -1, 1]]
    expected = history(twins.plain, calls)
    assert [index for index, event in enumerate(expected) if isinstance(event[0], tuple)] == [2, 6]
    assert_same(history(twins.fast, calls), expected)
    assert twins.replayed >= 2


def test_r18_an_error_that_the_forward_catches():
    def forward(x):
        try:
            return torch.linalg.cholesky(x * 2)
        except RuntimeError:
            return x + 1

    twins = Twins(forward)
    for sign in [1] * 5 + [-1] * 5 + [1] * 5:
        twins(torch.eye(2) * sign)


def empty_cache():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def forbid_new_memory():
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])


@pytest.mark.gpu
@pytest.mark.parametrize("stage", range(WARM_UP + 2))
def test_r18_out_of_memory_at_each_stage(stage):
    twins = Twins(nn.Sequential(nn.Linear(16, 16), *[nn.Softmax(-1), nn.Tanh()] * 6).cuda())
    x = torch.randn(1 << 19, 16, device="cuda")  # each activation takes 32 MiB
    expected = twins.plain(x)
    for _ in range(stage):
        twins.fast(x)
    empty_cache()
    forbid_new_memory()
    ballast = []
    try:
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty_like(x))
        with pytest.raises(torch.OutOfMemoryError):
            twins.fast(x)
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_no_hook_is_left()
    for _ in range(WARM_UP + 2):
        same = torch.equal(twins.fast(x), expected)
        assert same
    assert summary(twins.fast)["regions"][0]["mode"] in ("steps", "graph"), str(respool.explain(twins.fast))


@pytest.mark.gpu
def test_r18_out_of_memory_for_the_graph_alone():
    twins = Twins(layers().cuda())
    x = torch.randn(4, 16, device="cuda")
    for _ in range(WARM_UP):
        twins(x)
    empty_cache()
    # Eager finds room between these, which keep their segments reserved. A new pool finds none.
    fences = [torch.empty(1 << 19, dtype=torch.uint8, device="cuda") for _ in range(16)][::2]
    forbid_new_memory()
    try:
        twins.settle(lambda: (x.normal_(),), calls=2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    del fences
    other = Twins(layers().cuda())
    other.settle(lambda: (x.normal_(),))
    assert summary(other.fast)["regions"][0]["mode"] == "graph", str(respool.explain(other.fast))
