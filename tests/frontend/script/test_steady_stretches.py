"""Where each call has new sizes or numbers, the stretches that keep theirs get plans."""

import pytest
import torch
from torch import nn

import respool
from tests.support.twins import Twins, assert_same, steady_runs

WIDTH = 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(
            *(part for _ in range(5) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.LayerNorm(WIDTH)))
        )

    def forward(self, x, memory):
        token = self.mix(x)
        memory.append(torch.cat([memory.pop(0), token[:, None]], 1))
        return x + (memory[-1] * token[:, None]).mean(1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, memory, gain=1.0):
        for layer in self.layers:
            x = layer(x, memory) * gain
        return x


def decode(twins, device, tokens, batch=2):
    ours, theirs = ([torch.ones(batch, 2, WIDTH, device=device) for _ in range(3)] for _ in range(2))
    for x in torch.randn(tokens, batch, WIDTH, device=device):
        assert_same(twins.fast(x.clone(), ours), twins.plain(x.clone(), theirs))
        assert_same(ours, theirs)


def test_a_growing_cache(device):
    twins = Twins(Decoder().to(device))
    decode(twins, device, 30)
    assert steady_runs(twins.fast) >= 15
    assert "stretches of it that keep their sizes have plans" in str(respool.explain(twins.fast))
    modes = {plan["graph"] for plan in twins.fast._compiled_call_impl.describe()["plans"] if plan["replays"]}
    assert modes == {device == "cuda"}


CHANGES = {
    "values": lambda model: model.layers[1].mix[0].weight.data.mul_(2),
    "weight": lambda model: setattr(model.layers[1].mix[0], "bias", nn.Parameter(model.layers[0].mix[0].bias + 1)),
    "number": lambda model: setattr(model.layers[2].mix[2], "eps", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_they_follow_the_model_and_other_batches(device, change):
    twins = Twins(Decoder().to(device))
    decode(twins, device, 20)
    twins.edit(CHANGES[change])
    before = steady_runs(twins.fast)
    for batch in (2, 3, 2):
        decode(twins, device, 20, batch)
    assert steady_runs(twins.fast) >= before + 20


def test_a_number_that_is_new_in_each_call(device):
    twins = Twins(Decoder().to(device))
    for call in range(24):
        x, memory = torch.randn(2, WIDTH, device=device), [torch.randn(2, 2, WIDTH, device=device)]
        assert_same(twins.fast(x, list(memory), 1 / (call + 2)), twins.plain(x, list(memory), 1 / (call + 2)))
    assert steady_runs(twins.fast) >= 10
