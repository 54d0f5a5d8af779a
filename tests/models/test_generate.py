"""generate() gives eager's tokens and scores, and replays whole with any cache."""

import threading

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    CompileConfig,
    DynamicCache,
    Gemma3ForCausalLM,
    Gemma3TextConfig,
    LlamaConfig,
    LlamaForCausalLM,
    LogitsProcessor,
    LogitsProcessorList,
    MistralConfig,
    MistralForCausalLM,
    TextIteratorStreamer,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

import respool
from tests.support.object_graphs import describe_graph
from tests.support.twins import WARM_UP, assert_same, summary

STRATEGIES = {
    "greedy": dict(do_sample=False),
    "sampled": dict(do_sample=True, temperature=0.8, top_k=20),
    "beams": dict(do_sample=False, num_beams=2),
}

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


class Progress(LogitsProcessor):
    """Notes, after each forward call of generate(), whether it replayed whole."""

    def __init__(self, model):
        self.model = model
        self.replayed = summary(model)["replayed_calls"]
        self.whole = []

    def __call__(self, input_ids, scores):
        now = summary(self.model)
        self.whole.append(now["replayed_calls"] > self.replayed)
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
        **options,
    )
    return {key: output.get(key) for key in ("sequences", "scores", "sequences_scores")}


def generate_like_eager(model, requests, tokens, **options):
    """Runs the requests eager and then accelerated, and compares. Returns the progress of each, and an account."""
    expected = [generate(model, inputs, tokens, disable_compile=True, **options) for inputs in requests]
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


def check_default_cache(model, requests, options, tokens=16):
    runs, account = generate_like_eager(model, requests, tokens, **options)
    assert_mostly_whole([whole for run in runs[2:] for whole in run.whole], account)


def assert_mostly_whole(calls, account):
    assert len(calls) >= 20 and sum(calls) >= 0.9 * len(calls), f"{account}\nby call: {calls}"


def prompt(length=6, padding=0, device="cpu"):
    """One row, or two of which the second is padded on the left."""
    input_ids = torch.randint(3, 500, (2 if padding else 1, length), device=device)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[-1, :padding] = 0
    return dict(input_ids=input_ids, attention_mask=attention_mask)


@pytest.fixture
def llama(device):
    return small(LlamaForCausalLM, LlamaConfig, device)


def small(model_type, config_type, device, **options):
    config = config_type(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=500,
        pad_token_id=0,
        **options,
    )
    return model_type(config).to(device, torch.float32 if device == "cpu" else torch.bfloat16).eval()


@every_strategy
def test_llama_with_a_static_cache_replays_decode_steps_whole(llama, device, strategy):
    check_static_cache(llama, [prompt(device=device) for _ in range(2)], STRATEGIES[strategy])


def test_llama_with_a_static_cache_replays_a_padded_batch(llama, device):
    check_static_cache(llama, [prompt(padding=padding, device=device) for padding in (2, 3)], STRATEGIES["greedy"])


def test_llama_with_a_static_cache_keeps_replaying_over_many_requests(llama, device):
    check_static_cache(llama, [prompt(device=device) for _ in range(10)], STRATEGIES["greedy"])


def test_an_accelerated_model_is_not_compiled_for_a_static_cache(llama, device, monkeypatch):
    config = CompileConfig()
    config._compile_all_devices = True  # as transformers does by itself on a GPU
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    options = dict(cache_implementation="static", compile_config=config)
    generate(respool.accelerate(llama), prompt(device=device), 8, **options)
    assert not compiled and summary(llama)["replayed_calls"] > 0
    generate(respool.restore(llama), prompt(device=device), 8, **options)
    assert len(compiled) == 1


def prompts(device="cpu", padding=0):
    return [prompt(length, padding, device) for length in (6, 11, 9, 17, 7)]


@every_strategy
@pytest.mark.parametrize("padding", [0, 2])
def test_llama_with_the_default_cache_replays_whole(llama, device, strategy, padding):
    check_default_cache(llama, prompts(device, padding), STRATEGIES[strategy])


@pytest.mark.parametrize(
    ("model_type", "config_type", "options"),
    [
        (MistralForCausalLM, MistralConfig, {}),
        (
            Gemma3ForCausalLM,
            Gemma3TextConfig,
            dict(head_dim=16, layer_types=["sliding_attention", "full_attention"] * 2),
        ),
    ],
    ids=["sliding", "hybrid"],
)
def test_a_sliding_window_that_fills_in_mid_generation(model_type, config_type, options, device):
    model = small(model_type, config_type, device, sliding_window=24, **options)
    check_default_cache(model, prompts(device), STRATEGIES["greedy"], tokens=32)


class Spelling:
    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)


def test_a_streamer_that_is_read_on_another_thread(llama, device):
    def stream(inputs):
        streamer = TextIteratorStreamer(Spelling(), timeout=60)
        options = dict(streamer=streamer, min_new_tokens=16, max_new_tokens=16)
        thread = threading.Thread(target=llama.generate, kwargs=inputs | options)
        thread.start()
        texts = list(streamer)
        thread.join()
        return texts

    requests = prompts(device)
    expected = list(map(stream, requests))
    respool.accelerate(llama)
    assert list(map(stream, requests)) == expected
    assert summary(llama)["replayed_calls"] >= 0.9 * 16 * len(requests) - WARM_UP


@pytest.mark.hub
def test_a_chat_of_several_turns_on_one_cache():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def chat():
        cache, ids, turns = DynamicCache(config=model.config), torch.zeros(1, 0, dtype=torch.long), []
        for question in ("Name a colour.", "Why that one?", "And a fruit of that colour?", "Thanks!", "Sum it up."):
            text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            ids = torch.cat([ids, tokenizer(text, return_tensors="pt").input_ids], 1)
            inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), past_key_values=cache)
            progress = Progress(model)
            output = generate(model, inputs, 12, logits_processor=LogitsProcessorList([progress]))
            ids = output["sequences"]
            turns.append((output, describe_graph(cache), progress.whole))
        return turns

    expected = chat()
    respool.accelerate(model)
    actual = chat()
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours[0], theirs[0])
        assert ours[1] == theirs[1]
    assert_mostly_whole([whole for turn in actual[2:] for whole in turn[2]], str(respool.explain(model)))


@pytest.mark.hub
def test_flan_t5_with_beams():
    name = "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = ["Translate to German: " + "the house is small and old. " * count for count in (1, 3, 2, 5, 4)]
    requests = [dict(tokenizer(text, return_tensors="pt")) for text in texts]
    check_default_cache(AutoModelForSeq2SeqLM.from_pretrained(name), requests, dict(num_beams=3), tokens=12)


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
def test_distilgpt2_with_the_default_cache_replays_whole(distilgpt2, strategy):
    check_default_cache(distilgpt2, prompts(), STRATEGIES[strategy], tokens=12)


@pytest.fixture(scope="module")
def whisper():
    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def speech(seconds=3):
    time = torch.arange(16000 * seconds) / 16000
    sound = (time * (900 + 400 * time.sin())).sin() / 4 + torch.randn_like(time) / 20
    features = WhisperFeatureExtractor()(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    return dict(input_features=features, language="en", task="transcribe")


@pytest.mark.hub
@every_strategy
def test_whisper_with_a_static_cache_replays_decode_steps_whole(whisper, strategy):
    check_static_cache(whisper, [speech()], STRATEGIES[strategy])


@pytest.mark.hub
@every_strategy
def test_whisper_on_clips_of_several_lengths_replays_whole(whisper, strategy):
    check_default_cache(whisper, [speech(seconds) for seconds in (2, 9, 5, 20)], STRATEGIES[strategy])
