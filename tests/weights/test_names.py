"""A common prefix, and the user's function for renaming."""

import pytest
import torch
from torch import nn

import respool
from tests.support.checkpoints import assert_load_fails, assert_same_model, fingerprint, save

pytestmark = pytest.mark.filterwarnings("error:respool")


def layers(count=3):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def below(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def test_the_model_is_found_among_others(tmp_path):
    source = layers()
    stored = below("model.diffusion_model.", source) | below("vae.", layers(1)) | {"betas": torch.ones(3)}
    file, model = save(stored, tmp_path / "all.safetensors"), respool.to_meta(layers())
    assert respool.check_meta(model, file) == []
    assert_same_model(respool.load_weights(model, file), source)


def test_what_is_missing_or_left_over_below_the_prefix_is_reported(tmp_path):
    file = save(below("net.", layers()), tmp_path / "a.safetensors")
    assert_load_fails(layers(4), file, "lacks the model's 3.weight, 3.bias")
    with pytest.warns(UserWarning, match="no place for 2.bias, 2.weight"):
        respool.load_weights(layers(2), file)
    assert_load_fails(nn.Sequential(nn.Linear(4, 2)), file, r"tensor net.0.weight \(read as 0.weight\): its shape")


@pytest.mark.parametrize("strict", [True, False])
def test_a_choice_of_prefixes_is_left_to_the_user(tmp_path, strict):
    ema = layers()
    file = save(below("model.", layers()) | below("ema.", ema), tmp_path / "a.safetensors")
    assert_load_fails(layers(), file, 'several prefixes: "ema.", "model."', strict=strict)
    model = respool.load_weights(layers(), file, rename=lambda name: name if name.startswith("ema.") else None)
    assert_same_model(model, ema)


def test_names_that_match_as_they_are_go_first(tmp_path):
    source = layers()
    file = save(below("", source) | below("ema.", layers()), tmp_path / "a.safetensors")
    with pytest.warns(UserWarning, match="no place for ema.0.bias"):
        assert_same_model(respool.load_weights(layers(), file), source)


def test_a_few_names_make_no_prefix(tmp_path):
    model, file = layers(), save(below("other.", layers(1)), tmp_path / "a.safetensors")
    before = fingerprint(model)
    with pytest.warns(UserWarning, match="no place for other.0.bias"):
        assert fingerprint(respool.load_weights(model, file, strict=False)) == before


def test_a_hook_of_the_whole_model_sees_the_prefix_and_a_layers_does_not(tmp_path):
    source, seen = layers(), []
    file = save(below("old.", source), tmp_path / "a.safetensors")
    model = layers()
    model[1].register_load_state_dict_pre_hook(lambda _, state, *rest: seen.extend(state))
    assert_same_model(respool.load_weights(model, file), source)
    assert sorted(seen) == ["1.bias", "1.weight"]

    def strip(module, state, *rest):
        state.update({name: state.pop("old." + name) for name in module.state_dict()})

    model = layers()
    model.register_load_state_dict_pre_hook(strip)
    assert_same_model(respool.load_weights(model, file), source)


@pytest.mark.parametrize("hooked", [False, True])
def test_rename_swaps_names_and_leaves_tensors_out(tmp_path, hooked):
    source, model, seen = layers(), respool.to_meta(layers(2)), []
    file = save(source, tmp_path / "a.safetensors")
    if hooked:
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.extend(state))

    def rename(name):
        return None if name[0] == "2" else str(1 - int(name[0])) + name[1:]

    assert respool.check_meta(model, file, rename=rename) == []
    assert len(respool.check_meta(model, file, rename={"0.bias": "1.bias"}.get)) == 3
    assert_same_model(respool.load_weights(model, file, rename=rename), nn.Sequential(source[1], source[0]))
    assert sorted(seen) == (sorted(model.state_dict()) if hooked else [])


def test_a_rename_that_goes_wrong(tmp_path):
    model, file = layers(), save(layers(), tmp_path / "a.safetensors")
    before = fingerprint(model)
    collision = r"tensor 1.bias \(read as 0.bias\): 0.bias is to be read as 0.bias too"
    assert_load_fails(model, file, collision, rename=lambda name: "0" + name[1:])
    assert_load_fails(model, file, "rename has left out every tensor", rename=lambda _: None, strict=False)
    for rename, error, message in (
        ({"a": "b"}, TypeError, "rename must be a function"),
        (lambda _: False, TypeError, "for '0.bias' it returned False"),
        (lambda _: "", ValueError, "empty name for '0.bias'"),
        ({}.__getitem__, KeyError, "0.bias"),
    ):
        with pytest.raises(error, match=message):
            respool.load_weights(model, file, rename=rename)
    assert fingerprint(model) == before
