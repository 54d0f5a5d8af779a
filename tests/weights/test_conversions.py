"""transformers' conversions, against from_pretrained."""

import pytest
import torch
from safetensors.torch import load_file

import respool
from tests.support.checkpoints import assert_load_fails, assert_same_model, save
from tests.support.twins import assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")

SMALL = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
MLP = "layers.0.mlp."


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture
def llama(transformers, tmp_path, monkeypatch):
    """Gives Llama one rule, and saves it with `changes`, in which None drops a tensor. Returns a new model."""
    from transformers import conversion_mapping, core_model_loading, modeling_utils

    def prepare(sources, targets, operations, changes):
        def rules(*_, **__):
            steps = [getattr(core_model_loading, name)(*arguments) for name, *arguments in operations]
            return [core_model_loading.WeightConverter(sources.split(), targets.split(), steps)]

        config = transformers.LlamaConfig(**SMALL)
        transformers.LlamaModel(config).save_pretrained(tmp_path)
        stored = load_file(file := tmp_path / "model.safetensors") | {MLP + k: v for k, v in changes.items()}
        save({name: tensor for name, tensor in stored.items() if tensor is not None}, tmp_path / "new").rename(file)
        for module in (conversion_mapping, modeling_utils):
            monkeypatch.setattr(module, "get_model_conversion_mapping", rules)
        return transformers.LlamaModel(config)

    return prepare


def assert_as_from_pretrained(model, folder):
    expected = type(model).from_pretrained(folder)
    with respool.meta_init():
        empty = type(model)(model.config)
    assert respool.check_meta(empty, folder) == []
    assert_same_model(respool.load_weights(empty, folder, mmap=True), expected)
    assert_same_model(respool.load_weights(type(model)(model.config), folder), expected)


def fused(tensor, **others):
    return {"both.weight": tensor, "gate_proj.weight": None, "up_proj.weight": None, **others}


def test_nomic_berts_fused_attention(transformers, tmp_path):
    model = transformers.NomicBertModel(transformers.NomicBertConfig(**SMALL))
    model.save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_as_from_pretrained(model, tmp_path)


def test_olmo_hybrids_three_convolutions(transformers, tmp_path):
    config = transformers.OlmoHybridConfig(**SMALL | {"num_hidden_layers": 4}, pad_token_id=0, eos_token_id=1)
    model = transformers.OlmoHybridModel(config)
    model.save_pretrained(tmp_path)
    assert any("q_conv1d" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_as_from_pretrained(model, tmp_path)


@pytest.mark.parametrize(("dim", "shape"), [(0, (32, 16)), (1, (16, 32)), (-1, (16, 32))])
def test_chunk(dim, shape, llama, tmp_path):
    model = llama("mlp.both", "mlp.up_proj mlp.gate_proj", [("Chunk", dim)], fused(torch.randn(shape)))
    assert_as_from_pretrained(model, tmp_path)


@pytest.mark.parametrize(("dim", "shape", "counts"), [(0, (32, 16), (32, 1)), (1, (16, 32), (2, 4))])
def test_chunks_of_scaled_fp8(dim, shape, counts, llama, tmp_path):
    weight, scale = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(counts)
    changes = fused(weight, **{"both.weight_scale": scale})
    model = llama("mlp.both", "mlp.up_proj mlp.gate_proj", [("Chunk", dim)], changes)
    mlp = respool.load_weights(model, tmp_path).layers[0].mlp
    factors = scale.repeat_interleave(shape[0] // counts[0], 0).repeat_interleave(shape[1] // counts[1], 1)
    assert_same(torch.cat([mlp.up_proj.weight.data, mlp.gate_proj.weight.data], dim), weight.float() * factors)


@pytest.mark.parametrize("dim", [0, 1])
def test_concatenate_parts_of_unequal_sizes(dim, llama, tmp_path):
    b, a = torch.randn(16, 16).split([5, 11], dim)
    rule = ("mlp.b.weight mlp.a.weight", "mlp.up_proj.weight", [("Concatenate", dim)])
    changes = {"a.weight": a, "b.weight": b, "up_proj.weight": None}
    assert_as_from_pretrained(llama(*rule, changes), tmp_path)
    file = tmp_path / "model.safetensors"
    assert_load_fails(llama(*rule, changes | {"b.weight": None}), file, "lacks the model's layers.0.mlp.up_proj.weight")
    assert_load_fails(llama(*rule, changes | {"b.weight": a}), file, "it needs transformers' conversion Concatenate")


def test_concatenate_numbered_shards(llama, tmp_path):
    changes = {f"shard_{i}.weight": torch.randn(1, 16) for i in range(16)} | {"up_proj.weight": None}
    assert_as_from_pretrained(
        llama("mlp.shard_*.weight", "mlp.up_proj.weight", [("Concatenate", 0)], changes), tmp_path
    )


@pytest.mark.parametrize("check_dims", [False, True])
@pytest.mark.parametrize("name", ["up_proj.weight", "turned.weight"])
def test_transpose_a_square(name, check_dims, llama, tmp_path):
    changes = {"up_proj.weight": None} | {name: torch.randn(16, 16)}
    model = llama(f"mlp.{name}", "mlp.up_proj.weight", [("Transpose", 0, 1, check_dims)], changes)
    assert_as_from_pretrained(model, tmp_path)


def test_a_load_hook_is_not_given_a_tensor_that_should_be_transposed(llama, tmp_path):
    model = llama("mlp.up_proj.weight", "mlp.up_proj.weight", [("Transpose", 0, 1)], {})
    model.layers[0].mlp.register_load_state_dict_pre_hook(lambda *_: None)
    assert_load_fails(model, tmp_path / "model.safetensors", "lacks the model's layers.0.mlp.up_proj.weight")


def test_any_other_conversion_is_refused(llama, tmp_path):
    model = llama("mlp.both", "mlp.up_proj mlp.gate_proj", [("Interleave",), ("Chunk",)], fused(torch.randn(32, 16)))
    for each in (model, torch.compile(model, backend="eager")):
        message = "both.weight: it needs transformers' conversion Interleave and Chunk"
        assert_load_fails(each, tmp_path / "model.safetensors", message)
