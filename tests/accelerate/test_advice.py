"""What explain advises: only what its reader can do, and what helps."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import textwrap
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import respool
from tests.support.budgets import memory, rows, share_of, stack
from tests.support.diffusion import make_pipeline, make_vae
from tests.support.twins import WARM_UP, Twins, summary

NEW_SIZES = range(3, 30)

LAYER = """
import threading, time
import numpy, torch

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.seen, self.text, self.lock = set(), "", threading.Lock()

    def forward(self, x):
        {}
        return self.linear(x)
"""

# A line that keeps a layer eager, and the start of the advice for whoever can edit it.
CAUSES = {
    "time.time()": "Move the call",
    "self.seen.add(len(self.seen))": "Do that outside the forward, or keep the state in an attribute",
    "self.text += 'I'": "Do that outside the forward, or store only tensors and numbers",
    "self.lock.acquire(); x = x + 1; self.lock.release()": "Take the lock",
    "x.data_ptr()": "Make that code an operator",
    "x = x + torch.from_numpy(numpy.ones(4, 'f'))": "Make the tensor once",
    "torch.default_generator.manual_seed(0)": "Seed outside",
}


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.blocks, self.head = nn.Sequential(layer(), layer()), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.blocks(x))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a source as the program's own, or as an installed package."""

    def load(source, package=None):
        path = tmp_path / "site-packages" / package / "code.py" if package else tmp_path / "code.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(f"{package or 'program'}.code", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load


def accelerated(target, sizes=(2,) * 20):
    """After a call at each size: what explain prints, and its regions by path."""
    fast = respool.accelerate(target)
    for size in sizes:
        fast(torch.randn(size, 4))
    return str(respool.explain(fast)), {each["module"]: each for each in summary(fast)["regions"]}


@pytest.mark.parametrize("line", CAUSES)
def test_only_the_owner_of_a_line_is_told_to_change_it(load, line):
    text, regions = accelerated(Net(load(LAYER.format(line)).Layer))
    assert regions["blocks.0"]["advice"].startswith(CAUSES[line]) and text.count(CAUSES[line]) == 1

    text, regions = accelerated(Net(load(LAYER.format(line), "somelayers").Layer))
    assert CAUSES[line] not in text and text.count("That line is in somelayers, not in your code.") == 1
    assert regions["blocks.0"]["advice"] in text and regions["blocks.0.linear"]["mode"] == "steps"


def test_one_cause_is_one_line_at_the_innermost_modules(load):
    text, _ = accelerated(Net(load(LAYER.format("self.seen.add(len(self.seen))")).Layer))
    (line,) = [line for line in text.splitlines() if " eager: " in line]
    assert line.startswith("respool: blocks.0 and 1 like it run eager: it changes the set self.seen (code.py:12).")
    assert "So do the 2 modules around them." in line


def test_a_librarys_helper_is_the_callers_to_move(load):
    helper = load("import time\ndef tick():\n    time.time()", "progress")

    class Ticking(nn.Module):
        def forward(self, x):
            helper.tick()
            return x + 1

    assert accelerated(Ticking())[1][""]["advice"].startswith("Move the call")


def test_an_installed_program_owns_its_code(load, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__package__", "service.cli", raising=False)
    text, _ = accelerated(load(LAYER.format("time.time()"), "service").Layer())
    assert "Move the call" in text


def test_comfyuis_checkout_is_a_library(load, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "comfy", types.SimpleNamespace(__path__=[str(tmp_path)]))
    assert "That line is in comfy" in accelerated(load(LAYER.format("time.time()")).Layer())[0]


def test_a_function_around_a_librarys_layer_is_told_to_accelerate_that(load):
    layer = load(LAYER.format("time.time()"), "somelayers").Layer()
    assert accelerated(lambda x: layer(x) + 1)[0].endswith("Accelerate the modules that it calls too.")


def test_the_error_has_the_same_advice(load):
    model = respool.accelerate(Net(load(LAYER.format("time.time()"), "somelayers").Layer), fallback="error")
    with pytest.raises(respool.FallbackError, match="That line is in somelayers, not in your code"):
        for _ in range(4):
            model(torch.randn(2, 4))


def test_sizes_that_the_program_chooses_are_its_to_pad(load):
    layer = load(LAYER.format("x = x + len(range(x.shape[0]))"), "somelayers").Layer
    advice = accelerated(layer(), NEW_SIZES)[1][""]["advice"]
    assert advice.startswith("Keep to a few sizes")
    own = load(LAYER.format("x = x + len(range(x.shape[0]))")).Layer
    assert accelerated(own(), NEW_SIZES)[1][""]["advice"].startswith("Compute with it in torch's ops")


def test_sizes_that_a_library_chooses_are_not(load):
    source = LAYER.format("x = x + len(range(x.shape[0]))") + textwrap.dedent("""
        class Router(torch.nn.Sequential):
            def forward(self, x):
                time.time()
                return self[0](x[1:])
    """)
    library = load(source, "somelayers")
    _, regions = accelerated(library.Router(library.Layer()), NEW_SIZES)
    assert "keeps changing" in regions["0"]["reason"] and regions["0"]["advice"].startswith("That line is in")


class Remembering(nn.Module):
    last = None

    def forward(self, x):
        self.last = x * 2
        return self.last + 1


def test_a_store_among_threads_replays_after_the_warm_up_that_is_advised():
    def call(model):
        for _ in range(20):
            model(torch.ones(4))

    cold, warm = respool.accelerate(Remembering()), respool.accelerate(Remembering())
    call(warm)
    before, done = summary(warm)["replayed_calls"], threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (done.wait(), cold, warm))
        try:
            call(cold)
            call(warm)
        finally:
            done.set()
    assert "warm it up before other threads start" in str(respool.explain(cold))
    assert summary(warm)["replayed_calls"] == before + 20


FOREIGN = """
import respool, torch

def scale(x):
    return x * 2 + 1

scripted = [torch.jit.script(scale)] if hasattr(torch.jit, "script") else []
for inner in (*scripted, torch.compile(scale, backend="eager")):
    fast = respool.accelerate(lambda x: inner(x).relu())
    with torch.no_grad():
        for _ in range(8):
            fast(torch.ones(3))
    print(respool.explain(fast))
"""


def test_scripted_and_compiled_code_replays_with_the_variables_that_are_advised(tmp_path):
    (tmp_path / "program.py").write_text(FOREIGN)

    def run(variables):
        command = [sys.executable, tmp_path / "program.py"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stdout

    advised = dict(re.findall(r"[Ss]et (\w+)=(\d)", run({})))
    assert advised.keys() == {"TORCHDYNAMO_DISABLE", *["PYTORCH_JIT"] * hasattr(torch.jit, "script")}
    assert run(advised).count("100% of the ops of the last one") == len(advised)


class Drawing(nn.Linear):
    def forward(self, x, tag="", generator=None):
        return super().forward(x) + torch.rand(4, generator=generator)


GENERATORS = [torch.Generator() for _ in range(30)]


def replace_weight(model, x, call):
    model.weight = nn.Parameter(torch.randn(4, 4))
    model(x)


@pytest.mark.parametrize(
    ("make_call", "reason", "advice"),
    [
        (lambda model, x, call: model(x, f"request {call}"), "argument 2 keeps changing", "Keep to a few values"),
        (
            lambda model, x, call: model(x, generator=GENERATORS[call]),
            "generator keeps changing",
            "Pass one generator",
        ),
        (replace_weight, "an object that it uses, such as a weight", "Keep the same one"),
    ],
)
def test_what_keeps_changing_is_named(make_call, reason, advice):
    model = respool.accelerate(Drawing(4, 4))
    for call in range(30):
        make_call(model, torch.ones(4), call)
    (region,) = summary(model)["regions"]
    assert region["reason"].startswith(reason) and region["advice"].startswith(advice)


def test_a_loop_over_a_size_is_not_taken_for_a_branch_on_values():
    def forward(x):
        for _ in range(8):
            x = x.sin()
        return x + len(range(x.shape[0]))

    assert accelerated(forward, NEW_SIZES)[1][""]["reason"].startswith("a size or a number that keeps changing")


def test_forgetting_no_grad_warns_once_at_the_call():
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(80):  # past a cooldown
            assert twins.fast(torch.ones(4)).requires_grad
    (warning,) = caught
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert "Sequential runs eager: gradients are on. Call it under torch.no_grad()" in str(warning.message)
    twins.settle(lambda: (torch.randn(4),))


def test_forgetting_no_grad_in_another_thread_or_for_a_method_warns():
    vae = respool.accelerate(make_vae().eval())
    for _ in range(WARM_UP + 1):
        vae.decode(torch.ones(1, 4, 4, 4))
    with pytest.warns(RuntimeWarning, match="AutoencoderKL runs eager: gradients are on"), ThreadPoolExecutor() as pool:
        pool.submit(vae.decode, torch.ones(1, 4, 4, 4)).result()


def test_a_frozen_model_replays_with_gradients_on_and_does_not_warn():
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.ReLU()).requires_grad_(False))
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        twins.settle(lambda: (torch.randn(4),))


def test_a_model_that_is_used_through_its_parts_counts_their_calls():
    model = respool.accelerate(Net(nn.ReLU))
    for _ in range(WARM_UP + 2):
        model.forward(torch.randn(2, 4))
    assert str(respool.explain(model)).startswith(
        "respool: Net was used through its submodules, which replayed 4 of 10"
    )
    assert str(respool.explain(model.head)).startswith("respool: Linear replayed 2 of 5 calls whole. It is a part of")
    assert "has had no call of its own" in str(respool.explain(model.blocks[0]))
    assert str(respool.explain(model.forward)) == str(respool.explain(model))


@pytest.mark.usefixtures("slow_link")
def test_models_that_share_a_budget_have_their_own_uploads(device):
    class Pipeline:
        def __init__(self):
            self.components = {"large": stack(device, 16), "small": stack(device, 2)}

    pipe = Pipeline()
    large, small = pipe.components.values()
    respool.accelerate(pipe, budget=share_of(large, 0.5, device), device=device)
    for _ in range(8):
        large(rows(device))
    own = memory(large)["uploaded_bytes"]
    small(rows(device))
    assert memory(large)["uploaded_bytes"] == memory(pipe)["uploaded_bytes"] == own
    assert 0 < memory(small)["uploaded_bytes"] != own
    assert "The last call of large uploaded" in str(respool.explain(pipe))
    assert "shared with other models" in str(respool.explain(small))
    assert "shared with" not in str(respool.explain(pipe))


@pytest.mark.usefixtures("slow_link")
def test_a_vae_under_a_budget_is_explained_by_its_own_calls():
    pipe = respool.accelerate(make_pipeline("cpu"), budget="8MB", device="cpu")
    pipe("a", num_inference_steps=2, output_type="np")
    text = str(respool.explain(pipe.vae))
    assert text.startswith("respool: AutoencoderKL was used through its submodules, which replayed 0 of 2 calls")


def test_a_thread_of_a_package_in_another_environment_is_not_the_programs(load):
    watcher, done = load("def watch(done):\n    done.wait()", "progress"), threading.Event()
    thread = threading.Thread(target=watcher.watch, args=(done,))
    thread.start()
    try:
        assert accelerated(Remembering())[1][""]["mode"] == "steps"
    finally:
        done.set()
        thread.join()


def test_a_cache_that_only_new_sizes_fill_is_not_blamed():
    gain = functools.lru_cache(lambda rows: rows / 2)
    twins = Twins(lambda x: x.sin() * gain(len(x)))
    for size in NEW_SIZES:
        for _ in range(WARM_UP + 1 if size == NEW_SIZES[0] else 1):
            twins(torch.rand(size))
    text = str(respool.explain(twins.fast))
    assert twins.replayed > 0 and "keep changing" in text and "lru_cache" not in text, text
