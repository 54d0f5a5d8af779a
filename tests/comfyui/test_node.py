"""The ComfyUI node gives the latent of a run without it, replays whole, and leaves nothing on the shared module."""

import gc
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import respool
from respool._model.entries import SLOT, entry_of
from tests.comfyui import stand_in
from tests.comfyui.stand_in import MODEL, SAMPLER, Cancelled, Patcher, sample, with_lora
from tests.support.twins import assert_same, has_live_entry


@pytest.fixture
def flow(package):
    return package.workflow()


def with_patch(patcher, patch):
    other = patcher.clone()
    other.patches[0] = patch
    return other


def test_the_node_is_described(package):
    node = package.NODE_CLASS_MAPPINGS["RespoolAccelerate"]
    assert node.INPUT_TYPES() == {"required": {"model": ("MODEL",)}, "hidden": {"node_id": "UNIQUE_ID"}}
    assert node.RETURN_TYPES == ("MODEL",)
    assert list(package.NODE_DISPLAY_NAME_MAPPINGS) == list(package.NODE_CLASS_MAPPINGS)


@pytest.mark.parametrize("negative", [False, True])
def test_later_runs_replay_from_their_first_step(package, device, negative):
    flow = package.workflow(device=device)
    fast = flow.accelerate(flow.loaded)
    runs = [flow.check(fast, seed=seed, negative=negative) for seed in range(4)]
    assert runs[0][-1] and not runs[0][0]
    assert all(runs[2]) and all(runs[3])


def test_other_sizes_and_step_counts(package, device):
    flow = package.workflow(device=device)
    fast = flow.accelerate(flow.loaded)
    runs = [flow.check(fast, tokens=4 + index, steps=10 - index) for index in range(6)]
    assert all(run[-1] for run in runs)
    assert all(runs[-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("low_vram", [False, True])
@pytest.mark.parametrize("is_node_first", [False, True])
def test_loras_that_keep_changing(package, device, is_node_first, low_vram, dtype):
    flow = package.workflow(device=device, dtype=dtype)
    fast = flow.accelerate(flow.loaded)
    for strength in (1.0, 0.5, 0.25, 1.0, 0.0, -1.0, 0.7, 0.1):
        patched = with_lora(fast, strength) if is_node_first else flow.accelerate(with_lora(flow.loaded, strength))
        assert flow.check(patched, with_lora(flow.plain, strength), low_vram=low_vram)[-1]


def test_a_weight_that_is_patched_in_place_keeps_its_plans(flow):
    fast = flow.accelerate(flow.loaded)
    for _ in range(2):
        flow.check(fast)
    for patcher in (fast, flow.plain):
        patcher.layers()[0].weight.mul_(0.5)
    assert all(flow.check(fast))


def block_patch(patcher, scale):
    return with_patch(patcher, lambda block, x, options: block(x) * scale + options["block_index"])


def patch_for_early_steps(patcher, scale):
    return with_patch(patcher, lambda block, x, options: block(x) * (scale if options["sigmas"].item() > 0.8 else 1))


def model_wrapper(patcher, scale):
    other = patcher.clone()
    other.add_wrapper_with_key(MODEL, "other", lambda executor, x, *args: executor(x * scale, *args))
    return other


def sampler_wrapper(patcher, scale):
    other = patcher.clone()
    other.add_wrapper_with_key(SAMPLER, "other", lambda run, guider, sigmas, *args: run(guider, sigmas * scale, *args))
    return other


def object_patch(patcher, scale):
    other = patcher.clone()
    other.objects["blocks.1.activation"] = nn.LeakyReLU(scale)
    return other


@pytest.mark.parametrize("is_node_first", [False, True])
@pytest.mark.parametrize("patch", [block_patch, patch_for_early_steps, model_wrapper, sampler_wrapper, object_patch])
def test_other_patches(flow, patch, is_node_first):
    fast = flow.accelerate(flow.loaded)
    for scale in (0.9, 0.5):
        patched = patch(fast, scale) if is_node_first else flow.accelerate(patch(flow.loaded, scale))
        for seed in range(2):
            assert flow.check(patched, patch(flow.plain, scale), steps=12, seed=seed)[-1]
        assert flow.check(fast)[-1]


def test_a_patch_that_remembers_each_conditioning(flow):
    def remembering(patcher):
        first = {}
        return with_patch(patcher, lambda block, x, options: block(x) + first.setdefault(options["uuids"][0], x.mean()))

    fast, plain = remembering(flow.accelerate(flow.loaded)), remembering(flow.plain)
    runs = [flow.check(fast, plain, seed=seed, steps=12) for seed in range(4)]
    assert runs[0][-1]


def test_a_patch_that_cannot_replay_holds_up_no_other_clone(flow):
    def printing(patcher):
        return with_patch(patcher, lambda block, x, options: print(end="") or block(x))

    fast = flow.accelerate(flow.loaded)
    slow = printing(fast)
    assert not any(flow.check(slow, printing(flow.plain), steps=40))
    sample(slow)
    assert "2 submodules replay" in flow.shown[-1][1]
    assert flow.check(fast)[-1]


def test_clones_without_the_node_are_left_alone(flow):
    fast = flow.accelerate(flow.loaded)
    model = flow.loaded.model.diffusion_model
    assert flow.loaded.wrappers == flow.loaded.attachments == {}
    for _ in range(3):
        last = flow.check(fast)
        seen = []
        plain = sample(flow.loaded, on_step=lambda _, seen=seen: seen.extend(map(entry_of, model.modules())))
        assert_same(plain, sample(flow.plain))
        assert not any(seen) and not flow.shown
    assert all(last)


def test_the_last_of_two_nodes_counts(flow):
    fast = flow.accelerate(flow.accelerate(flow.loaded, "1"), "2")
    sample(fast)
    assert [node_id for node_id, _ in flow.shown] == ["2"]
    assert flow.check(fast)[-1]


def test_a_clone_that_has_lost_the_attachment_runs_eager(flow):
    other = flow.accelerate(flow.loaded)
    other.attachments.clear()
    assert_same(sample(other), sample(flow.plain))
    assert not flow.shown


@pytest.mark.parametrize("step", range(7))
def test_a_cancelled_run(package, device, step):
    flow = package.workflow(device=device)
    fast = flow.accelerate(flow.loaded)
    steps = []

    def press(now):
        steps.append(now)
        if now == step:
            thread = threading.Thread(target=setattr, args=(stand_in.cancel, "is_pressed", True))
            thread.start()
            thread.join()

    with pytest.raises(Cancelled):
        sample(fast, on_step=press)
    assert steps[-1] == step
    assert not any(SLOT in vars(module) for module in fast.model.diffusion_model.modules())
    assert flow.check(fast)[-1]


@pytest.mark.parametrize("how", ["all", "one layer"])
def test_plans_go_when_weights_move(package, device, how):
    flow = package.workflow(device=device)
    fast = flow.accelerate(flow.loaded)
    for _ in range(3):
        assert flow.check(fast)[-1]
        assert has_live_entry(fast.model.diffusion_model)
        flow.loaded.unload() if how == "all" else stand_in.move(fast.layers()[-1], device)
        assert not has_live_entry(fast.model.diffusion_model)


def test_weights_that_move_during_a_run(flow):
    fast = flow.accelerate(flow.loaded)
    actual = sample(fast, steps=12, on_step=lambda step: step == 5 and stand_in.move(fast.layers()[0], "cpu"))
    assert_same(actual, sample(flow.plain, steps=12))
    assert "100% of the ops of the last one" in flow.shown[-1][1]
    assert flow.check(fast)[-1]


@pytest.mark.gpu
def test_unloading_gives_the_memory_of_graphs_back(package):
    flow = package.workflow(device="cuda")
    fast = flow.accelerate(flow.loaded)

    def reserved_after_a_run(tokens):
        sample(fast, tokens=tokens, steps=12)
        assert "100% of the ops" in flow.shown[-1][1]
        fast.unload()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    small = reserved_after_a_run(8)
    assert reserved_after_a_run(1 << 16) <= small + (4 << 20)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_removed_model_is_freed(flow, has_cycle):
    fast = flow.accelerate(Patcher())
    if has_cycle:
        fast.patches[0] = lambda block, x, options, owner=fast: block(x) * len(owner.load_device)
    sample(fast)
    assert "100% of the ops" in flow.shown[-1][1]
    weight = weakref.ref(fast.layers()[0].weight.untyped_storage())
    gc.collect()
    gc.disable()
    try:
        del fast
        if has_cycle:
            gc.collect()
        assert weight() is None
    finally:
        gc.enable()


def test_a_second_model_that_comfyui_has_made_for_hooks_is_freed(flow):
    fast, second = flow.accelerate(flow.loaded), Patcher()
    second.wrappers, second.attachments = fast.wrappers, fast.attachments
    sample(second)
    assert "100% of the ops" in flow.shown[-1][1]
    weight = weakref.ref(second.layers()[0].weight.untyped_storage())
    del second
    gc.collect()
    assert weight() is None


def test_a_model_that_comfyui_uploads_on_its_own_streams_runs_eager(flow):
    sys.modules["comfy.model_management"].NUM_STREAMS = 2
    fast, seen = flow.accelerate(flow.loaded), []
    latent = sample(fast, low_vram=True, on_step=lambda _: seen.append(entry_of(fast.model.diffusion_model)))
    assert_same(latent, sample(flow.plain, low_vram=True))
    assert not any(seen) and "Denoiser runs eager: the GPU has no room" in flow.shown.pop()[1]
    assert flow.check(fast)[-1]


def test_text_stays_text_on_the_page(flow):
    flow.loaded.model.diffusion_model.__class__ = type("<b>Net</b>", (stand_in.Denoiser,), {})
    sample(flow.accelerate(flow.loaded))
    assert flow.shown[-1][1].startswith("respool: &lt;b&gt;Net&lt;/b&gt; replayed")


def test_respool_can_be_switched_off(flow, monkeypatch):
    monkeypatch.setenv("RESPOOL_DISABLE", "1")
    assert_same(sample(flow.accelerate(flow.loaded)), sample(flow.plain))
    assert "replayed" not in flow.shown[-1][1]


@pytest.mark.parametrize("backend", ["cuda", "eager"])
def test_only_compiled_kernels_of_comfy_kitchen_are_vouched_for(flow, monkeypatch, backend):
    """A vouch lasts for the life of the process, so this one is only noted."""
    vouched, keys, state = [], [], {"backend": backend}
    registry = types.SimpleNamespace(
        is_available=lambda name: name in (backend, "eager"), get_capable_backend=lambda function: state["backend"]
    )
    kitchen = types.SimpleNamespace(registry=registry, list_backends=lambda: {"cuda": {}, "eager": {}})
    operators = types.SimpleNamespace(apply_rope="rope", dequantize_fp8="fp8", unknown="unknown")
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    monkeypatch.setitem(vars(torch.ops), "comfy_kitchen", operators)
    monkeypatch.setattr(respool, "vouch", vouched.append)
    monkeypatch.setattr(respool, "register_key", keys.append)
    flow.accelerate(flow.accelerate(flow.loaded))
    assert (vouched, len(keys)) == ((["rope", "fp8"], 1) if backend == "cuda" else ([], 0))
    for key in keys:
        before = key()
        state["backend"] = "eager"
        assert key() != before
