"""load_weights with a budget streams weights from the checkpoint's files."""

import os
from pathlib import Path

import pytest
import torch

import respool
from tests.support.budgets import WIDTH, Stack, assert_streams, memory, rows, share_of, stack, weight_bytes
from tests.support.checkpoints import assert_same_model, save, save_sharded
from tests.support.twins import WARM_UP, assert_same, summary


def empty_stack(device, depth=32):
    with respool.meta_init():
        return Stack(WIDTH[device], depth).eval()


def assert_replays(model, plain, device, calls=WARM_UP + 2):
    before = summary(model)["replayed_calls"]
    for _ in range(calls):
        x = rows(device).to(plain.blocks[0].up.weight.dtype)
        assert_same(model(x), plain(x))
    assert summary(model)["replayed_calls"] > before
    assert_streams(model)


def process_memory(field="RssAnon"):
    with open("/proc/self/status") as lines:
        return next((int(line.split()[1]) << 10 for line in lines if line.startswith(field)), None)


@pytest.mark.parametrize("host_budget", [None, 0, "2MiB", "auto"])
def test_a_meta_model_is_loaded_under_a_budget(device, host_budget, tmp_path):
    plain = stack(device, 32)
    save_sharded(plain, tmp_path)
    model = respool.load_weights(empty_stack(device), tmp_path, device, share_of(plain, 0.4, device), host_budget)
    assert_replays(model, plain, device)
    assert_same_model(respool.restore(model), plain)


def test_shards_larger_than_the_host_budget_stay_in_their_files(tmp_path):
    plain = Stack(512, 24).eval()
    save_sharded(plain, tmp_path, shards=2)
    x = torch.randn(4, 512)
    expected = plain(x)
    with respool.meta_init():
        model = Stack(512, 24).eval()
    before = process_memory()
    respool.load_weights(model, tmp_path, "cpu", budget="16MB", host_budget="8MB")
    for _ in range(2):
        assert_same(model(x), expected)
    assert memory(model)["pinned_bytes"] <= 8e6
    assert before is None or process_memory() - before < weight_bytes(plain) / 2


@pytest.mark.parametrize("options", [dict(mmap=True), dict(budget="1GB", host_budget=0)])
def test_what_stays_in_the_file_takes_no_memory_while_torch_fills_new_tensors(options, tmp_path):
    plain = torch.nn.Linear(4096, 4096)
    path = save(plain, tmp_path / "model.safetensors")
    model = torch.nn.Linear(4096, 4096, device="meta")
    respool.check_meta(model, path)  # which loads the engine
    torch.use_deterministic_algorithms(True)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = process_memory("VmHWM")
        respool.load_weights(model, path, "cpu", **options)
    except (FileNotFoundError, PermissionError):
        pytest.skip("this kernel cannot reset a process's peak memory")
    finally:
        torch.use_deterministic_algorithms(False)
    assert process_memory("VmHWM") - before < weight_bytes(plain) / 2
    assert_same_model(respool.restore(model), plain)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_edits_leave_the_checkpoint_untouched(device, share, tmp_path):
    plain = stack(device, 32)
    path = save(plain, tmp_path / "model.safetensors")
    contents = path.read_bytes()
    model = respool.load_weights(empty_stack(device), path, device, share_of(plain, share, device), host_budget="2MB")
    assert_replays(model, plain, device)
    for edited in (model, plain):
        for block in edited.blocks[::2]:
            block.up.weight[1] += 0.5
    assert_replays(model, plain, device, calls=1)
    respool.accelerate(model, budget=share_of(plain, 0.25, device), host_budget=0)
    assert_replays(model, plain, device)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("cause", ["truncated", "changed"])
def test_a_file_that_changes_underneath_is_an_error(device, warm, cause, tmp_path):
    plain = stack(device, 32)
    path = save(plain, tmp_path / "model.safetensors")
    model = respool.load_weights(empty_stack(device), path, device, share_of(plain, 0.3, device), host_budget=0)
    if warm:
        assert_replays(model, plain, device)
    if cause == "truncated":
        os.truncate(path, 20_000)
    else:
        with open(path, "r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(bytes(8))
        os.utime(path, (1, 1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"model.safetensors: tensor blocks.\d+.\w+.\w+: the file was"):
            model(rows(device))
    respool.load_weights(model, save(plain, tmp_path / "again.safetensors"))
    assert_replays(model, plain, device, calls=WARM_UP + 6)


@pytest.mark.parametrize("host_budget", [None, 0])
def test_a_file_that_is_deleted_or_converted_still_serves(device, host_budget, tmp_path):
    plain = stack(device, 32)
    path = save(plain, tmp_path / "model.safetensors")
    model = empty_stack(device)
    respool.load_weights(model, path, device, share_of(plain, 0.3, device), host_budget)
    halved = empty_stack(device).bfloat16()
    respool.load_weights(halved, path, device, share_of(plain, 0.2, device), host_budget)
    path.unlink()
    assert_replays(model, plain, device)
    assert_replays(halved, plain.bfloat16(), device)


def test_a_partial_load_keeps_the_budget_and_the_other_weights(device, tmp_path):
    model, plain = stack(device, 32), stack(device, 32)
    plain.blocks[1:].load_state_dict(model.blocks[1:].state_dict())
    respool.accelerate(model, budget=share_of(plain, 0.3, device))
    first = {name: tensor for name, tensor in plain.state_dict().items() if name.startswith("blocks.0.")}
    respool.load_weights(model, save(first, tmp_path / "model.safetensors"), strict=False)
    assert_replays(model, plain, device)


def test_a_budget_that_cannot_work_leaves_the_model_on_meta(device, tmp_path):
    path = save(stack(device, 32), tmp_path / "model.safetensors")
    model = empty_stack(device)
    with pytest.raises(respool.BudgetError, match="needs a minimum of"):
        respool.load_weights(model, path, device, budget="100kB")
    assert all(weight.is_meta for weight in model.parameters())
