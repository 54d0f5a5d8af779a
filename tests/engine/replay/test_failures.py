"""A failure reaches the caller as it would have, and leaves the model and the process usable."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings

import pytest
import torch
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary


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
def test_a_failure_of_the_python_at_each_stage(failure, stage, device):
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


def interrupt(call, delay):
    """Makes calls until an interrupt comes. Returns False if Python dropped it in a finalizer or a callback that is
    not respool's, as it would in any program. Any other loss fails, and names the place."""
    arrivals, drops = [], []

    def handler(number, frame):
        arrivals.append(traceback.extract_stack(frame))
        raise KeyboardInterrupt

    def on_unraisable(report):
        if report.exc_type is not KeyboardInterrupt:
            return old_hook(report)
        # The object is the finalizer or the callback, which Python 3.14 names in the message instead. There is none
        # when an audit hook's error is dropped.
        is_finalizer = report.object is not None or "ignored while" in (report.err_msg or "")
        files = [frame.filename for frame in traceback.extract_tb(report.exc_traceback)]
        is_foreign = is_finalizer and not any(f.startswith(respool.__path__[0]) for f in files)
        drops.append((is_foreign, f"{report.err_msg or 'Exception ignored in'} {report.object!r}"))

    old_handler = signal.signal(signal.SIGALRM, handler)
    old_hook, sys.unraisablehook = sys.unraisablehook, on_unraisable
    deadline = time.monotonic() + 5
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while not arrivals and time.monotonic() < deadline:
            call()
    except KeyboardInterrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, old_handler)
        sys.unraisablehook = old_hook
    assert arrivals, "the signal's handler never ran"
    is_foreign, report = drops[0] if drops else (False, "nothing was reported")
    assert is_foreign, f"an interrupt was lost ({report}). It arrived at:\n{''.join(arrivals[0].format()[-8:])}"
    return False


def test_ctrl_c_at_any_moment(device):
    x = torch.randn(4, 16, device=device)
    Twins(layers().to(device)).settle(lambda: (x,))
    gc.collect()
    kept = []
    for step in range(20):
        for _ in range(5):
            kept.append(twins := Twins(layers().to(device)))
            arrived = interrupt(lambda twins=twins: twins.fast(x), 2e-4 * 1.33**step)
            assert_no_hook_is_left()
            twins.settle(lambda: (x.normal_(),))
            if arrived:
                break
        assert arrived, "five interrupts in a row fell into finalizers"


def wait_for_the_signal(*_):
    time.sleep(5)


class SlowToFree:
    __del__ = wait_for_the_signal


def test_the_search_for_lost_interrupts_tells_finalizers_from_swallowers():
    def swallow():
        with contextlib.suppress(KeyboardInterrupt):
            wait_for_the_signal()

    assert interrupt(wait_for_the_signal, 0.05)
    assert not interrupt(SlowToFree, 0.05)
    with pytest.raises(AssertionError, match=r"(?s)was lost.*in swallow"):
        interrupt(swallow, 0.05)


# An audit hook cannot be removed. filelock adds one, and with it every download from the Hugging Face hub.
UNDER_AN_AUDIT_HOOK = """
import sys
import pytest
import torch
from tests.support.twins import Twins, summary

torch.set_grad_enabled(False)
errors = []

def hook(event, args):
    if event in ("sys.setprofile", "sys.settrace") and errors and (error := errors.pop(0)):
        raise error

sys.addaudithook(hook)
x = torch.randn(4)
for error in (KeyboardInterrupt, TimeoutError):
    for passes in range(4):  # each of two hooks is set, and set back
        twins = Twins(torch.nn.Linear(4, 4))
        errors[:] = [None] * passes + [error]
        with pytest.raises(error):
            twins.fast(x)
        twins.settle(lambda: (x.normal_(),))

calls = []
twins = Twins(lambda x: (calls.append(0), x * 2)[1])
errors[:] = [PermissionError] * 100
for _ in range(6):
    twins(x)
assert len(calls) == 12 and "audit hook" in summary(twins.fast)["regions"][0]["reason"]
"""


def test_ctrl_c_in_an_audit_hook_and_a_hook_that_forbids_tracing():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", UNDER_AN_AUDIT_HOOK]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr


@pytest.fixture
def errors(device):
    """Gives ATen's erfinv a kernel in Python, as newer torch does for some ops. It raises what is put in the list."""
    errors = []

    def kernel(x):
        if errors:
            raise errors.pop()
        return x + 1

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("erfinv", kernel, device.upper())
        yield errors


@pytest.mark.parametrize("stage", range(WARM_UP + 2))
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_ctrl_c_in_a_kernel_that_is_written_in_python(error, stage, errors, device):
    twins = Twins(lambda x: x.sin().erfinv() * 2)
    x = torch.randn(4, device=device)
    for _ in range(stage):
        twins(x)
    errors.append(error)
    with pytest.raises(error):
        twins.fast(x)
    assert_no_hook_is_left()
    twins.settle(lambda: (x.normal_(),))


def test_an_error_of_such_a_kernel_after_a_write_keeps_its_type(errors, device):
    total = torch.zeros(4, device=device)
    twins = Twins(lambda x: total.copy_(x).erfinv())
    twins.settle(lambda: (torch.randn(4, device=device),))
    errors += [LookupError("no such row")] * 2
    with pytest.raises(LookupError, match="no such row"):
        twins.fast(torch.randn(4, device=device))


@contextlib.contextmanager
def timeouts(number):
    def expire(*_):
        raise TimeoutError

    old = signal.signal(number, expire)
    try:
        yield
    finally:
        signal.signal(number, old)


def test_a_timeout_that_falls_into_such_a_kernel_is_not_taken_for_its_failure():
    signals = []

    def kernel(x):
        if signals:
            signal.raise_signal(signals.pop())
        return x + 1

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("erfinv", kernel, "CPU")
        twins = Twins(lambda x: x.sin().erfinv() * 2)
        twins.settle(lambda: (torch.randn(4),))
        signals.append(signal.SIGUSR1)
        with timeouts(signal.SIGUSR1), pytest.raises(TimeoutError):
            twins.fast(torch.randn(4))


def test_a_timeout_stops_a_replay_between_steps_and_leaves_its_state_whole():
    def forward(x, counts):
        counts[0] += 1
        for _ in range(100):
            x = (x @ x).tanh()
        counts[1] += 1
        return x

    fast, x, counts = respool.accelerate(forward), torch.randn(512, 512), torch.zeros(2)
    for _ in range(WARM_UP + 1):
        fast(x, counts)
    assert summary(fast)["replayed_calls"] == 1
    with timeouts(signal.SIGVTALRM), pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        fast(x, counts)
    assert counts.tolist() == [WARM_UP + 1] * 2


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs __buffer__")
def test_ctrl_c_while_a_buffer_is_read():
    errors = [KeyboardInterrupt]

    class Exported(bytearray):
        def __buffer__(self, flags):
            if errors:
                raise errors.pop()
            return super().__buffer__(flags)

    with pytest.raises(KeyboardInterrupt):
        respool.accelerate(lambda x, buffer: x * 2)(torch.randn(4), Exported(8))


def test_ctrl_c_while_a_result_is_read():
    class Key:
        def __hash__(self):
            if not torch.is_inference_mode_enabled():  # so not in the forward
                raise KeyboardInterrupt
            return 1

    def forward(x):
        y = x * 2
        with torch.inference_mode():
            return {Key(): y}

    fast = respool.accelerate(forward)
    fast(torch.randn(4))
    with pytest.raises(KeyboardInterrupt):
        fast(torch.randn(4))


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
    "masked_scatter": lambda t: torch.ones(2).masked_scatter(t.expand(2) < 0, t),
    "masked_fill": lambda t: torch.ones(1, dtype=torch.int8).masked_fill(t < 0, (t[0] - 1) * 1000),
    "searchsorted": lambda t: torch.searchsorted(t, t, sorter=1 - t.long()),
    "assert": lambda t: torch._assert_async(t > 0),
}


@pytest.mark.parametrize("op", RAISING_OPS)
def test_an_op_that_raises_during_replay_after_a_write(op):
    twins = Twins(Fragile())
    x, t = torch.randn(4, 16), torch.ones(1)
    fail = lambda: RAISING_OPS[op](t)  # noqa: E731
    calls = [lambda model, v=v: (t.fill_(v), model(x, fail))[1] for v in [1, 1, -1, 1, 1, 1, -1, 1]]
    expected = history(twins.plain, calls)
    assert [index for index, event in enumerate(expected) if isinstance(event[0], tuple)] == [2, 6]
    assert_same(history(twins.fast, calls), expected)
    assert twins.replayed >= 2


def test_an_error_that_the_forward_catches():
    def forward(x):
        try:
            return torch.linalg.cholesky(x * 2)
        except RuntimeError:
            return x + 1

    twins = Twins(forward)
    twins.settle(lambda: (torch.eye(2),))
    for sign in [-1] * 5 + [1] * 5:
        twins(torch.eye(2) * sign)


def empty_cache():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def forbid_new_memory():
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])


@pytest.mark.gpu
@pytest.mark.parametrize("stage", range(WARM_UP + 2))
def test_out_of_memory_at_each_stage(stage):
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
def test_out_of_memory_for_the_graph_alone():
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
