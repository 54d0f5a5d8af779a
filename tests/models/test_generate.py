"""generate() gives eager's tokens and scores, and replays what its cache allows."""

import statistics

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    LogitsProcessor,
    LogitsProcessorList,
    WhisperForConditionalGeneration,
)

import respool
from tests.support.twins import WARM_UP, assert_same, summary

STRATEGIES = {
    "greedy": dict(do_sample=False),
    "sampled": dict(do_sample=True, temperature=0.8, top_k=20),
    "beams": dict(do_sample=False, num_beams=2),
}
# With a growing cache, each level of the model gives up in turn before the parts below it warm up.
TOKENS_TO_SETTLE = 24

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


class Progress(LogitsProcessor):
    """Notes, after each forward call of generate(), how much of it replayed."""

    def __init__(self, model):
        self.model = model
        self.replayed = summary(model)["replayed_calls"]
        self.whole, self.shares = [], []

    def __call__(self, input_ids, scores):
        now = summary(self.model)
        self.whole.append(now["replayed_calls"] > self.replayed)
        self.shares.append(now["replayed_op_share"])
        self.replayed = now["replayed_calls"]
        return scores


def generate(model, inputs, tokens, **options):
    torch.manual_seed(1)
    output = model.generate(
        **inputs,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        return_dict_in_generate=True,
        output_scores=True,
        disable_compile=True,
        **options,
    )
    return {key: output.get(key) for key in ("sequences", "scores", "sequences_scores")}


def generate_like_eager(model, requests, tokens, **options):
    """Runs the requests eager and then accelerated, and compares. Returns the progress of each, and an account."""
    expected = [generate(model, inputs, tokens, **options) for inputs in requests]
    respool.accelerate(model)
    try:
        runs = []
        for inputs, reference in zip(requests, expected, strict=True):
            runs.append(Progress(model))
            actual = generate(model, inputs, tokens, logits_processor=LogitsProcessorList(runs[-1:]), **options)
            assert_same(actual, reference)
        return runs, str(respool.explain(model))
    finally:
        respool.restore(model)


def check_static_cache(model, requests, options):
    tokens = 8
    (first, *later), account = generate_like_eager(model, requests, tokens, cache_implementation="static", **options)
    # The first call reads the prompt and allocates the cache; lazy set-up can cost one more.
    assert first.whole[WARM_UP + 2 :] == [True] * (tokens - WARM_UP - 2), account
    for run in later:
        assert run.whole[1:] == [True] * (tokens - 1), account


def check_default_cache(model, inputs, options, settled_tokens=3):
    (run,), account = generate_like_eager(model, [inputs], TOKENS_TO_SETTLE + settled_tokens, **options)
    # A few steps run eager to be timed or recorded again, and which ones depends on the clock.
    assert statistics.median(run.shares[TOKENS_TO_SETTLE:]) >= 0.55, f"{account}\nby step: {run.shares}"


def prompt(length=6, padding=0, device="cpu"):
    """One row, or two of which the second is padded on the left."""
    input_ids = torch.randint(3, 500, (2 if padding else 1, length), device=device)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[-1, :padding] = 0
    return dict(input_ids=input_ids, attention_mask=attention_mask)


@pytest.fixture
def llama(device):
    config = LlamaConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=500,
        pad_token_id=0,
    )
    return LlamaForCausalLM(config).to(device, torch.float32 if device == "cpu" else torch.bfloat16).eval()


@every_strategy
def test_llama_with_a_static_cache_replays_decode_steps_whole(llama, device, strategy):
    check_static_cache(llama, [prompt(device=device) for _ in range(2)], STRATEGIES[strategy])


def test_llama_with_a_static_cache_replays_a_padded_batch(llama, device):
    check_static_cache(llama, [prompt(padding=padding, device=device) for padding in (2, 3)], STRATEGIES["greedy"])


def test_llama_with_a_static_cache_keeps_replaying_over_many_requests(llama, device):
    check_static_cache(llama, [prompt(device=device) for _ in range(10)], STRATEGIES["greedy"])


@every_strategy
def test_llama_with_the_default_cache_replays_most_ops(llama, device, strategy):
    check_default_cache(llama, prompt(device=device), STRATEGIES[strategy])


@pytest.fixture(scope="module")
def distilgpt2():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.generation_config.pad_token_id = model.generation_config.eos_token_id
    return model


@pytest.mark.hub
@every_strategy
def test_distilgpt2_with_a_static_cache_replays_decode_steps_whole(distilgpt2, strategy):
    check_static_cache(distilgpt2, [prompt()], STRATEGIES[strategy])


@pytest.mark.hub
@every_strategy
def test_distilgpt2_with_the_default_cache_replays_most_ops(distilgpt2, strategy):
    check_default_cache(distilgpt2, prompt(), STRATEGIES[strategy])


@pytest.fixture(scope="module")
def whisper():
    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def speech():
    return dict(input_features=torch.randn(1, 80, 3000), language="en", task="transcribe")


@pytest.mark.hub
@every_strategy
def test_whisper_with_a_static_cache_replays_decode_steps_whole(whisper, strategy):
    check_static_cache(whisper, [speech()], STRATEGIES[strategy])


@pytest.mark.hub
@every_strategy
def test_whisper_with_the_default_cache_replays_most_ops(whisper, strategy):
    check_default_cache(whisper, speech(), STRATEGIES[strategy])


@pytest.mark.hub
def test_whisper_with_the_default_cache_keeps_replaying_in_a_long_request(whisper):
    check_default_cache(whisper, speech(), STRATEGIES["greedy"], settled_tokens=60)
