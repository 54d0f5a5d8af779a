"""FP8 weights get their scales, or are refused."""

import json

import pytest
import torch
from torch import nn

import respool
from tests.support.checkpoints import assert_load_fails, holder, save
from tests.support.twins import assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")

FP8 = torch.float8_e4m3fn


def fp8(*shape, dtype=FP8):
    return (40 * torch.randn(shape)).to(dtype)


def note(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def layers(*weights, dtype=torch.bfloat16):
    return nn.Sequential(*(holder(weight=torch.zeros(weight.shape, dtype=dtype)) for weight in weights))


def scaled(weight, scale, blocks=(), dtype=torch.bfloat16):
    for axis, length in enumerate(blocks):
        scale = scale.repeat_interleave(length, axis).narrow(axis, 0, weight.shape[axis])
    return (weight.float() * scale.float()).to(dtype)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("scale_weight", {"scaled_fp8": torch.zeros(2).to(FP8), "0.scale_input": torch.rand(())}),
        ("weight_scale", {"0.input_scale": torch.rand(()), "0.comfy_quant": note(format="float8_e4m3fn")}),
        ("weight_scale_inv", {}),
    ],
)
def test_each_convention_below_a_prefix(name, others, dtype, device, file):
    weight, scale = fp8(6, 8, dtype=dtype), torch.rand(1)
    stored = {"0.weight": weight, f"0.{name}": scale, **others}
    save({f"model.diffusion_model.{key}": tensor for key, tensor in stored.items()}, file)
    model = respool.load_weights(respool.to_meta(layers(weight)), file, device, mmap=True)
    assert_same(model[0].weight.data.cpu(), scaled(weight, scale))


@pytest.mark.parametrize(
    ("shape", "counts", "blocks"),
    [
        ((300, 500), (300, 1), (1, 500)),
        ((300, 500), (300,), (1, 500)),
        ((8, 8), (1, 8), (8, 1)),
        ((6, 4, 3, 3), (6,), (1, 4, 3, 3)),
        ((256, 384), (2, 3), (128, 128)),
        ((577, 301), (5, 3), (128, 128)),
        ((3, 64, 32), (3, 2, 2), (1, 32, 16)),
    ],
)
def test_rows_and_blocks(shape, counts, blocks, device, file, monkeypatch):
    monkeypatch.setattr("respool._weights.load._RING_BYTES", 1 << 17)
    weight, scale = fp8(*shape), torch.rand(counts).bfloat16()
    save({"0.weight": weight, "0.weight_scale_inv": scale}, file)
    model = respool.load_weights(layers(weight, dtype=torch.float32), file, device)
    scale = scale.view(*counts, *[1] * (len(shape) - len(counts)))
    assert_same(model[0].weight.data.cpu(), scaled(weight, scale, blocks, torch.float32))


@pytest.mark.parametrize(
    ("shape", "counts", "blocks", "witness"),
    [((192, 128), (2, 1), (128, 128), ((512, 128), (4, 1))), ((8, 8), (8,), (1, 8), ((4, 8), (4,)))],
)
def test_a_shape_with_two_readings_needs_another_layer_to_settle_it(shape, counts, blocks, witness, file):
    weight, scale, other = fp8(*shape), torch.rand(counts), fp8(*witness[0])
    stored = {"0.weight": weight, "0.weight_scale": scale}
    assert_load_fails(layers(weight), save(stored, file), "tensor 0.weight: its 0.weight_scale is F32 .* does not tell")
    save(stored | {"1.weight": other, "1.weight_scale": torch.rand(witness[1])}, file)
    model = respool.load_weights(layers(weight, other), file)
    assert_same(model[0].weight.data, scaled(weight, scale.view(len(scale), -1), blocks))


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"0.weight_scale": torch.rand(12)}, "does not tell which values"),
        ({"0.weight_scale": torch.rand(6, 4)}, "does not tell which values"),
        ({"0.weight_scale": torch.rand(12, 12)}, "does not tell which values"),
        ({"0.weight_scale": torch.rand(0, 1)}, "does not tell which values"),
        ({"0.weight_scale": torch.ones(6, 1, dtype=torch.uint8)}, "is U8, and only F32, F16 and BF16 are applied"),
        ({"0.weight_scale": None, "0.input_scale": torch.rand(())}, "no place for its 0.input_scale"),
        ({"0.scale_weight": torch.rand(())}, "no place for its 0.scale_weight"),
        ({"0.weight_scale_2": torch.rand(())}, "no place for its 0.weight_scale_2"),
        ({"0.weight_zero_point": torch.rand(())}, "no place for its 0.weight_zero_point"),
        ({"0.comfy_quant": note(format="mxfp8")}, "tensor 0.comfy_quant: its format mxfp8"),
        ({"0.comfy_quant": note(format="float8_e4m3fn", rotated=True)}, "its setting rotated is unknown"),
        ({"0.comfy_quant": torch.zeros(3, dtype=torch.uint8)}, "it names no format"),
    ],
)
def test_what_is_in_doubt_is_refused(others, message, file):
    stored = {"0.weight": fp8(6, 12), "0.weight_scale": torch.rand(())} | others
    save({name: tensor for name, tensor in stored.items() if tensor is not None}, file)
    assert_load_fails(layers(stored["0.weight"]), file, message, strict=False)


def test_a_model_with_a_place_for_the_scale_gets_both_as_they_are(file):
    stored = {"weight": fp8(6, 8), "weight_scale": torch.rand(())}
    for dtype in (FP8, torch.float32):
        model = holder(weight=torch.zeros(6, 8, dtype=dtype), weight_scale=torch.zeros(()))
        respool.load_weights(model, save(stored, file))
        assert_same(dict(model.state_dict()), stored | {"weight": stored["weight"].to(dtype)})
    assert_load_fails(
        holder(weight=fp8(6, 8)), file, "it is quantised, and the model has no place for its weight_scale"
    )


@pytest.mark.parametrize("name", [None, "elsewhere.factor"])
def test_no_renaming_parts_a_weight_from_its_scale(name, file):
    weight, scale = fp8(6, 8), torch.rand(())
    save({"a.weight": weight, "a.weight_scale": scale}, file)
    names = {"a.weight": "0.weight", "a.weight_scale": name}.get
    assert_same(respool.load_weights(layers(weight), file, rename=names)[0].weight.data, scaled(weight, scale))
    assert_load_fails(layers(weight, dtype=FP8), file, "no place for its a.weight_scale", rename=names)
    model = layers(weight)
    model[0].register_load_state_dict_pre_hook(lambda *_: None)
    assert_load_fails(model, file, "its load hook would not get its a.weight_scale", rename=names)


def test_tied_weights_with_different_scales_are_untied(file):
    weight, scales = fp8(6, 8), torch.rand(2)
    model = layers(weight, weight)
    model[1].weight = model[0].weight
    save({"0.weight": weight, "1.weight": weight, "0.weight_scale": scales[0], "1.weight_scale": scales[1]}, file)
    with pytest.warns(UserWarning, match="It is untied"):
        respool.load_weights(model, file)
    assert_same([layer.weight.data for layer in model], [scaled(weight, scale) for scale in scales])
