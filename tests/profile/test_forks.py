"""A fork during a profile leaves a healthy child, and does no harm to the parent's profile."""

import subprocess
import sys
import textwrap

START = """
import os, queue, signal, sys, threading
import respool, torch
from torch import nn

torch.set_grad_enabled(False)
x = torch.ones(2, 8)

def has_child_passed(child):
    return os.waitpid(child, 0)[1] == 0

def count_ops():
    with torch.profiler.profile(acc_events=True) as profiler:
        x.cumsum(0)
    return [event.name for event in profiler.events()].count("aten::cumsum")
"""


def output_of(folder, body, *runner):
    (folder / "job.py").write_text(START + textwrap.dedent(body))
    command = [sys.executable, *runner, "job.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout.split()


def test_another_thread_forks_during_each_call(tmp_path):
    body = """
    class Net(nn.Linear):
        def forward(self, x):
            if not hasattr(self.weight, "is_scaled"):
                self.weight.mul_(0.5).is_scaled = True
            self.steps += 1
            return super().forward(x)

    def pause(*_):
        if os.getpid() == parent:
            paused(True)
            resumed()

    @torch.no_grad()
    def check_child():
        signal.alarm(120)
        torch.set_num_threads(1)
        print(int(model.steps[-1]), flush=True)
        assert "_compiled_call_impl" not in vars(model) and torch.equal(model(x), expected)
        assert respool.profile(model, x).to_dict()["sections"]["replay"]["device_us"] > 0
        assert count_ops() == 1
        os._exit(0)

    def fork_at_each_pause():
        while has_paused():
            if (child := os.fork()) == 0:
                try:
                    globals()["check_child"]()  # by its name, this thread would reach the model
                finally:
                    sys.excepthook(*sys.exc_info())
                    os._exit(1)
            resume(None) if has_child_passed(child) else os._exit(1)

    def work():
        try:
            reports.append(respool.Profiler(replays=0).run(model, x).to_dict())
        finally:
            paused(False)

    model, parent, reports = Net(8, 8), os.getpid(), []
    model.register_buffer("steps", torch.zeros(1 << 18))
    expected = nn.functional.linear(x, model.weight * 0.5, model.bias)
    queues = queue.SimpleQueue(), queue.SimpleQueue()
    (paused, has_paused), (resume, resumed) = ((each.put, each.get) for each in queues)
    respool.profile(model, x)  # which measures the machine's rates, once for all the children
    model.register_forward_hook(pause)
    threading.Thread(target=fork_at_each_pause).start()
    work()
    assert reports[0]["sections"]["eager"]["device_us"] > 0 and not model.steps.any()
    """
    steps = output_of(tmp_path, body)
    assert steps[:3] == ["1"] * 3 and set(steps[3:]) == {"0"}  # one whole call, until the undo has been tested


def test_the_profiled_call_forks(tmp_path):
    body = """
    def forward(x):
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if layer(x).shape == x.shape else 1)
        assert has_child_passed(child)
        return layer(x)

    layer = nn.Linear(8, 8)
    print(*respool.profile(forward, x).to_dict()["sections"])
    """
    assert output_of(tmp_path, body) == ["eager", "replay"]


def test_a_script_forks_in_and_beside_a_watched_call(tmp_path):
    body = """
    class Net(nn.Linear):
        def forward(self, x, action):
            action()
            return super().forward(x)

    def fork():
        if (child := os.fork()) == 0:
            signal.alarm(120)
            other = nn.Linear(8, 8)
            with torch.no_grad():
                results = [other(x) for _ in range(6)]
            os._exit(0 if torch.equal(results[0], results[-1]) and count_ops() == 1 else 1)
        print(has_child_passed(child), flush=True)

    def fork_beside():
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()

    model = Net(8, 8)
    model(x, fork)
    model(x, fork_beside)
    """
    assert output_of(tmp_path, body, "-m", "respool", "run", "--profile", "out.json") == ["True", "True"]
    assert (tmp_path / "out.json").exists()
