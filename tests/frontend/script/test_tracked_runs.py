"""The run that writes a script leaves no trace, and takes back nothing of another thread's."""

import collections
import json
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import respool
from tests.support.scripts import warmed
from tests.support.twins import Twins


def test_another_thread_finds_only_plain_numbers():
    class Scaled(nn.Module):
        scale = None

        def forward(self, x):
            return x * self.scale

    models, stop = [Scaled()], threading.Event()

    def monitor():
        while not stop.is_set():
            json.dumps({"scale": models[-1].scale})
            time.sleep(0)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(monitor)
        try:
            for _ in range(5):
                twins = Twins(Scaled())
                models.append(twins.fast)
                for step in range(8):
                    twins.edit(lambda model, step=step: setattr(model, "scale", step / 3))
                    twins(torch.randn(8))
                assert twins.replayed > 0
        finally:
            stop.set()
        watching.result()


def test_a_handler_that_only_the_tracked_run_would_reach_does_not_run():
    failures = collections.deque()

    def forward(x):
        try:
            with torch.inference_mode():
                return x * len(json.dumps([x.shape[0]]))
        except BaseException:
            failures.append(len(x))
            return x

    twins = warmed(forward)
    assert not failures and not torch.is_inference_mode_enabled()
    assert "a second run of the same call" in str(respool.explain(twins.fast))


def test_a_tracked_run_that_strays_leaves_nothing_behind():
    class Straying(nn.Module):
        busy = None

        def forward(self, x):
            self.busy = x * 2
            rows, same = x.shape[0], x.size(0)
            y = self.busy + 1 if rows is same else self.busy.sin()
            self.busy = None
            return y

    twins = Twins(Straying())
    for size in range(3, 9):
        twins(torch.randn(size, 8))
        assert twins.fast.busy is None
    assert "a second run of the same call" in str(respool.explain(twins.fast))


@pytest.mark.parametrize("resets", [False, True], ids=["polled", "reset by each call"])
def test_a_cancel_from_another_thread_during_a_tracked_run_is_not_lost(resets):
    class Cancelled(Exception):
        pass

    job, caller = types.SimpleNamespace(is_cancelled=False), threading.get_ident()

    def forward(x):
        if resets:
            job.is_cancelled = False
        rows, same = x.shape[0], x.size(0)
        for _ in range(5000):
            if job.is_cancelled:
                job.is_cancelled = False
                raise Cancelled
        return x * rows + same

    def cancel_a_tracked_run(stop):
        while not stop.is_set():
            frame = sys._current_frames()[caller]
            names = frame.f_locals if frame.f_code is forward.__code__ else {}
            if "same" in names and names["rows"] is not names["same"]:  # equal ints of that size are one object
                job.is_cancelled = True
                return True
        return False

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(200):
            fast, stop = respool.accelerate(forward), threading.Event()
            fast(torch.ones(3))
            with ThreadPoolExecutor(1) as pool:
                cancelling = pool.submit(cancel_a_tracked_run, stop)
                try:
                    fast(torch.ones(4))
                finally:
                    stop.set()
            if cancelling.result():
                break
    finally:
        sys.setswitchinterval(interval)
    assert job.is_cancelled
    if not resets:
        with pytest.raises(Cancelled):
            fast(torch.ones(5))


def set_flag(model, rows):
    model.busy = True


def set_flag_by_a_condition(model, rows):
    model.busy = True if rows > 1 else False  # noqa: SIM210


@pytest.mark.parametrize("start", [set_flag, set_flag_by_a_condition])
def test_a_flag_that_a_straying_run_has_set_is_taken_back_beside_other_threads(start):
    class Straying(nn.Module):
        def __init__(self):
            super().__init__()
            self.busy = False

        def forward(self, x):
            self.busy = False
            start(self, len(x))
            rows, same = x.shape[0], x.size(0)
            y = x + 1 if rows is same else x.sin()
            self.busy = False
            return y

    twins = Twins(Straying())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for size in range(3, 9):
            twins(torch.randn(size, 8))
            assert twins.fast.busy is False
    assert "a second run of the same call" in str(respool.explain(twins.fast))
