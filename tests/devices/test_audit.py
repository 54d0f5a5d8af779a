"""audit_default_device, its log, and RESPOOL_AUDIT_DEFAULT_DEVICE."""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import datetime

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import LlamaConfig, LlamaForCausalLM

import respool
from tests.support.diffusion import make_pipeline
from tests.support.factories import CALLS, factory_named, where
from tests.support.twins import WARM_UP, assert_same, summary

VARIABLE = "RESPOOL_AUDIT_DEFAULT_DEVICE"
NAMES = {factory_named(name): name for name in CALLS}


class Reference(TorchFunctionMode):
    """The plain way to audit."""

    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in NAMES and (kwargs or {}).get("device") is None:
            frame = sys._getframe(1)
            while frame.f_code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep):
                frame = frame.f_back
            self.counts[frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, NAMES[func]] += 1
        return func(*args, **(kwargs or {}))


def counts(sites):
    return {(site.file, site.line, site.function, site.factory): site.count for site in sites}


def blocks(log):
    return [[line.split("\t") for line in block.split("\n")] for block in log.read_text().split("\n\n")[:-1]]


def work():
    torch.ones(1, device="cpu")
    made = torch.ones(1, device=None)
    for _ in range(3):
        torch.zeros(1)
    return made


LINE = work.__code__.co_firstlineno
WORK = [
    respool.FactorySite(__file__, LINE + 4, "work", "torch.zeros", 3),
    respool.FactorySite(__file__, LINE + 2, "work", "torch.ones", 1),
]


class Model(nn.Module):
    def forward(self, x):
        return x + 1, torch.arange(3) + 1

    def generate(self, x):
        return where(), self(x), self(x)


@pytest.mark.parametrize("default", [nullcontext, respool.default_device, torch.device, lambda _: Reference()])
def test_it_counts_each_call_once_and_leaves_the_default_in_force(default):
    with default("meta"):
        expected = where()
        with respool.audit_default_device() as audit:
            assert work().device.type == expected
        work()
    assert audit.sites == WORK and audit.unaffected == []


@pytest.mark.filterwarnings("ignore:torch.range is deprecated", "ignore:Sparse ")
def test_every_factory_is_counted():
    with respool.audit_default_device() as audit:
        for call in CALLS.values():
            call()
            call(device="cpu")
    assert sorted((site.factory, site.count) for site in audit.sites) == sorted((name, 1) for name in CALLS)


def test_a_call_inside_torch_belongs_to_the_line_that_called_torch():
    with respool.audit_default_device() as audit:
        nn.Linear(2, 2)
    assert [(site.file, site.factory, site.count) for site in audit.sites] == [(__file__, "torch.empty", 2)]


def test_constructors_that_ignore_the_default_are_listed_apart():
    array, x = np.ones(2), torch.ones(2)
    with respool.default_device("meta"), respool.audit_default_device() as audit:
        for _ in range(100):  # also once the interpreter has specialised the calls
            made = [torch.from_numpy(array), torch.Tensor([1]), torch.LongTensor(2), torch.from_dlpack(array)]
            made += [torch.frombuffer(array, dtype=torch.int8), torch.normal(0, 1, (2,)), torch.normal(x, 1)]
    assert {tensor.device.type for tensor in made} == {"cpu"} and audit.sites == []
    names = ["from_numpy", "Tensor", "LongTensor", "from_dlpack", "frombuffer", "normal"]
    assert {site.factory: site.count for site in audit.unaffected} == {f"torch.{name}": 100 for name in names}


def test_it_follows_threads_old_and_new_and_nests():
    with ThreadPoolExecutor(1) as old:
        old.submit(work).result()
        with respool.audit_default_device() as outer:
            old.submit(work).result()
            with respool.audit_default_device() as inner, ThreadPoolExecutor(2) as new:
                list(new.map(lambda _: work(), range(4)))
    assert [site.count for site in outer.sites] == [15, 5] and [site.count for site in inner.sites] == [12, 4]


def test_the_log_gets_a_block_each_time_also_after_an_error(tmp_path, capsys):
    log = tmp_path / "audit.log"
    with respool.audit_default_device(log, "first\trun"):
        work()
    with pytest.raises(KeyError), respool.audit_default_device(log=str(log)):
        torch.Tensor(1)
        raise KeyError
    (heading, *rows), (second_heading, second_row) = blocks(log)
    assert datetime.fromisoformat(heading.pop(1)).tzinfo and heading == ["audit", "ok", r"first\trun"]
    assert rows == [["default", str(s.count), s.factory, f"{__file__}:{s.line}", "work"] for s in WORK]
    assert second_heading[2:] == ["raised KeyError", ""] and second_row[:3] == ["unaffected", "1", "torch.Tensor"]
    assert capsys.readouterr().err.splitlines() == [
        rf"respool: first\trun: 4 calls at 2 sites relied on the default device (see {log})",
        f"respool: 0 calls at 0 sites relied on the default device, and 1 call at 1 site ignored it (see {log})",
    ]


def test_a_bad_log_fails_on_entry(tmp_path, monkeypatch):
    for log in (tmp_path / "missing" / "audit.log", tmp_path):
        with pytest.raises(OSError, match=f"log cannot be written: .*{log}"), respool.audit_default_device(log):
            pytest.fail("the body ran")
    with pytest.raises(TypeError, match="log must name a file, not 1"), respool.audit_default_device(1):
        pytest.fail("the body ran")
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    model = Model()
    with pytest.raises(OSError, match=f"{VARIABLE} names cannot be written: Is a directory"):
        respool.accelerate(model)
    assert "not accelerated" in str(respool.explain(model))


def test_an_audited_call_runs_its_python_and_replay_resumes():
    model, x = respool.accelerate(Model(), fallback="error"), torch.ones(2)
    for _ in range(WARM_UP + 1):
        model(x)
    with respool.audit_default_device() as audit:
        for _ in range(50):
            model(x)
    assert [(site.function, site.count) for site in audit.sites] == [("forward", 50)]
    assert summary(model)["replayed_calls"] == 1 and "is being audited" in str(respool.explain(model))
    model(x)
    assert summary(model)["replayed_calls"] == 2 and "audited" not in str(respool.explain(model))


def test_the_variable_audits_each_outer_call_and_overrides_device_explicit(tmp_path, monkeypatch):
    log = tmp_path / "audit.log"
    monkeypatch.setenv(VARIABLE, str(log))
    model, x = respool.accelerate(Model(), device_explicit=True), torch.ones(2)
    function = respool.accelerate(work)
    with respool.default_device("meta"):
        assert all(model(x)[1].is_meta for _ in range(WARM_UP + 2))
        assert model.generate(x)[0] == "meta" and function().is_meta
        with pytest.raises(TypeError, match="missing 1 required"):
            model()
    respool.restore(model).generate(x)
    found = [(*heading[2:], [row[1] for row in rows]) for heading, *rows in blocks(log)]
    assert found[: WARM_UP + 2] == [("ok", "Model", ["1"])] * (WARM_UP + 2)
    assert found[WARM_UP + 2 :] == [
        ("ok", "Model.generate", ["2", "1"]),
        ("ok", "work", ["3", "1"]),
        ("raised TypeError", "Model", []),
    ]


def llama_run(device):
    config = LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    model = LlamaForCausalLM(config).to(device).eval()
    ids = torch.ones(1, 4, dtype=torch.long, device=device)
    return model, lambda: model.generate(ids, max_new_tokens=6, min_new_tokens=6, num_beams=2)


def pipeline_run(device):
    pipeline = make_pipeline(device)
    seeded = lambda: torch.Generator().manual_seed(0)  # noqa: E731
    return pipeline, lambda: pipeline("a fox", num_inference_steps=2, generator=seeded(), output_type="pt").images


@pytest.mark.parametrize("build", [llama_run, pipeline_run])
def test_real_models_have_the_sites_that_a_plain_mode_finds(build, device):
    def build_and_run(prepare):
        torch.manual_seed(0)
        target, run = build(device)
        prepare(target)
        return run()

    expected = build_and_run(lambda target: target)  # which also does the lazy imports
    with Reference() as reference:
        build_and_run(lambda target: target)
    with respool.audit_default_device() as audit:
        actual = build_and_run(respool.accelerate)
    assert_same(actual, expected)
    assert len(reference.counts) >= 5 and counts(audit.sites) == reference.counts


@pytest.mark.parametrize("build", [llama_run, pipeline_run])
def test_real_models_with_device_explicit_do_not_see_the_default(build, device):
    target, run = build(device)
    expected = run()
    respool.accelerate(target, device_explicit=True)
    with torch.device("meta"):
        actual = run()
    respool.restore(target)
    assert_same(actual, expected)
