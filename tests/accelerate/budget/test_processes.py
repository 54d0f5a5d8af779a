"""A model under a budget among other threads and processes."""

import multiprocessing
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import respool
from respool._accelerate import budget
from tests.support.budgets import WIDTH, Stack, assert_streams, budgeted, memory, rows, share_of, stack
from tests.support.checkpoints import assert_same_model, save
from tests.support.twins import Twins, assert_same

pytestmark = [pytest.mark.filterwarnings("ignore:.*use of fork"), pytest.mark.usefixtures("either_way")]

PATIENCE = 120  # seconds
LIBRARY = torch.library.Library("budget_processes", "DEF")
LIBRARY.define("pause(Tensor weight) -> Tensor")


def run_in_child(work, *args, method="fork"):
    def forked():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        work(*args)

    context = multiprocessing.get_context(method)
    child = context.Process(target=forked) if method == "fork" else context.Process(target=work, args=args)
    child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def halve(*weights):
    for weight in weights:
        weight.detach().mul_(0.5)
    if weights[0].is_cuda:
        torch.cuda.synchronize()


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_process_edits_weights_in_shared_memory(when):
    twins = Twins(stack("cpu"))
    shared = twins.fast.blocks[:3]
    if when == "before":
        shared.share_memory()
    respool.accelerate(twins.fast, budget=share_of(twins.plain, 0.5, "cpu"), device="cpu")
    twins.settle(lambda: (rows("cpu"),))
    twins.edit(lambda model: halve(*model.parameters()))
    if when == "after":
        shared.share_memory()
    for _ in range(2):
        twins.settle(lambda: (rows("cpu"),), calls=8)
        run_in_child(halve, *shared.parameters())
        halve(*twins.plain.blocks[:3].parameters())
    twins(rows("cpu"))
    assert all(weight.is_shared() for weight in shared.parameters())
    assert_streams(twins.fast)


def test_a_weight_that_is_sent_to_another_process_is_shared_with_it(device):
    twins = budgeted(stack(device), device)
    twins.settle(lambda: (rows(device),))
    run_in_child(halve, twins.fast.blocks[5].up.weight, method="spawn")
    halve(twins.plain.blocks[5].up.weight)
    twins.settle(lambda: (rows(device),), calls=8)
    assert memory(twins.fast)["streamed_bytes"] > 0


def test_a_queues_thread_sends_weights_while_the_model_runs():
    twins, pipe = budgeted(stack("cpu"), "cpu"), multiprocessing.get_context("fork").Queue()
    twins.settle(lambda: (rows("cpu"),))
    for ours, theirs in zip(twins.fast.blocks[:4], twins.plain.blocks, strict=False):
        pipe.put(ours.state_dict())
        assert_same(dict(pipe.get(timeout=PATIENCE)), dict(theirs.state_dict()))
        twins(rows("cpu"))
    assert_streams(twins.fast)


def test_a_loaders_worker_sends_weights_that_are_in_a_file(tmp_path):
    plain, x = stack("cpu"), rows("cpu")
    with respool.meta_init():
        model = Stack(WIDTH["cpu"]).eval()
    path = save(plain, tmp_path / "model.safetensors")
    respool.load_weights(model, path, "cpu", share_of(plain, 0.4, "cpu"), host_budget=0)
    model(x)
    ours, theirs = ([block.down.weight.detach() for block in m.blocks] for m in (model, plain))
    loader = DataLoader(ours, batch_size=None, num_workers=1, timeout=PATIENCE, multiprocessing_context="fork")
    assert_same(list(loader), theirs)
    assert_same(model(x), plain(x))
    assert_streams(model)


def test_a_mapped_file_is_not_read_between_calls(tmp_path):
    def call_and_truncate():
        budget.testing = budget.TestSettings(upload_delay=5000)
        model = stack("cpu", 4)
        torch.save(model.state_dict(), tmp_path / "model.pt")
        model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
        twins = budgeted(model, "cpu", 0.8)
        for _ in range(2):
            twins(rows("cpu"))
        assert_streams(model)
        model(rows("cpu"))
        os.truncate(tmp_path / "model.pt", 0)
        run_in_child(lambda: None)  # a fork waits for the uploads

    run_in_child(call_and_truncate)


def test_a_collective_takes_a_weight_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    twins = budgeted(stack("cpu"), "cpu")
    twins.settle(lambda: (rows("cpu"),))
    dist.init_process_group("gloo", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        for model in (twins.fast, twins.plain):
            first, second = (block.up.weight.detach() for block in model.blocks[:2])
            dist.all_gather([first], second, async_op=True).wait()
    finally:
        dist.destroy_process_group()
    twins.settle(lambda: (rows("cpu"),), calls=8)
    assert_same(twins.fast.blocks[0].up.weight, twins.plain.blocks[1].up.weight)
    assert_streams(twins.fast)


def assert_healthy(twins):
    twins(rows("cpu", 7))
    if "forked while another thread held a lock" in str(respool.explain(twins.fast)):
        return
    twins.settle(lambda: (rows("cpu", 7),), calls=8)
    assert_streams(twins.fast)
    assert memory(twins.fast)["resident_bytes"] > share_of(twins.plain, 0.1, "cpu")
    assert_same_model(respool.restore(twins.fast), twins.plain)


def test_a_child_goes_on_though_another_thread_was_inside_an_op_of_a_call():
    inside, forked = threading.Event(), threading.Event()

    def pause(weight):
        if not inside.is_set():
            inside.set()
            assert forked.wait(PATIENCE)
        return weight.sum()

    kernels = torch.library.Library("budget_processes", "IMPL")
    kernels.impl("pause", pause, "CPU")
    twins = budgeted(stack("cpu"), "cpu")
    layer = twins.fast.blocks[1].up
    hook = layer.register_forward_pre_hook(lambda *_: [torch.ops.budget_processes.pause(layer.weight.data), None][1])
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(twins, rows("cpu"))
        assert inside.wait(PATIENCE)
        try:
            run_in_child(lambda: (hook.remove(), assert_healthy(twins)))
        finally:
            forked.set()
        call.result()
    kernels._destroy()


def test_a_child_that_is_forked_within_a_call_finishes_it():
    twins, children = budgeted(stack("cpu"), "cpu"), []

    def fork_once(*_):
        hook.remove()
        children.append(os.fork())
        if children == [0]:
            torch.set_num_threads(1)
            signal.alarm(PATIENCE)

    hook = twins.fast.blocks[4].register_forward_pre_hook(fork_once)
    status = 1
    try:
        twins(rows("cpu"))
        assert_healthy(twins)
        status = 0
    finally:
        if children == [0]:
            os._exit(status)
    assert os.waitpid(children[0], 0)[1] == 0


def test_forks_at_any_moment_leave_healthy_children():
    twins, stop = budgeted(stack("cpu", 8), "cpu", 0.7), threading.Event()
    twins.settle(lambda: (rows("cpu"),))

    @torch.no_grad()
    def repeat(work):
        while not stop.is_set():
            work()

    x, weights = rows("cpu"), [block.up.weight for block in twins.fast.blocks]
    works = [lambda: twins.fast(x), lambda: twins.fast(x), lambda: [weight.mul_(1) for weight in weights]]
    with ThreadPoolExecutor(len(works)) as pool:
        running = [pool.submit(repeat, work) for work in works]
        try:
            for _ in range(10):
                run_in_child(assert_healthy, twins)
        finally:
            stop.set()
        for work in running:
            work.result()


class Waiting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, wait=lambda: None):
        wait()
        return self.inner(x)


def test_a_call_may_wait_for_another_threads_call(device):
    twins, x = budgeted(Waiting(stack(device)), device), rows(device)
    with ThreadPoolExecutor(1) as pool:
        assert_same(twins.fast(x, lambda: pool.submit(torch.no_grad()(twins), x).result(PATIENCE)), twins.plain(x))
    for _ in range(3):
        twins(x)
    assert_streams(twins.fast)


def test_a_signal_reaches_a_call_that_waits_for_its_turn():
    twins, x = budgeted(Waiting(stack("cpu")), "cpu"), rows("cpu")
    inside, interrupted = queue.Queue(), threading.Event()

    def keep_the_turn():
        inside.put(None)
        while not interrupted.wait(0.01):
            twins.fast.inner.blocks[0].up.weight.sum()

    def interrupt(*_):
        raise InterruptedError

    before = signal.signal(signal.SIGALRM, interrupt)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(torch.no_grad()(twins.fast), x, keep_the_turn)
        inside.get(timeout=PATIENCE)
        try:
            with pytest.raises(InterruptedError):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                twins.fast(x)
        finally:
            interrupted.set()
            signal.signal(signal.SIGALRM, before)
        assert_same(call.result(), twins(x))
