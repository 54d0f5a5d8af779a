"""Real models on traffic whose sizes never repeat replay whole, with eager's bits."""

import copy
import random

import numpy as np
import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from peft import LoraConfig
from transformers import AutoModelForCTC

import respool
from tests.support.diffusion import dtype_on
from tests.support.twins import assert_same, summary

FIRST_CALLS = 12
CALLS = 32
WORDS = ("tape", "head", "rain", "fell", "on", "the", "harbour", "all", "night", "she", "counted", "steps")


def assert_replays_after_the_first_calls(accelerated, compare):
    """`compare(index)` makes one call on each side."""
    for index in range(CALLS):
        if index == FIRST_CALLS:
            before = summary(accelerated)["replayed_calls"]
        compare(index)
    account = summary(accelerated)
    assert account["calls"] == CALLS
    assert account["replayed_calls"] - before >= 0.9 * (CALLS - FIRST_CALLS), str(respool.explain(accelerated))


def texts_for(index):
    """One to five texts, of which the longest has a length that no other call has."""
    draw = random.Random(index)
    longest = 3 + index * 7 % CALLS
    lengths = [longest] + [draw.randint(1, longest) for _ in range(draw.randint(0, 4))]
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


@pytest.mark.hub
def test_minilm_through_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    fast, plain = (SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu") for _ in range(2))
    respool.accelerate(fast)

    def compare(index):
        assert np.array_equal(fast.encode(texts_for(index)), plain.encode(texts_for(index)))

    assert_replays_after_the_first_calls(fast, compare)


@pytest.mark.hub
def test_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    fast, plain = (CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu") for _ in range(2))
    respool.accelerate(fast)

    def compare(index):
        pairs = [("what fell all night", text) for text in texts_for(index)]
        assert np.array_equal(fast.predict(pairs), plain.predict(pairs))

    assert_replays_after_the_first_calls(fast, compare)


@pytest.mark.hub
def test_wav2vec2_on_clips_of_any_length():
    fast, plain = (AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h") for _ in range(2))
    respool.accelerate(fast)

    def compare(index):
        clip = torch.randn(1, 2000 + index * 7 % CALLS * 131)
        assert_same(fast(clip), plain(clip))

    assert_replays_after_the_first_calls(fast, compare)


def test_a_denoiser_with_new_prompt_lengths_and_a_new_lora_scale_in_each_call(device):
    plain = QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=16, axes_dims_rope=(8, 4, 4),
    )  # fmt: skip
    plain.add_adapter(LoraConfig(r=4, lora_alpha=3, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    torch.nn.Module.to(plain, device, dtype_on(device)).eval()
    fast = respool.accelerate(copy.deepcopy(plain))
    noise = lambda *shape: torch.randn(shape, device=device, dtype=dtype_on(device))  # noqa: E731
    scales = lambda model: [module.scaling for module in model.modules() if hasattr(module, "lora_A")]  # noqa: E731

    def compare(index):
        length = 3 + index * 7 % CALLS
        inputs = dict(
            hidden_states=noise(1, 16, 16),
            encoder_hidden_states=noise(1, length, 16),
            encoder_hidden_states_mask=torch.ones(1, length, device=device, dtype=torch.long),
            timestep=noise(1).abs(),
            img_shapes=[[(1, 4, 4)]],
            attention_kwargs={"scale": 0.3 + index / 37},
        )
        assert_same(fast(**inputs), plain(**inputs))
        assert_same(scales(fast), scales(plain))

    assert_replays_after_the_first_calls(fast, compare)
