"""A forward that casts its weights up and back again replays, and leaves them as eager does."""

import pytest
import torch
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, raw_bytes, summary


class Casting(nn.Linear):
    def __init__(self, storage=torch.float8_e4m3fn, between=lambda layer: None, width=8):
        super().__init__(width, width)
        self.storage, self.between = storage, between
        self.to(storage)

    def forward(self, x):
        self.to(x.dtype)
        self.between(self)
        y = super().forward(x)
        self.to(self.storage)
        return y


def compare(twins, device="cpu", calls=WARM_UP + 5):
    before = twins.replayed
    for _ in range(calls):
        twins(torch.randn(3, 8, device=device))
        assert_same(twins.fast.weight.data, twins.plain.weight.data)
    return twins.replayed - before


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_it_replays_and_follows_edits(storage, device):
    twins = Twins(Casting(storage).to(device))
    assert compare(twins, device) >= 4
    twins.edit(lambda layer: layer.weight.copy_(layer.weight.float() * 2))
    assert compare(twins, device, 2) == 2


def test_the_weights_become_inference_tensors_as_in_eager():
    twins = Twins(Casting())
    with torch.inference_mode():
        assert compare(twins) >= 3
    assert twins.fast.weight.is_inference() == twins.plain.weight.is_inference()


def test_an_alias_of_a_weight_is_left_behind_by_a_call():
    twins = Twins(Casting())
    assert compare(twins) >= 4
    twins.fast.weight.untyped_storage()  # which leaves an object behind
    assert compare(twins, calls=2) == 2
    backups = [layer.state_dict() for layer in (twins.fast, twins.plain)]
    assert compare(twins, calls=WARM_UP + 8) >= 2
    twins.edit(lambda layer: layer.weight.copy_(torch.ones(8, 8)))
    assert_same(*backups)


@pytest.mark.parametrize(
    "between",
    [
        lambda layer: layer.weight.mul_(layer.gain),
        lambda layer: setattr(layer.weight, "data", layer.weight * layer.gain),
    ],
    ids=["in place", "new data"],
)
def test_a_change_between_the_casts_is_kept_even_if_it_was_none_at_first(between):
    layer = Casting(between=between)
    layer.gain = torch.ones(())
    twins = Twins(layer)
    compare(twins)
    twins.edit(lambda layer: layer.gain.fill_(0.5))
    assert compare(twins, calls=3) == 0


@pytest.mark.usefixtures("slow_link")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_its_narrow_weights_are_streamed_under_a_budget(mode):
    twins = Twins(nn.Sequential(*(Casting(width=256) for _ in range(48))), budget="2MB", device="cpu")
    with mode():
        twins.settle(lambda: (torch.randn(2, 256),), calls=WARM_UP + 4)
    assert summary(twins.fast)["memory"]["streamed_bytes"] > 1e6
    for ours, theirs in zip(respool.restore(twins.fast).parameters(), twins.plain.parameters(), strict=True):
        assert torch.equal(raw_bytes(ours), raw_bytes(theirs))
