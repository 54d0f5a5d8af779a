"""A fork leaves the package's locks usable in the child, whichever thread holds them."""

import subprocess
import sys
import textwrap

import pytest

START = """
import os, signal, threading, time
import respool, torch
from respool._inspect import hooks
from respool._loader.load import _lock
from respool._common import locks
from respool.kernels import _dispatch

torch.set_num_threads(1)
torch.set_grad_enabled(False)

def passes_in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(200)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0

def in_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return results[0]

@torch.no_grad()
def replays():
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    expected = torch.nn.functional.linear(x, model.weight, model.bias)
    respool.accelerate(model)
    return all([torch.equal(model(x), expected) for _ in range(6)]) and model._compiled_call_impl.session.replayed_calls
"""


def output_of(folder, body, *runner):
    (folder / "job.py").write_text(START + textwrap.dedent(body))
    result = subprocess.run(
        [sys.executable, *runner, "job.py"], cwd=folder, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout.split()


def test_a_holder_that_waits_for_the_fork_leaves_no_lock_held(tmp_path):
    body = """
    def hold():
        with _lock, _dispatch._lock, hooks._lock:
            is_held.set()
            has_forked.wait()

    def use():
        with hooks.watching(print):
            return replays() and _dispatch.engine()

    locks._LONGEST_WAIT_SECONDS = 0.1
    is_held, has_forked = threading.Event(), threading.Event()
    threading.Thread(target=hold).start()
    is_held.wait()
    print(passes_in_child(lambda: use() and in_thread(use)))
    has_forked.set()
    print(bool(in_thread(use)))
    """
    assert output_of(tmp_path, body) == ["True", "True"]


def test_a_fork_sees_no_change_half_made(tmp_path):
    body = """
    def change(outer, inner, counts):
        while not is_over.is_set():
            with outer:
                counts[0] += 1
                time.sleep(0.001)
                with inner:
                    counts[1] += 1
            time.sleep(0.005)

    def is_whole():
        with first, shared, last:
            return all(before == after for before, after in pairs)

    first, shared, last = (locks.ForkSafeLock() for _ in range(3))
    pairs, is_over = ([0, 0], [0, 0]), threading.Event()
    for outer, counts in zip((first, last), pairs):
        threading.Thread(target=change, args=(outer, shared, counts)).start()
    print(*{passes_in_child(lambda: in_thread(is_whole)) for _ in range(20)})
    is_over.set()
    with first:  # the forking thread's own stays its own
        print(passes_in_child(lambda: not in_thread(first.inner.acquire, False) and first.inner.acquire(False)))
    """
    assert output_of(tmp_path, body) == ["True", "True"]


@pytest.mark.parametrize("options", [[], ["--profile", "out.json"]])
def test_a_script_forks_while_another_thread_has_its_model_accelerated(tmp_path, options):
    body = """
    class Slow(torch.nn.Linear):
        def modules(self):
            if not is_inside.is_set():
                is_inside.set()
                time.sleep(0.5)
            return super().modules()

        def forward(self, x):
            has_forked.wait()  # torch's first ops take glibc's lock on exit handlers, which a child would inherit
            return super().forward(x)

    def is_accelerated(model):
        with torch.no_grad():
            for _ in range(6):
                model(x)
        return model._compiled_call_impl.session.replayed_calls > 0

    model, x, is_inside, has_forked = Slow(4, 4), torch.ones(2, 4), threading.Event(), threading.Event()
    threading.Thread(target=torch.no_grad()(model), args=(x,)).start()
    is_inside.wait()
    print(passes_in_child(lambda: "_compiled_call_impl" in vars(model) and is_accelerated(torch.nn.Linear(4, 4))))
    has_forked.set()
    """
    assert output_of(tmp_path, body, "-m", "respool", "run", *options) == ["True"]
