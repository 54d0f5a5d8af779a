"""Plans are made beside the calls, and what their trials find is kept for the next process."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import respool
from tests.support.processes import in_child
from tests.support.twins import WARM_UP, Twins, fused_ops, summary


class Layer(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 0.5 + x).relu()


def layers(device="cpu"):
    return nn.Sequential(*(Layer(24, 24) for _ in range(14))).to(device)


def call_until(twins, is_done, make_input):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline, str(respool.explain(twins.fast))
        twins(make_input())


def test_a_script_takes_the_calls_until_the_plan_is_ready(device):
    twins = Twins(layers(device), background=True)
    call_until(twins, lambda: summary(twins.fast)["plans"] == 1, lambda: torch.randn(5, 24, device=device))
    account = summary(twins.fast)
    assert account["scripts"] == 1
    assert account["calls"] - account["replayed_calls"] <= WARM_UP + 5  # a script that seemed slow is timed again
    twins.settle(lambda: (torch.randn(5, 24, device=device),), calls=300)
    assert "relu" in fused_ops(twins.fast)
    assert summary(twins.fast)["regions"][0]["mode"] == ("steps" if device == "cpu" else "graph")


def test_new_sizes_come_to_run_fused(device):
    twins = Twins(layers(device), background=True)
    scripts = lambda: twins.fast._compiled_call_impl.describe()["scripts"]  # noqa: E731
    sizes = iter(range(64, 1 << 20))
    call_until(
        twins, lambda: any(s["fused_runs"] > 40 for s in scripts()), lambda: torch.randn(next(sizes), 24, device=device)
    )
    assert summary(twins.fast)["calls"] - twins.replayed <= WARM_UP + 4  # a script that seemed slow is timed again


def test_a_model_without_a_script_runs_eager_until_its_plan_is_ready(device):
    class Assigning(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            y.requires_grad = False
            return (y * 2).relu()

    twins = Twins(Assigning(24, 24).to(device), background=True)
    call_until(twins, lambda: twins.replayed > 0, lambda: torch.randn(5, 24, device=device))
    assert [summary(twins.fast)[key] for key in ("plans", "scripts")] == [1, 0]


def test_a_child_that_is_forked_meanwhile_gets_its_own_plan():
    twins = Twins(layers(), background=True)
    for _ in range(2):
        twins(torch.randn(7, 24))

    def go_on():
        torch.set_num_threads(1)
        call_until(twins, lambda: summary(twins.fast)["plans"] > 0, lambda: torch.randn(7, 24))

    in_child(go_on)


JOB = """
import sys, torch, respool
model = respool.accelerate(lambda x: (x * 0.5 + x).relu())
with torch.no_grad():
    for _ in range(int(sys.argv[2])):
        model(torch.ones(5, 24, device=sys.argv[1]))
print(len(respool.explain(model).to_dict()["kernels"]))
"""


def run_job(device, calls, cache, background):
    environment = os.environ | {"RESPOOL_CACHE_DIR": str(cache), "RESPOOL_BACKGROUND": background}
    done = subprocess.run(
        [sys.executable, "-c", JOB, device, str(calls)], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return int(done.stdout)


def test_a_process_may_end_while_a_plan_is_made(device, tmp_path):
    assert run_job(device, 2, tmp_path, "1") == 0


def test_the_next_process_repeats_no_trial(device, tmp_path):
    stored = lambda: {path.name: path.stat().st_ino for path in (tmp_path / "verdicts").iterdir()}  # noqa: E731
    assert run_job(device, 5, tmp_path, "0") == 1
    first = stored()
    assert run_job(device, 5, tmp_path, "0") == 1
    assert stored() == first and first


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(TypeError, match="background must be True, False or None"):
        respool.accelerate(layers(), background="no")
    monkeypatch.setenv("RESPOOL_BACKGROUND", "maybe")
    with pytest.raises(ValueError, match="RESPOOL_BACKGROUND must be one of"):
        respool.accelerate(layers())
