"""Locks, other threads, forks, the garbage collector and debuggers, while a model warms up and replays."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import respool
from tests.support.processes import in_child
from tests.support.twins import WARM_UP, Twins, assert_same, summary


@contextlib.contextmanager
def by_methods(lock):
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Locking(nn.Module):
    def __init__(self, hold):
        super().__init__()
        self.hold, self.body = hold, nn.Sequential(*[nn.Linear(64, 64), nn.Tanh()] * 8)
        self.register_buffer("scratch", torch.zeros(64, 64))

    def forward(self, x):
        with self.hold():
            return self.body(self.scratch.copy_(x)) + self.scratch


@pytest.mark.parametrize("hold", [lambda lock: lock, by_methods], ids=["with", "methods"])
@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition, threading.Semaphore])
def test_a_lock_is_taken_and_what_it_guards_replays(make, hold):
    lock, inputs = make(), torch.randn(4, 64, 64).unbind()
    model = Locking(lambda: hold(lock))
    expected = [model(x) for x in inputs]
    respool.accelerate(model)
    for _ in range(10):
        model(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(torch.no_grad()(lambda x: model(x)), inputs * 10)), expected * 10)
    regions = {region["module"]: region for region in summary(model)["regions"]}
    assert "it takes a lock" in regions[""]["reason"]
    assert regions["body"]["mode"] == "steps"


@pytest.fixture
def between_ops():
    """A list of functions that run inside ATen's erfinv, as another thread could at that moment."""
    functions = []

    def kernel(x):
        for function in functions:
            function()
        return x + 1

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("erfinv", kernel, "CPU")
        yield functions


@pytest.mark.filterwarnings("ignore")
def test_verification_writes_and_draws_nothing_that_others_see(between_ops):
    def states(forward):
        torch.manual_seed(1)
        total, seen = torch.zeros(4), []
        between_ops[:] = [lambda: seen.append((total.tolist(), torch.get_rng_state().tolist()))]
        for _ in range(WARM_UP + 1):
            forward(total)
        return seen

    def forward(total):
        return total.add_(torch.rand(4)).erfinv()

    fast = respool.accelerate(forward)
    ours, eager = states(fast), states(forward)
    # The dry run comes before the third call's Python, and finds all as the second call has left it.
    assert ours == [*eager[:2], eager[1], *eager[2:]]
    assert summary(fast)["replayed_calls"] == 1


ROW_WRITES = {
    "index": lambda state, row: state.index_fill_(0, row.nonzero()[0], 1),
    "mask as an index": lambda state, row: state.index_put_((row,), torch.ones(())),
    "mask": lambda state, row: state.masked_fill_(row[:, None], 1),
    "mask beside ops that fuse": lambda state, row: state.masked_fill_(~~row[:, None], 1),
    "many that overlap": lambda state, row: [state[0, start:].fill_(1) for start in (3, 2, 1, 0)] + [state[:1].mul_(1)],
}


@pytest.mark.parametrize("by_script", [False, True])
@pytest.mark.parametrize("through_numpy", [False, True])
def test_what_a_signals_handler_writes_before_it_raises_stays(by_script, through_numpy):
    def forward(state, x):
        state.add_(1)
        for _ in range(200):
            x = x @ x.mT @ x / 1e9
        return x

    def handler(number, frame):
        (array if through_numpy else state)[:] = 100
        raise KeyboardInterrupt

    fast, state = respool.accelerate(forward), torch.zeros(4)
    array = state.numpy() if through_numpy else None
    sizes = itertools.count(200) if by_script else itertools.repeat(200)
    for _ in range(WARM_UP + 1):
        fast(state, torch.ones(next(sizes), 200))
    assert summary(fast)["replayed_calls"] > 0
    old_handler = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            while True:
                fast(state, torch.ones(next(sizes), 200))
    finally:
        signal.signal(signal.SIGALRM, old_handler)
    assert state.tolist() == [100] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", ROW_WRITES)
def test_an_undone_replay_leaves_the_rows_that_another_thread_wrote(write, between_ops):
    def forward(state, row, x):
        ROW_WRITES[write](state, row)
        return x * 2 if x.erfinv().sum() > 0 else x * 3

    fast, state, row = respool.accelerate(forward), torch.zeros(2, 4), torch.tensor([True, False])
    for _ in range(WARM_UP + 1):
        fast(state, row, torch.ones(4))
    assert summary(fast)["replayed_calls"] == 1
    between_ops.append(lambda: (state.numpy()[1].fill(7), between_ops.clear()))
    fast(state, row, torch.full((4,), -5.0))
    assert state.tolist() == [[1] * 4, [7] * 4]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stage", range(WARM_UP + 2))
def test_a_fork_while_another_thread_is_in_a_call(stage, between_ops):
    twins = Twins(lambda x: x.sin().erfinv() * 2)
    for _ in range(stage):
        twins(torch.randn(4))
    inside, forked, callbacks = threading.Event(), threading.Event(), list(gc.callbacks)
    between_ops.append(lambda: (inside.set(), forked.wait()))
    thread = threading.Thread(target=torch.no_grad()(lambda: twins.fast(torch.randn(4))))
    thread.start()
    inside.wait()

    def carry_on():
        between_ops.clear()
        assert gc.isenabled() and gc.callbacks == callbacks and type(sys.modules) is dict
        twins.settle(lambda: (torch.randn(4),))

    try:
        in_child(carry_on)
    finally:
        forked.set()
        thread.join()


def test_a_child_can_use_threads_where_eager_had_started_none():
    def parent():
        Twins(lambda x: (x * 2 + 1).relu() / 3).settle(lambda: (torch.randn(4, 8),))
        in_child(lambda: torch.ones(1 << 20).exp().sum(), seconds=30)

    # A thread that has used OpenMP cannot use it again after a fork, so this needs a new one.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(parent)).result()


class Litter:
    """Garbage whose finalizer calls an op and a clock."""

    def __init__(self, finalized):
        self.cycle, self.finalized = self, finalized

    def __del__(self):
        os.write(self.finalized, bytes([int(torch.ones(1).sum())]))


def test_finalizers_that_run_during_a_recording_are_not_the_models():
    reader, writer = os.pipe()
    twins = Twins(lambda x: [[[] for _ in range(5000)], x * 2 + 1][1])
    twins.settle(lambda: (Litter(writer), (torch.randn(4),))[1], calls=WARM_UP + 1)
    assert len(os.read(reader, 16)) >= WARM_UP
    gc.collect()
    os.close(reader)
    os.close(writer)


def test_a_forward_that_switches_the_collector_off_leaves_it_off():
    try:
        respool.accelerate(lambda x: (gc.disable(), x * 2)[1])(torch.ones(4))
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_the_guards_run_no_python_of_the_models():
    class Key:
        def __hash__(self):
            hashed.append(self)
            return 1

    hashed, table = [], OrderedDict()
    table.update({Key(): 2, Key(): 3})
    twins = Twins(lambda x: x * len(table) + 1)
    hashed.clear()
    twins.settle(lambda: (torch.randn(4),))
    assert not hashed


@pytest.mark.gpu
def test_another_thread_synchronizes_the_device_during_captures():
    done = threading.Event()

    def synchronize():
        while not done.wait(0.0005):
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronize)
        try:
            for _ in range(4):
                twins = Twins(nn.Sequential(*[nn.Linear(16, 16), nn.Tanh()] * 50).cuda())
                twins.settle(lambda: (torch.randn(4, 16, device="cuda"),))
                assert summary(twins.fast)["regions"][0]["mode"] == "graph"
        finally:
            done.set()
        other.result()


def double(x):
    return x * 2 + 1


@contextlib.contextmanager
def traced(hits):
    sys.settrace(lambda frame, *_: hits.append(1) if frame.f_code is double.__code__ else None)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def monitored(hits):
    if sys.version_info < (3, 12):
        pytest.skip("needs sys.monitoring")
    tool, start = sys.monitoring.DEBUGGER_ID, sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(tool, "test")
    sys.monitoring.register_callback(tool, start, lambda *_: hits.append(1))
    sys.monitoring.set_local_events(tool, double.__code__, start)
    try:
        yield
    finally:
        sys.monitoring.set_local_events(tool, double.__code__, 0)
        sys.monitoring.free_tool_id(tool)


@pytest.mark.parametrize("attach", [traced, monitored])
def test_a_debugger_sees_every_call_and_replays_resume_without_it(attach):
    twins, hits = Twins(double), []
    twins.settle(lambda: (torch.randn(4),))
    with attach(hits):
        for _ in range(5):
            twins.fast(torch.randn(4))
    assert len(hits) == 5 and "debugger" in str(respool.explain(twins.fast))
    twins.settle(lambda: (torch.randn(4),), calls=1)


def test_a_debugger_that_the_forward_starts_stays_attached():
    def debugger(*_):
        pass

    try:
        respool.accelerate(lambda x: (sys.settrace(debugger), x * 2)[1])(torch.ones(4))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
