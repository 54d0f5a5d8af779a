"""Whatever views a weight has the loaded values, as after load_state_dict."""

import functools
from collections import deque
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import respool
from tests.support.budgets import assert_streams, rows, share_of, stack
from tests.support.checkpoints import assert_same_model, save
from tests.support.twins import WARM_UP, Twins, assert_same

pytestmark = pytest.mark.filterwarnings("error:respool")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@dataclass(slots=True)
class Box:
    item: object


def on_a_parameter(model, view):
    model.bias.view_of_weight = view


def in_a_hook(model, view):
    model.register_forward_hook(lambda *_, view=view: None)


def in_an_unregistered_module(model, view):
    model.kept = [nn.Sequential(nn.Linear(4, 4, device="meta"))]
    model.kept[0][0].register_buffer("view", view)


HOLDERS = {
    "module": in_an_unregistered_module,
    "slots": lambda model, view: setattr(model, "kept", Box(Box(view))),
    "deep list": lambda model, view: setattr(model, "kept", [[[[deque([view])]]]]),
    "closure": lambda model, view: setattr(model, "kept", lambda x: x @ view),
    "partial": lambda model, view: setattr(model, "kept", functools.partial(torch.mm, mat2=view)),
    "parameter": on_a_parameter,
    "hook": in_a_hook,
}


@pytest.mark.parametrize("freed", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_view_that_the_model_holds_follows_it(file, device, holder, freed):
    source, model = nn.Linear(4, 4), nn.Linear(4, 4)
    view = model.weight.detach()[1:].t()
    HOLDERS[holder](model, view)
    if freed:
        respool.to_meta(model)
        assert view.is_meta
    respool.load_weights(model, save(source, file), device)
    assert view.device.type == device and torch.equal(view.cpu(), source.weight[1:].t())


@pytest.mark.parametrize("options", [{}, dict(mmap=True), dict(device="cpu")])
def test_aliases_outside_the_model_see_the_new_values(file, options):
    source, model = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(2))) for _ in range(2))
    array = torch.zeros(4).numpy()
    model[0].bias.data = torch.from_numpy(array)
    model[1].bias.share_memory_()
    address, row, exported = model[1].bias.data_ptr(), model[0].weight.data[2], torch.from_dlpack(model[1].weight.data)
    respool.load_weights(model, save(source, file), **options)
    assert_same_model(model, source)
    assert torch.equal(row, source[0].weight[2]) and torch.equal(exported, source[1].weight)
    assert array.tolist() == source[0].bias.tolist()
    assert model[1].bias.is_shared() and model[1].bias.data_ptr() == address


def test_a_real_tensor_keeps_its_address_and_counts_the_write(file, device):
    model = nn.Linear(4, 4, device=device)
    address, version = model.weight.data_ptr(), model.weight._version
    respool.load_weights(model, save(nn.Linear(4, 4), file))
    assert model.weight.data_ptr() == address and model.weight._version > version


def test_the_rest_of_a_shared_storage_is_left_alone(file):
    source, model, flat = nn.Linear(2, 3, bias=False), nn.Linear(2, 3, bias=False), torch.full((5, 4), 7.0)
    model.weight.data = flat[1:4, ::2]
    expected = flat.clone()
    expected[1:4, ::2] = source.weight
    respool.load_weights(model, save(source, file))
    assert_same(flat, expected)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.uint16, torch.complex64])
def test_rare_dtypes_are_written_in_place(file, dtype):
    stored, model = torch.randint(256, (2, 16), dtype=torch.uint8), nn.Module()
    memory = torch.zeros_like(stored)
    model.register_buffer("values", memory.view(dtype))
    respool.load_weights(model, save({"values": stored.view(dtype)}, file))
    assert_same(memory, stored)


def test_a_view_of_a_meta_weight_is_found_anywhere(file):
    source, model = nn.Linear(4, 4), nn.Linear(4, 4, device="meta")
    row = model.weight.detach()[3]
    assert respool.check_meta(model, save(source, file)) == []
    respool.load_weights(model, file)
    assert torch.equal(row, source.weight[3]) and row.untyped_storage() is model.weight.untyped_storage()


def test_what_a_helper_computed_from_a_meta_weight_is_refused(file):
    model = nn.Linear(4, 4, device="meta")
    model.helper = Box({"doubled": model.weight * 2})
    with pytest.raises(respool.CheckpointError, match="helper.doubled would stay on the meta device"):
        respool.load_weights(model, save(nn.Linear(4, 4), file))


def test_freeing_a_child_that_refers_to_its_parent_leaves_the_parents_view():
    parent = nn.Sequential(nn.Linear(4, 4))
    parent.row, parent[0].parents = parent[0].weight.data[0], [parent]
    respool.to_meta(parent[0])
    assert parent[0].weight.is_meta and not parent.row.is_meta


def test_a_state_dict_from_before_to_meta_is_a_backup(file):
    model = nn.Linear(4, 4)
    backup, expected = model.state_dict(), model.weight.clone()
    respool.load_weights(respool.to_meta(model), save(nn.Linear(4, 4), file))
    assert torch.equal(backup["weight"], expected) and not torch.equal(model.weight, expected)


def test_a_mapped_model_can_be_loaded_again_after_its_file_is_truncated(file, tmp_path):
    source, model = nn.Linear(64, 64), nn.Linear(64, 64, device="meta")
    respool.load_weights(model, save(nn.Linear(64, 64), file), mmap=True)
    file.write_bytes(b"")
    assert_same_model(respool.load_weights(model, save(source, tmp_path / "other.safetensors")), source)


def test_plans_go_on_replaying_with_the_new_values(file, device):
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)).to(device))
    twins.settle(lambda: (torch.randn(2, 4, device=device),))
    state, before = {name: torch.randn_like(t) for name, t in twins.plain.state_dict().items()}, twins.replayed
    twins.plain.load_state_dict(state)
    respool.load_weights(twins.fast, save(state, file))
    twins(torch.randn(2, 4, device=device))
    assert twins.replayed == before + 1


@pytest.mark.parametrize("host_budget", [None, 0])
@pytest.mark.parametrize("had_budget", [False, True])
@pytest.mark.usefixtures("slow_link")
def test_an_earlier_state_dict_under_a_budget(file, device, host_budget, had_budget):
    source, model = stack(device), stack(device).to(device)
    budget = dict(budget=share_of(source, 0.5, device), host_budget=host_budget, device=device)
    if had_budget:
        respool.accelerate(model, **budget)
    state = model.state_dict()
    respool.load_weights(model, save(source, file), **({} if had_budget else budget))
    for each in (state, source.state_dict()):
        each["blocks.3.up.weight"].mul_(2)
    assert_same(dict(state), dict(source.state_dict()))
    for _ in range(WARM_UP + 2):
        x = rows(device)
        assert_same(model(x), source(x))
    assert_streams(model)


@pytest.mark.gpu
def test_an_alias_stays_behind_with_the_new_values_when_the_model_moves(file):
    source, model = nn.Linear(4, 4), nn.Linear(4, 4)
    state = model.state_dict()
    respool.load_weights(model, save(source, file), "cuda")
    assert_same(dict(state), dict(source.state_dict()))
    assert_same_model(model, source.cuda())


def test_each_tensor_of_a_tie_counts_the_write(file):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    versions = [layer.weight._version for layer in model]
    respool.load_weights(model, save(model, file))
    assert all(layer.weight._version > version for layer, version in zip(model, versions, strict=True))
