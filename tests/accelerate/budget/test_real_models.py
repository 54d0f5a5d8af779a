"""Real checkpoints, diffusion loops, LoRAs and pipelines under a budget."""

import copy

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import respool
from tests.support.budgets import MARGIN, assert_streams, memory, share_of, weight_bytes
from tests.support.diffusion import Sampler, add_lora, denoise_with_dit, dtype_on, make_dit, make_pipeline
from tests.support.twins import Twins, assert_same, summary


@pytest.mark.hub
@pytest.mark.parametrize("host_budget", [None, "40MB"])
def test_distilgpt2_streams_from_its_checkpoint(host_budget):
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    with respool.meta_init():
        model, plain = (AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval() for _ in range(2))
    respool.load_weights(model, folder, "cpu", "230MB", host_budget)
    respool.load_weights(plain, folder, "cpu")
    for _ in range(5):
        ids = torch.randint(50000, (1, 12))
        assert_same(model(input_ids=ids), plain(input_ids=ids))
    assert summary(model)["replayed_calls"] == 2
    assert_streams(model)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_and_save_pretrained(device, cache, tmp_path):
    width = 128 if device == "cpu" else 1024
    config = LlamaConfig(
        hidden_size=width, intermediate_size=2 * width, num_hidden_layers=8, num_attention_heads=4, vocab_size=500,
        tie_word_embeddings=True,
    )  # fmt: skip
    model = LlamaForCausalLM(config).to(device).eval()
    twins = Twins(model, budget=share_of(model, 0.6, device))
    options = dict(max_new_tokens=24, min_new_tokens=24, cache_implementation=cache, disable_compile=True)
    ids = torch.randint(500, (1, 8), device=device)
    assert_same(model.generate(ids, **options), twins.plain.generate(ids, **options))
    assert summary(model)["replayed_op_share"] > (0.99 if cache == "static" else 0.4)
    assert_streams(model)
    assert memory(model)["resident_bytes"] > 0.2 * weight_bytes(twins.plain)
    assert memory(model)["uploaded_bytes"] <= 1.05 * memory(model)["streamed_bytes"] or cache == "dynamic"
    model.save_pretrained(tmp_path)
    assert_same(LlamaForCausalLM.from_pretrained(tmp_path).to(device).state_dict(), twins.plain.state_dict())


@pytest.mark.parametrize("share", [0.45, 0.7, 3])
def test_a_lora_is_loaded_merged_and_unloaded(device, share):
    model = make_dit(single_layers=16).to(device, dtype_on(device)).eval()
    sampler = Sampler(Twins(model, budget=share_of(model, share, device)), denoise_with_dit)
    base = sampler.run_after(lambda model: None)
    sampler.twins.edit(add_lora("a", rank=4))
    sampler.run(8, whole=2)
    merged = sampler.run_after(lambda model: (model.fuse_lora(), model.unload_lora()))
    assert not torch.equal(base, merged)
    assert (memory(model)["uploaded_bytes"] > 0) == (share < 1) or device == "cuda"


def test_the_models_of_a_pipeline_share_a_budget(device):
    fast = make_pipeline(device)
    plain = copy.deepcopy(fast)
    budget = weight_bytes(fast.unet) + 150_000 + MARGIN[device]
    assert respool.accelerate(fast, budget=budget) is fast
    uploads = []
    fast.scheduler.step = lambda *args, step=fast.scheduler.step, **kwargs: (
        uploads.append(memory(fast)["uploaded_bytes"]) or step(*args, **kwargs)
    )
    for seed, prompt in enumerate(["a red fox", "two boats", "snow"]):
        actual, expected = (
            pipeline(prompt, num_inference_steps=6, generator=torch.Generator().manual_seed(seed), output_type="pt")
            for pipeline in (fast, plain)
        )
        assert_same(actual, expected)
    assert summary(fast.unet)["replayed_calls"] >= 12
    assert memory(fast)["device_peak_bytes"] <= budget
    if device == "cpu":  # the text encoder and the VAE gave way to the denoiser
        assert uploads[-1] < 0.7 * uploads[-6]
    respool.restore(fast)
    assert_same(fast.vae.state_dict(), plain.vae.state_dict())
