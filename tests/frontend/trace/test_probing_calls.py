"""A forward may ask on each call whether a package is installed, or read a table under a lock."""

import contextlib
import gc
import importlib.util
import sys
import threading
import types
import weakref

import pytest
import torch

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, follow

NAME = "a_package_that_is_not_installed"


def factor():
    return 2 if importlib.util.find_spec(NAME) is None else 3


def install(patch, folder):
    (folder / f"{NAME}.py").touch()
    patch.syspath_prepend(folder)


def put_among_modules(patch, folder):
    module = types.ModuleType(NAME)
    module.__spec__ = importlib.machinery.ModuleSpec(NAME, None)
    patch.setitem(sys.modules, NAME, module)


@pytest.mark.parametrize(("change", "mode"), [(install, "eager"), (put_among_modules, "steps")])
def test_a_package_that_appears_is_found(change, mode, monkeypatch, tmp_path):
    assert follow(factor, lambda: change(monkeypatch, tmp_path)) == ["steps", mode]


def test_a_folder_that_is_on_the_path_only_during_the_call(tmp_path):
    folder = str(tmp_path)

    def read():
        sys.path.append(folder)
        try:
            return factor()
        finally:
            sys.path.pop()

    assert follow(read, lambda: ((tmp_path / f"{NAME}.py").touch(), importlib.invalidate_caches())) == ["eager"] * 2


def test_the_question_leaves_sizes_free():
    twins = Twins(lambda x: (x * factor()).relu())
    for rows in range(2, 12):
        twins(torch.randn(rows, 3))
    assert twins.replayed >= 6


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock])
def test_a_lock_around_no_op_is_waited_for(make_lock):
    lock, table, weight = make_lock(), {"gain": 2}, torch.ones(4)

    def gain():
        with lock:
            return table["gain"]

    def forward(x):
        return (x.sin() * gain() * weight).relu()

    twins = Twins(forward)
    twins.settle(lambda: (torch.rand(4),))
    x, results = torch.rand(4), []
    caller = threading.Thread(target=lambda: results.append(torch.no_grad()(twins.fast)(x)))
    with lock:
        caller.start()
        caller.join(0.2)
        weight.fill_(5)
    caller.join()
    assert_same(results, [forward(x)])


def test_a_lock_does_not_outlive_its_model():
    holder = types.SimpleNamespace(lock=threading.Lock())

    def gain():
        with holder.lock:
            return 2

    twins = Twins(lambda x: x.sin() * gain())
    twins.settle(lambda: (torch.rand(4),))
    assert twins.replayed > 0
    lock = weakref.ref(holder.lock)
    twins = holder.lock = None
    gc.collect()
    assert lock() is None


LOCK = threading.Lock()


def around_an_op(x):
    with LOCK:
        return x.sin()


def around_a_call(x):
    with LOCK:
        y = around_nothing(x.sin)
        around_nothing(int)
    return y


def around_nothing(function):
    return function()


@contextlib.contextmanager
def held():
    with LOCK:
        yield


def through_a_generator(x):
    with held():
        return x.sin()


def through_a_stack(x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(LOCK)
        return x.sin()


@pytest.mark.parametrize("forward", [around_an_op, around_a_call, through_a_generator, through_a_stack])
def test_a_lock_around_an_op_runs_eager(forward):
    twins = Twins(forward)
    for _ in range(WARM_UP + 2):
        twins(torch.rand(4))
    assert twins.replayed == 0 and "it takes a lock" in str(respool.explain(twins.fast))
