"""Folders of transformers and diffusers, loaded into models built under meta_init."""

import json

import pytest
import torch
from safetensors.torch import load_file

import respool
from tests.support.checkpoints import assert_same_model, save, save_sharded
from tests.support.twins import Twins, assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")

SMALL = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)


@pytest.fixture(scope="module")
def transformers():
    """Imported late, so that running only the GPU tests does not pay for it."""
    import transformers

    return transformers


def reloaded(build, folder):
    with respool.meta_init():
        model = build()
    return respool.load_weights(model, folder).eval()


def assert_replays(model, reference, make_inputs):
    twins = Twins(model)
    twins.plain = reference.eval()
    twins.settle(make_inputs)


def test_a_sharded_llama_has_its_rotary_table_and_its_tie_and_replays(transformers, tmp_path):
    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    source = transformers.LlamaForCausalLM(config)
    source.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = reloaded(lambda: transformers.LlamaForCausalLM(config), tmp_path)
    assert_same_model(model, source)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_replays(model, source, lambda: dict(input_ids=torch.randint(64, (1, 7))))


def test_swin_has_its_masks_and_the_names_that_transformers_gives_it(transformers, tmp_path):
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    source, x = transformers.SwinForImageClassification(config).eval(), torch.randn(1, 3, 32, 32)
    source.save_pretrained(tmp_path)
    model = reloaded(lambda: transformers.SwinForImageClassification(config), tmp_path)
    assert_same_model(model, source)
    assert_same(model(x).logits, source(x).logits)


def test_a_base_model_and_one_with_a_head_read_each_others_files(transformers, tmp_path):
    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    source = transformers.LlamaForCausalLM(config)
    source.save_pretrained(tmp_path / "head")
    source.model.save_pretrained(tmp_path / "base")
    assert_same_model(reloaded(lambda: transformers.LlamaModel(config), tmp_path / "head"), source.model)
    assert_same_model(reloaded(lambda: transformers.LlamaForCausalLM(config), tmp_path / "base"), source)


def test_experts_that_are_stored_one_by_one(transformers, tmp_path):
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=11)
    source = transformers.MixtralForCausalLM(config)
    source.save_pretrained(tmp_path)
    assert_same_model(reloaded(lambda: transformers.MixtralForCausalLM(config), tmp_path), source)

    stored = load_file(tmp_path / "model.safetensors")
    del stored["model.layers.1.block_sparse_moe.experts.4.w3.weight"]
    with pytest.raises(respool.CheckpointError, match="lacks the model's model.layers.1.mlp.experts.gate_up_proj"):
        reloaded(lambda: transformers.MixtralForCausalLM(config), save(stored, tmp_path / "less.safetensors"))


def test_a_diffusers_folder_with_todays_names_and_the_first_ones(tmp_path):
    from diffusers import AutoencoderKL

    def build():
        return AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)

    source = build()
    source.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_same_model(reloaded(build, tmp_path), source)

    old = source.state_dict()
    for today, first in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        old = {name.replace(today, first): tensor for name, tensor in old.items()}
    assert_same_model(reloaded(build, save(old, tmp_path / "old.safetensors")), source)


@pytest.mark.parametrize("name", ["tuned.safetensors", "down/tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names(transformers, tmp_path, name):
    config = transformers.LlamaConfig(**SMALL)
    transformers.LlamaModel(config).save_pretrained(tmp_path)
    tuned = transformers.LlamaModel(config)
    (tmp_path / "down").mkdir()
    (save_sharded(tuned, tmp_path) if "index" in name else save(tuned, tmp_path / name)).rename(tmp_path / name)
    stored = {"limit": [0, float("inf")], **json.loads((tmp_path / "config.json").read_text())}
    (tmp_path / "config.json").write_text(json.dumps(stored | {"transformers_weights": name}))
    model = reloaded(lambda: transformers.LlamaModel(config), tmp_path)
    assert_same_model(model, transformers.LlamaModel.from_pretrained(tmp_path))
    assert_same_model(model, tuned)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layers_that_transformers_keeps_in_float32(transformers, tmp_path, dtype):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    model = reloaded(lambda: transformers.T5EncoderModel(config).to(dtype), tmp_path)
    assert_same_model(model, transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=dtype))
    assert any(parameter.dtype == torch.float32 for parameter in model.parameters()) == (dtype == torch.float16)
    real = respool.load_weights(transformers.T5EncoderModel(config).to(dtype), tmp_path)
    assert {parameter.dtype for parameter in real.parameters()} == {dtype}


def test_layers_that_diffusers_keeps_in_float32(tmp_path):
    from diffusers import WanTransformer3DModel

    def build():
        sizes = dict(num_attention_heads=2, attention_head_dim=12, text_dim=8, freq_dim=8, ffn_dim=8, num_layers=1)
        return WanTransformer3DModel(**sizes, rope_max_seq_len=8)

    build().save_pretrained(tmp_path)
    model = reloaded(lambda: build().to(torch.bfloat16), tmp_path)
    expected = WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert_same(dict(model.state_dict()), dict(expected.state_dict()))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16, torch.float32}


def test_a_librarys_own_hook_is_left_out_as_in_from_pretrained(transformers, tmp_path):
    config, totals = transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1), set()
    transformers.MambaModel(config).save_pretrained(tmp_path)
    with respool.meta_init():
        model = transformers.MambaModel(config)
    assert model._load_state_dict_pre_hooks
    respool.load_weights(model, tmp_path, mmap=True, progress=lambda _, total: totals.add(total))
    assert totals == {0}
    assert_same_model(model, transformers.MambaModel.from_pretrained(tmp_path))


@pytest.mark.hub
def test_distilgpt2_as_published(transformers):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    auto = transformers.AutoModelForCausalLM
    model = reloaded(lambda: auto.from_config(transformers.AutoConfig.from_pretrained(folder)), folder)
    reference = auto.from_pretrained(folder)
    assert_same_model(model, reference)
    # from_pretrained leaves weights at any offset of a mapped file, and their alignment changes eager's bits.
    for parameter in reference.parameters():
        parameter.data = parameter.clone()
    assert_replays(model, reference, lambda: dict(input_ids=torch.randint(50000, (1, 12))))
