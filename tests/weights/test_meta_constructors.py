"""Constructors that mix their parameters with real tensors build under meta_init, and load to the right values."""

import copy

import pytest
import torch
from torch import nn

import respool
from tests.support.checkpoints import assert_same_model, save
from tests.support.twins import assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")


def assign(layer):
    layer.weight.data = torch.eye(4, dtype=torch.float64)[:, :3]


def add(layer):
    layer.weight.data += torch.eye(4)
    layer.bias.data = torch.where(torch.arange(4) < 2, layer.bias, torch.ones(4))


def mask(layer):
    layer.weight.data[torch.eye(4, dtype=torch.bool)] = torch.ones(4)
    layer.bias = nn.Parameter(torch.cat([layer.bias[torch.arange(4) < 2], torch.ones(2)]))


def average(layer):
    layer.register_buffer("average", torch.zeros(2, 4))
    layer.average[0].add_(layer.bias)
    layer.register_buffer("doubled", layer.average * 2)
    layer.register_buffer("copy", torch.zeros(4))
    layer.copy.data = layer.bias.clone()


def table(layer):
    layer.register_buffer("table", torch.arange(4.0).expand_as(layer.weight).clone(), persistent=False)


def build(prepare):
    layer = nn.Linear(4, 4)
    prepare(layer)
    return layer


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("prepare", [assign, add, mask, average, table])
def test_an_initialisation_with_real_tensors(tmp_path, prepare, inference):
    with torch.inference_mode(inference):
        source = build(prepare)
        with respool.meta_init():
            model = build(prepare)
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert_same_model(respool.load_weights(model, save(source, tmp_path / "model.safetensors")), source)


@pytest.mark.parametrize(
    "derive",
    [
        lambda layer: layer(torch.ones(2, 4)),
        lambda layer: torch.ones(2, 4) @ layer.weight,
        lambda layer: torch.ones(4).mul_(layer.bias),
        lambda layer: torch.add(layer.bias, 1, out=torch.ones(4)),
    ],
)
def test_what_is_derived_from_a_parameter_never_holds_junk(tmp_path, derive):
    with respool.meta_init():
        model = nn.Linear(4, 4)
        model.register_buffer("derived", derive(model), persistent=False)
    with pytest.raises(respool.CheckpointError, match="derived would stay on the meta device"):
        respool.load_weights(model, save(nn.Linear(4, 4), tmp_path / "model.safetensors"))


def test_a_write_to_a_tensor_outside_the_model_is_not_dropped_in_silence():
    outside = torch.ones(4)
    with pytest.raises(RuntimeError, match="held outside the modules"), respool.meta_init():
        outside.add_(nn.Linear(4, 4).bias)


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        weight = nn.Parameter(torch.randn(4, 4))
        self.weight, self.multiply = weight, lambda x: x @ weight


@pytest.mark.parametrize("inside", [False, True])
def test_a_parameter_that_is_kept_as_it_was_follows_every_load_and_cast(tmp_path, inside):
    def load(dtype):
        source, x = Listing().to(dtype), torch.randn(2, 4, dtype=dtype)
        respool.load_weights(model.to(dtype), save(source, tmp_path / "model.safetensors"))
        return model.multiply(x), source.multiply(x)

    with respool.meta_init():
        model = Listing()
        if inside:
            x, weight = torch.randn(2, 4), torch.randn(4, 4)
            respool.load_weights(model, save({"weight": weight}, tmp_path / "model.safetensors"))
            assert_same(model.multiply(x), x @ weight)
    for dtype in (torch.float64, torch.float32):
        assert_same(*load(dtype))


def test_a_tensor_of_which_the_parameter_is_only_a_part_is_refused(tmp_path):
    with respool.meta_init():
        model = nn.Module()
        model.whole = torch.ones(4)
        model.half_of_it = nn.Parameter(model.whole[:2])
    with pytest.raises(respool.CheckpointError, match="whole would stay on the meta device"):
        respool.load_weights(model, save({"half_of_it": torch.zeros(2)}, tmp_path / "model.safetensors"))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.Linear(4, 4, bias=False)
        weight = nn.Parameter(torch.randn(4, 4))
        layer.weight, layer.kept = weight, [weight]
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))


@pytest.mark.parametrize("copied_again", [False, True])
def test_a_copy_of_a_module_that_keeps_a_parameter_as_it_was(tmp_path, copied_again):
    source = Stacked()
    source.layers[1].weight.data += 1
    with respool.meta_init():
        model = Stacked()
    model = respool.load_weights(copy.deepcopy(model) if copied_again else model, save(source, tmp_path / "file"))
    assert_same(*([layer.kept[0].detach() for layer in each.layers] for each in (model, source)))


def test_an_ordinary_model_gets_no_attribute_of_respools():
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)

    with respool.meta_init():
        model = build()
    assert [set(vars(module)) for module in model.modules()] == [set(vars(module)) for module in build().modules()]
