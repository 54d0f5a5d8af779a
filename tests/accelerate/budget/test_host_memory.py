"""What a budget takes of the host by default."""

import platform

import pytest
import torch
from torch import nn

import respool
from respool._accelerate import budget
from respool._common import host_memory
from respool._loader.build import job_count
from tests.support.budgets import Stack, assert_streams, budgeted, memory, minimum_of, rows, share_of, stack
from tests.support.checkpoints import assert_same_model, save
from tests.support.twins import Twins, assert_same, summary

GIB = 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/memory.max": f"{8 * GIB}\n",
    "sys/fs/cgroup/pod/memory.high": "max\n",
    "sys/fs/cgroup/pod/memory.current": f"{5 * GIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
}
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{5 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}\n",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(available, total, files=None):
        meminfo = f"MemTotal: {total >> 10} kB\nMemAvailable: {available >> 10} kB\nHugePages_Total: 0\n"
        for name, text in ({"proc/meminfo": meminfo} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    return make


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_cgroup_limits_the_memory(files, machine):
    machine(60 * GIB, 64 * GIB, files)
    assert host_memory.host_memory() == (6 * GIB, 8 * GIB)


def test_a_cgroup_limits_the_jobs_of_a_build(machine, monkeypatch):
    monkeypatch.delenv("RESPOOL_BUILD_JOBS", raising=False)
    machine(60 * GIB, 64 * GIB, VERSION_2 | {"sys/fs/cgroup/pod/memory.high": f"{GIB}\n"})
    assert job_count() == 1


def test_pinning_leaves_the_system_its_share(machine, monkeypatch):
    machine(28 * GIB, 30 * GIB)
    assert host_memory.default_pin_limit(0, 0) == 18 * GIB
    assert host_memory.default_pin_limit(0, 10 * GIB) == 8 * GIB
    machine(4 * GIB, 30 * GIB)
    assert [host_memory.default_pin_limit(held, 0) for held in (0, 5 * GIB, 25 * GIB)] == [GIB, 6 * GIB, 18 * GIB]
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert host_memory.default_pin_limit(25 * GIB, 0) == 9 * GIB


def test_what_does_not_fit_the_host_stays_in_the_file(machine, tmp_path):
    plain = Stack(512, 24).eval()
    path = save(plain, tmp_path / "model.safetensors")
    machine(90 << 20, 100 << 20)
    with respool.meta_init():
        model = Stack(512, 24).eval()
    respool.load_weights(model, path, "cpu", budget="20MB")
    for x in torch.randn(5, 4, 512):
        assert_same(model(x), plain(x))
    assert_streams(model)
    assert memory(model)["pinned_bytes"] <= 60 << 20 < memory(model)["streamed_bytes"]
    path.write_bytes(b"")
    with pytest.raises(RuntimeError, match="the file was truncated"):
        model(x)


def test_a_gpu_that_shares_the_hosts_memory(device, tmp_path, monkeypatch):
    monkeypatch.setattr(budget.testing, "shares_memory", True)
    plain = stack(device, 32)
    model = respool.load_weights(
        stack(device, 32), save(plain, tmp_path / "model.safetensors"), device, share_of(plain, 0.7, device)
    )
    for edited in (plain, model):
        for block in edited.blocks:
            block.up.weight.mul_(0.5)
    for count in (4, 4, 4, 4, 4, 4, 200, 4, 4):
        x = rows(device, count)
        assert_same(model(x), plain(x))
    assert summary(model)["replayed_calls"] > 0 and memory(model)["pinned_bytes"] <= 32 << 20
    assert_same_model(respool.restore(model), plain)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_rnn_on_the_cpu_needs_one_layer_at_a_time(kind, bidirectional, either_way):
    model = kind(8, 128, 12, bidirectional=bidirectional).eval()
    twins = budgeted(model, "cpu", 0.5)
    for _ in range(6):
        twins(torch.randn(2, 3, 8))
    assert_streams(model)


def test_the_minimum_is_the_largest_weight_and_the_staging():
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(36)))
    x = torch.randn(1, 2048)
    minimum = minimum_of(model, "cpu", x)
    assert minimum <= model[0].weight.nbytes + (32 << 20) + 16 * x.nbytes
    Twins(model, budget=minimum, device="cpu")(x)
