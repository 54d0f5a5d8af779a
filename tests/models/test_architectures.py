"""A few of the benchmark's architectures, one for each way of replaying, and the benchmark's own verdicts."""

import pytest
import torch
from torch import nn

from benchmarks.architectures.catalog import ARCHITECTURES, Architecture
from benchmarks.architectures.trial import Trial


def measured(name, device):
    trial = Trial(name, torch.device(device))
    trial.warm_up()
    return trial.measure(calls=1)


@pytest.mark.parametrize("name", ["granite_moe", "mamba", "t5", "segformer"])
def test_architecture_replays_whole(name, device):
    if (name, device) == ("granite_moe", "cpu") and torch.__version__ < (2, 11):
        pytest.skip("there transformers branches on the address of a tensor, so the experts run eager")
    result = measured(name, device)
    assert (result.bits, result.whole, result.at_new_sizes) == ("equal", True, name != "mamba"), (
        result.explanation
    )  # it loops over its tokens


def test_a_detector_replays_in_parts(device):
    result = measured("detr", device)
    assert result.bits == "equal"
    assert result.share > 0.5, result.explanation


class Probe(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(self, x)


def add_probe(monkeypatch, step):
    build = lambda: (Probe(step), lambda draw: dict(x=draw.noise(4)))  # noqa: E731
    monkeypatch.setitem(ARCHITECTURES, "probe", Architecture("", "", build))


@pytest.mark.parametrize(
    ("step", "verdict"),
    [
        (lambda self, x: x + ("_compiled_call_impl" in vars(self)), "differ"),
        (lambda self, x: x + torch.rand(4), "eager varies"),
    ],
)
def test_other_bits_are_reported(step, verdict, monkeypatch):
    add_probe(monkeypatch, step)
    assert measured("probe", "cpu").bits == verdict


@pytest.mark.parametrize(
    ("step", "complaint"), [(lambda self, x: x / 0, "not finite"), (lambda self, x: x.abs() * 0, "do not depend")]
)
def test_outputs_that_prove_nothing_are_rejected(step, complaint, monkeypatch):
    add_probe(monkeypatch, step)
    with pytest.raises(ValueError, match=complaint):
        measured("probe", "cpu")
