"""How a budget is given, changed and taken away."""

import copy

import pytest
import torch
from torch import nn

import respool
from respool._common import sizes
from tests.support.budgets import assert_streams, budgeted, memory, rows, share_of, stack
from tests.support.checkpoints import assert_same_model
from tests.support.twins import Twins


@pytest.mark.parametrize(
    ("value", "count"),
    [
        *((text, 6 * 10**9) for text in ("6gb", "6 GB", "6G", " 6Gb ", "6000MB", "6000000000", "60%", 6e9, 6 * 10**9)),
        ("5.5GiB", 11 << 29),
        ("512 Mi", 512 << 20),
        (".5kB", 500),
        ("12 bytes", 12),
        ("AUTO", 7),
    ],
)
def test_sizes_are_understood(value, count):
    assert sizes.parse("budget", value).within(total=10**10, automatic=7) == count


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("6", 'ambiguous: give a unit, as in "6GB"'),
        (0.8, 'ambiguous.*"80%" for a share'),
        (6.0, "ambiguous"),
        ("6,5GB", "ambiguous: use a point"),
        ("120%", "more than 100%"),
        *((bad, "must be a count of bytes.*not") for bad in ("", "lots", "6 gigs", "-1GB", -5, float("nan"))),
    ],
)
def test_an_unclear_size_is_named(value, message):
    for name in ("budget", "host_budget"):
        with pytest.raises(ValueError, match=f"^{name}.*{message}"):
            respool.accelerate(nn.Linear(2, 2), **{name: value})


@pytest.mark.parametrize("count", [1, 999, 1000, 1001, 999_999, 123_456_789, 10**10 + 1, 3 * 10**15])
def test_a_stated_minimum_reads_back_as_no_less(count):
    assert count <= sizes.parse("budget", sizes.show(count, at_least=True)).count <= count * 1.01


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="budget must be .* not True"):
        respool.accelerate(nn.Linear(2, 2), budget=True)
    with pytest.raises(respool.BudgetError, match='A number counts bytes: write a size such as "6GB"'):
        respool.accelerate(nn.Linear(2, 2), budget=6)
    with pytest.raises(TypeError, match="a budget is for the weights of a torch.nn.Module or a pipeline"):
        respool.accelerate(torch.relu, budget="1GB")
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        respool.accelerate(nn.Linear(2, 2), budget="1GB", device="gpu")
    with pytest.raises(ValueError, match="needs the CPU or a CUDA device, not 'meta'"):
        respool.accelerate(nn.Linear(2, 2), budget="1GB", device="meta")
    with pytest.raises(ValueError, match="weight is on the meta device.*load_weights"):
        respool.accelerate(nn.Linear(2, 2, device="meta"), budget="1GB")


@pytest.mark.parametrize("budget", ["auto", "50%", None])
def test_what_is_free_holds_a_small_model(device, budget):
    model = stack(device)
    Twins(model, budget=budget, device=device).settle(lambda: (rows(device),))
    assert memory(model)["streamed_bytes"] == 0 and memory(model)["budget_bytes"] > 10**8


def test_a_model_without_weights(device):
    Twins(nn.Sequential(nn.ReLU(), nn.Tanh()), budget="1GB", device=device).settle(lambda: (rows(device),))


def test_a_budget_is_kept_changed_and_taken_away(device):
    model = stack(device, 32)
    twins = budgeted(model, device, 0.7)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda m: [weight.mul_(0.9) for weight in m.parameters()])
    streamed = memory(model)["streamed_bytes"]

    respool.accelerate(model, budget=share_of(twins.plain, 0.4, device))
    twins.settle(lambda: (rows(device),))
    assert memory(model)["streamed_bytes"] > streamed
    with pytest.raises(respool.BudgetError):
        respool.accelerate(model, budget="1kB")
    respool.accelerate(model)
    twins.settle(lambda: (rows(device),))
    assert_streams(model)

    wrapper = respool.accelerate(nn.Sequential(model))
    x = rows(device)
    assert torch.equal(wrapper(x), twins.plain(x))
    assert_streams(wrapper)
    respool.restore(wrapper)
    assert_same_model(model, twins.plain)
    assert memory(model)["streamed_bytes"] == 0
    torch.utils.dlpack.to_dlpack(model.blocks[0].up.weight.detach())  # which a weight under a budget refuses


def test_a_model_that_is_converted_comes_back_under_its_budget(device):
    model = stack(device, 32)
    twins = budgeted(model, device, 0.3)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda m: m.bfloat16())
    twins.settle(lambda: (rows(device).bfloat16(),))
    assert memory(model)["uploaded_bytes"] > 0


def test_clear_memory_empties_the_arena(device):
    model = stack(device)
    twins = budgeted(model, device)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda m: [weight.mul_(0.9) for weight in m.parameters()])
    respool.clear_memory(devices=device)
    assert memory(model)["pinned_bytes"] + memory(model)["staging_bytes"] == 0
    twins.settle(lambda: (rows(device),))
    assert_streams(model)


def test_explain_shows_the_plan(device):
    model = stack(device)
    budgeted(model, device).settle(lambda: (rows(device),))
    lines = str(respool.explain(model)).splitlines()
    assert len(lines) == 5
    assert all(part in lines[2] for part in ("budget ", "resident weights", "staging", "activations"))
    assert "of weights are streamed" in lines[3] and "pinned" in lines[3]
    assert lines[4].startswith("respool: The last call of Stack uploaded ")


@pytest.mark.gpu
def test_restore_leaves_what_does_not_fit_on_the_cpu(monkeypatch):
    model = stack("cuda")
    plain = copy.deepcopy(model).cpu()
    respool.accelerate(model, budget="200MB")(rows("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 20, 1 << 30))
    with pytest.warns(UserWarning, match="does not fit its GPU, and is on the CPU"):
        respool.restore(model)
    assert_same_model(model, plain)


@pytest.mark.gpu
def test_a_capture_of_the_callers_is_refused():
    model = stack("cuda")
    twins = budgeted(model, "cuda")
    x = rows("cuda")
    twins(x)
    with pytest.raises(RuntimeError, match="cannot hold a weight"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x + 1)
    twins(x)
