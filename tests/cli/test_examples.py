"""The examples run, and show what they claim. scripts/test builds the one in C++."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import respool

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHIN_BUDGET = "budget 500 MB" if torch.cuda.is_available() else "of weights are streamed"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("text_model.py", r"replayed 1\d of 16 calls whole", marks=pytest.mark.hub),
        ("diffusion_budget.py", rf"replayed [45] of 8 calls whole.*{WITHIN_BUDGET}"),
        ("profile_model.py", r"eager.*replay.*topk"),
    ],
)
def test_an_example(name, expected, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(str(EXAMPLES / name))
    if "pipe" in variables:
        respool.restore(variables["pipe"])
    assert re.search(expected, printed := capsys.readouterr().out, re.DOTALL), printed
