"""Under dynamic VRAM the node replays with the weights that ComfyUI has put on the GPU, and keeps none there."""

import ctypes
import sys
import types

import pytest
import torch

import respool
from respool._model.entries import SLOT
from tests.comfyui import stand_in
from tests.comfyui.stand_in import Cancelled, apply_model, sample, with_lora
from tests.support.twins import assert_same, has_live_entry, summary

STEPS = 12


@pytest.fixture
def flow(package, device):
    return package.workflow(device=device, dynamic=True)


def assert_nothing_is_left(patcher):
    model = patcher.model.diffusion_model
    assert not any(patcher.space.pins) and not has_live_entry(model)
    assert not any({SLOT, "_prefetch"} & set(vars(module)) for module in model.modules())


def call_once(patcher):
    x = torch.ones(6, stand_in.WIDTH, device=patcher.load_device)
    return apply_model(patcher, x, x[0], dict(wrappers={}, patches={}, sigmas=x[0, :1]))


def check(flow, fast, plain, on_step=lambda patcher, step: None, steps=STEPS, **options):
    """Compares one run's latents, and returns what the node has shown."""
    latents = [
        sample(patcher, steps=steps, on_step=lambda step, patcher=patcher: on_step(patcher, step), **options)
        for patcher in (fast, plain)
    ]
    assert_same(*latents)
    assert latents[0].isfinite().all()
    assert_nothing_is_left(fast)
    return flow.shown.pop()[1]


@pytest.mark.parametrize("is_node_first", [False, True])
def test_each_run_replays_with_its_own_lora(flow, is_node_first):
    fast = flow.accelerate(flow.loaded)
    for tokens, strength in [(6, 1.0), (6, 0.5), (9, 0.5), (6, 0.0)]:
        patched = with_lora(fast, strength) if is_node_first else flow.accelerate(with_lora(flow.loaded, strength))
        text = check(flow, patched, with_lora(flow.plain, strength), tokens=tokens)
        assert patched.is_dynamic() and "calls whole, and 100% of the ops" in text and "replayed 0" not in text


def test_a_layer_that_is_never_used(flow):
    for patcher in (flow.loaded, flow.plain):
        patcher.model.diffusion_model.unused = stand_in.Layer()
    assert "100% of the ops" in check(flow, flow.accelerate(flow.loaded), flow.plain)


def test_weights_that_do_not_fit(flow):
    flow.loaded.space.room = 2
    assert "runs eager: the GPU has no room" in check(flow, flow.accelerate(flow.loaded), flow.plain)


def test_weights_are_not_pinned_where_a_step_may_need_their_memory(flow):
    sys.modules["comfy.model_management"].get_free_memory = lambda device: 100
    assert "runs eager: the GPU has no room" in check(flow, flow.accelerate(flow.loaded), flow.plain)


@pytest.mark.parametrize("is_for_long", [False, True])
@pytest.mark.parametrize("when", [2, 4, 8])
def test_memory_can_be_taken_back_between_any_two_calls(flow, when, is_for_long):
    def take_back(patcher, step):
        assert not any(patcher.space.pins)
        if step == when == 8 and patcher is not flow.plain:
            assert summary(patcher.model.diffusion_model)["replayed_calls"] > 0
        if step == when:
            patcher.space.lower(1)
            patcher.space.lower(1 if is_for_long else patcher.space.room)

    assert "has taken its weights back" in check(flow, flow.accelerate(flow.loaded), flow.plain, take_back)


def test_a_model_that_prefetches_its_own_blocks_is_left_alone(flow):
    queues = sys.modules["comfy.model_prefetch"].PREFETCH_QUEUES
    flow.loaded.model.diffusion_model.register_forward_pre_hook(lambda model, _: queues.append(SLOT in vars(model)))
    assert "weights of each block itself" in check(flow, flow.accelerate(flow.loaded), flow.plain)
    assert queues == [False] * STEPS


def test_another_clone_that_runs_between_steps_has_its_own_weights(flow):
    results = []

    def run_other(patcher, step):
        if step == 8:
            assert patcher is flow.plain or summary(patcher.model.diffusion_model)["replayed_calls"] > 0
            other = with_lora(patcher, 2.0)
            other.wrappers = {}
            other.load()
            results.append(call_once(other))
            patcher.load()

    assert "has taken its weights back" in check(flow, flow.accelerate(flow.loaded), flow.plain, run_other)
    assert_same(*results)


def test_a_copy_of_the_model_with_the_same_attachment_is_left_alone(flow):
    fast, marked = flow.accelerate(flow.loaded), []
    copy = stand_in.Patcher(fast.load_device, dynamic=True)
    copy.wrappers, copy.attachments = fast.wrappers, fast.attachments
    copy.model.diffusion_model.register_forward_hook(lambda *_: marked.append(hasattr(fast.layers()[0], "_prefetch")))
    copy.load()
    assert "100% of the ops" in check(flow, fast, flow.plain, lambda patcher, step: call_once(copy))
    assert marked and not any(marked)


def test_a_cancelled_run(flow):
    fast = flow.accelerate(flow.loaded)
    with pytest.raises(Cancelled):
        sample(fast, steps=STEPS, on_step=lambda step: setattr(stand_in.cancel, "is_pressed", step == 8))
    assert_nothing_is_left(fast)
    assert "100% of the ops" in check(flow, fast, flow.plain)


def test_a_short_run_is_left_alone(flow):
    assert "Start ComfyUI with --disable-dynamic-vram" in check(flow, flow.accelerate(flow.loaded), flow.plain, steps=4)


def test_a_comfyui_that_cannot_prefetch(flow):
    del sys.modules["comfy.ops"].resolve_cast_module_with_vbar
    assert "Update ComfyUI" in check(flow, flow.accelerate(flow.loaded), flow.plain)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("level", "background"), [(4, None), (5, False), (0, False)], ids=["info", "debug", "all"])
def test_no_background_thread_meets_a_library_that_logs_allocations(package, monkeypatch, level, background, dynamic):
    library = types.SimpleNamespace(log_level=ctypes.pointer(ctypes.c_int(level)))
    monkeypatch.setitem(sys.modules, "comfy_aimdo.control", types.SimpleNamespace(lib=library))
    options, make = [], respool.Acceleration
    monkeypatch.setattr(respool, "Acceleration", lambda model, **given: options.append(given) or make(model, **given))
    flow = package.workflow(dynamic=dynamic)
    sample(flow.accelerate(flow.loaded), steps=STEPS)
    assert options == [{"background": background}] and "100% of the ops" in flow.shown[-1][1]
