"""Streamed 16-bit weights cross the link compressed. On the CPU those that come from a file do."""

import copy
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import respool
from tests.support.budgets import Stack, assert_streams, memory, share_of
from tests.support.checkpoints import assert_same_model, save
from tests.support.twins import assert_same, summary

WIDTH = {"cpu": 384, "cuda": 1024}


def under_budget(plain, device, folder, share=0.4):
    model = respool.to_meta(copy.deepcopy(plain))
    path = save(plain, folder / "model.safetensors")
    return respool.load_weights(model, path, device, share_of(plain, share, device), host_budget="1GB")


def twins_of(device, folder, dtype=torch.bfloat16):
    plain = Stack(WIDTH[device], 24).to(device, dtype).eval()
    for weight in plain.parameters():
        weight.normal_(0, 0.02)
    return plain, under_budget(plain, device, folder), lambda: torch.randn(4, WIDTH[device], device=device, dtype=dtype)


def run_until_compressed(plain, model, make_input, share=0.75):
    """Every call must have eager's bits, before, while and after the threads compress."""
    deadline, compressed_calls = time.monotonic() + 120, 0
    while compressed_calls < 3:
        x, before = make_input(), summary(model)["replayed_calls"]
        assert_same(model(x), plain(x))
        usage = memory(model)
        is_small = 0 < usage["uploaded_bytes"] <= share * usage["streamed_bytes"]
        compressed_calls += is_small and summary(model)["replayed_calls"] > before
        assert time.monotonic() < deadline, respool.explain(model)
    assert_streams(model)


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.75), (torch.float16, 0.92)])
def test_less_is_uploaded_and_pinned(dtype, share, device, tmp_path):
    plain, model, make_input = twins_of(device, tmp_path, dtype)
    run_until_compressed(plain, model, make_input, share)
    assert memory(model)["pinned_bytes"] <= share * memory(model)["streamed_bytes"] + (32 << 20)
    assert_same_model(respool.restore(model), plain)


def test_edits_saving_and_another_budget(device, tmp_path):
    plain, model, make_input = twins_of(device, tmp_path)
    run_until_compressed(plain, model, make_input)
    down, up = torch.randn(2, 8, 2 * WIDTH[device], device=device, dtype=torch.bfloat16) / 16
    for edited in (plain, model):
        for block in edited.blocks:
            block.up.weight.data.addmm_(up.t(), down[:, : WIDTH[device]])
            block.down.weight[3] = 0
    run_until_compressed(plain, model, make_input)
    save_file(model.state_dict(), tmp_path / "merged.safetensors")
    assert_same(load_file(tmp_path / "merged.safetensors", device), dict(sorted(plain.state_dict().items())))
    respool.accelerate(model, budget=share_of(plain, 0.6, device), host_budget=0)
    x = make_input()
    assert_same(model(x), plain(x))
    assert_same_model(respool.restore(model), plain)


class Copies(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, x):
        return sum(weight.view(torch.int16).long() * x for weight in self.weights)


def test_every_value_in_every_kind_of_chunk(device, tmp_path):
    count, every = 64 * 16384 + 1234, torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    weights = []
    for index in range(48):
        weight = torch.randn(count).mul_(0.02).bfloat16()
        weight[: 1 << 15] *= 2.0 ** torch.randint(14, (1 << 15,))  # wider codes
        weight[1 << 15 : 1 << 16] *= 2.0 ** torch.randint(50, (1 << 15,))
        weight.view(torch.int16)[1 << 16 : 1 << 17] = every  # no codes
        weight.view(torch.int16)[(1 << 17) + index :: 211][:4096] = every[index % 16 :: 16]  # escapes
        weights.append(weight)
    plain = Copies(weights).to(device)
    model = under_budget(plain, device, tmp_path, 0.9)
    run_until_compressed(plain, model, lambda: torch.randint(1, 9, (), device=device), 0.8)


@pytest.mark.hub
def test_a_real_checkpoint():
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with respool.meta_init():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    respool.load_weights(model, folder, "cpu", budget="130MB", host_budget="1GB")
    plain.config.use_cache = model.config.use_cache = False
    run_until_compressed(plain, model, lambda: torch.randint(1000, (1, 2)), 0.78)
