"""explain(model).save(folder)."""

import gc
import pickle
import re
import types

import pytest
import torch
from torch import nn

import respool
from respool._common.measure import WARM_UP_CALLS

PASSES = [
    "tape",
    "remove_dead_ops",
    "merge_repeated_ops",
    "fold_constants",
    "fuse",
    "overwrite_dead_inputs",
    "schedule",
]


class Wasteful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        x.cos()
        for _ in range(2):
            x = self.fc(x) * 0.25 + torch.arange(16, dtype=torch.float32, device=x.device)
        return x.neg() - x.neg()


def warmed(model, x):
    respool.accelerate(model)
    return [model(x) for _ in range(WARM_UP_CALLS + 1)][-1]


def test_each_pass_shows_what_it_did(tmp_path, device):
    model, x = Wasteful().to(device), torch.randn(4, 16, device=device)
    expected = warmed(model, x)
    before = respool.explain(model).to_dict()
    assert respool.explain(model).save(tmp_path) == tmp_path
    assert respool.explain(model).to_dict() == before and torch.equal(model(x), expected)

    [folder] = (tmp_path / "plans").iterdir()
    assert f"plans/{folder.name}" in (tmp_path / "explanation.txt").read_text()
    after = {name: (folder / f"{number}_{name}.txt").read_text() for number, name in enumerate(PASSES)}
    assert "cos(" in after["tape"] and "cos(" not in after["remove_dead_ops"]
    assert [after[name].count("neg(") for name in ("remove_dead_ops", "merge_repeated_ops")] == [2, 1]
    once, each_call = after["fold_constants"].split("each call:")
    assert "arange" in once and "arange" not in each_call
    line = Wasteful.forward.__code__.co_firstlineno + 3
    assert re.search(
        rf"b\d+:f32\[4,16\] = mul.Tensor\(b\d+:f32\[4,16\], 0.25\)  # .*test_explain_files.py:{line}\n", after["tape"]
    )
    assert "fused(" in after["fuse"] and "| " in after["fuse"] and "fused(" not in after["fold_constants"]

    named = re.findall(r"# (kernels/\S+)", after["schedule"])
    assert len(named) == sum(kernel["launches"] for kernel in before["kernels"]) > 0
    assert set(named) == {f"kernels/{path.name}" for path in (folder / "kernels").iterdir()}
    assert all(("__global__" if device == "cuda" else "store p0") in (folder / name).read_text() for name in named)


def test_each_region_that_replays_has_a_folder(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.calls = Wasteful(), Wasteful(), set()

        def forward(self, x):
            self.calls.add(len(self.calls))
            return self.second(self.first(x))

    model = respool.accelerate(Counting())
    for _ in range(4 * WARM_UP_CALLS):
        model(torch.randn(4, 16))
    respool.explain(model).save(tmp_path)
    assert sorted(path.name for path in (tmp_path / "plans").iterdir()) == ["0_first", "1_second"]


def test_saving_again_replaces_only_its_own_files(tmp_path):
    model = Wasteful()
    warmed(model, torch.randn(4, 16))
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        assert respool.explain(model).save(tmp_path) == tmp_path
    (edited := tmp_path / "plans" / "0_model" / "0_tape.txt").write_text("mine too")
    assert respool.explain(model).save(tmp_path) == tmp_path / "run-2"
    assert ((tmp_path / "notes.txt").read_text(), edited.read_text()) == ("mine", "mine too")


def test_a_model_without_plans_or_that_is_gone(tmp_path):
    respool.explain(nn.ReLU()).save(tmp_path)
    assert "is not accelerated" in (tmp_path / "explanation.txt").read_text()
    explanation = respool.explain(respool.accelerate(Wasteful()))
    gc.collect()
    with pytest.raises(RuntimeError, match="Wasteful has been deleted"):
        explanation.save(tmp_path)


def test_a_pipeline_has_the_plans_of_its_models_and_its_explanation_pickles(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    pipeline = respool.accelerate(types.SimpleNamespace(components={"unet": model}))
    for _ in range(4):
        model(torch.ones(4))
    explanation = respool.explain(pipeline)
    assert (explanation.save(tmp_path) / "plans" / "0_unet" / "0_tape.txt").is_file()
    assert str(pickle.loads(pickle.dumps(explanation))) == str(explanation)
