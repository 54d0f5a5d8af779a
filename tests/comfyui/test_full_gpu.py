"""On a nearly full GPU ComfyUI chooses as it would without the memory of plans."""

import sys
import weakref

import pytest
import torch

import respool
from tests.comfyui import stand_in
from tests.comfyui.stand_in import APPLY, BYTES_PER_VALUE, WIDTH, sample
from tests.support.twins import WARM_UP, assert_same

STEPS, TOKENS = 12, 6
ONE = BYTES_PER_VALUE * TOKENS * WIDTH  # the estimate for one prompt
PLANS = 2 * ONE
BATCH = 3 * ONE  # what must be free for two prompts to share a call


class Gpu:
    """Its free memory is less while plans live that have seen a few calls."""

    def __init__(self, package, monkeypatch, dynamic=False):
        self.flow = package.workflow(dynamic=dynamic)
        self.fast, self.free = self.flow.accelerate(self.flow.loaded), 1 << 30
        self.memory = sys.modules["comfy.model_management"]
        self.memory.get_free_memory = lambda device: self.free - PLANS * self._has_plans()
        self._is_fast = True
        self._calls = calls = weakref.WeakKeyDictionary()

        class Counted(respool.Acceleration):
            def __enter__(self):
                calls.setdefault(self, 0)
                super().__enter__()

        monkeypatch.setattr(respool, "Acceleration", Counted)

    def _has_plans(self):
        return self._is_fast and any(calls > WARM_UP for calls in self._calls.values())

    def run(self, patcher, **options):
        """Returns the latent, and each call's rows."""
        rows, patcher, self._is_fast = [], patcher.clone(), patcher is self.fast

        def count(executor, x):
            rows.append(len(x))
            for acceleration in self._calls:
                self._calls[acceleration] += self._is_fast
            return executor(x)

        patcher.add_wrapper_with_key(APPLY, "count", count)
        return sample(patcher, TOKENS, STEPS, **options), rows

    def check(self, negative="batched", **options):
        """Returns the rows of the calls, which are the same without the node, and what the node has shown."""
        expected = self.run(self.flow.plain, negative=negative, **options)
        assert_same(self.run(self.fast, negative=negative, **options), expected)
        return set(expected[1]), self.flow.shown.pop()[1]


@pytest.fixture(params=[False, True], ids=["static", "dynamic"])
def gpu(package, monkeypatch, request):
    return Gpu(package, monkeypatch, dynamic=request.param)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    ("free", "rows", "shown"),
    [
        (2 * (BATCH + PLANS), 2 * TOKENS, "100% of the ops"),
        (BATCH + PLANS - 1, 2 * TOKENS, "could change how ComfyUI batches"),
        (BATCH + 1, 2 * TOKENS, "could change how ComfyUI batches"),
        (BATCH, TOKENS, "100% of the ops"),
    ],
    ids=["room for both", "room until there are plans", "just room", "no room for a batch"],
)
def test_prompts_are_batched_as_without_the_node(gpu, is_warm, free, rows, shown):
    if is_warm:
        gpu.check()
    gpu.free = free
    actual, text = gpu.check()
    assert actual == {rows} and shown in text and "replayed 0" not in text


def test_a_reference_image_counts_towards_a_batch(gpu):
    gpu.free = 2 * BATCH + PLANS - 1
    assert gpu.check(reference=torch.empty(TOKENS, WIDTH))[0] == {2 * TOKENS}


def test_one_prompt_replays_however_full_the_gpu_is(gpu):
    gpu.free = BATCH + 1
    assert "100% of the ops" in gpu.check(negative=False)[1]


def test_plans_go_before_comfyui_moves_any_weights(package, monkeypatch):
    gpu = Gpu(package, monkeypatch)
    gpu.check()
    gpu.flow.accelerate(stand_in.Patcher())
    assert gpu.memory.free_memory(gpu.free - PLANS, "cpu") == gpu.free - PLANS
    assert gpu.memory.free_memory(gpu.free, "another device", keep_loaded=[]) == gpu.free - PLANS
    assert gpu.memory.free_memory(gpu.free - PLANS + 1, "cpu") == gpu.free
    assert "100% of the ops" in gpu.check()[1]
