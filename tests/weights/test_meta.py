"""meta_init, to_meta, check_meta and clear_memory."""

import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import respool
from respool._model import entries
from tests.support.checkpoints import assert_same_model, save, tensors_of
from tests.support.twins import Twins, assert_same, summary


class Marked(nn.Parameter):
    def __new__(cls, data, mark):
        parameter = super().__new__(cls, data, requires_grad=False)
        parameter.mark = mark
        return parameter


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Parameter(torch.randn(4, 3))
        whole = torch.randn(10, 2, dtype=torch.float64)
        self.left, self.right = nn.Parameter(whole[:, 0]), Marked(whole[2:].t(), "mine")
        self.register_buffer("saved", torch.ones(2))
        self.register_buffer("table", torch.arange(12.0)[2:], persistent=False)


def layouts(model):
    return {
        name: (type(t), t.shape, t.stride(), t.storage_offset(), t.dtype, t.requires_grad, vars(t))
        for name, t in tensors_of(model).items()
    }


def on_meta(model):
    return [name for name, tensor in tensors_of(model).items() if tensor.is_meta]


def assert_like_odd(model):
    assert layouts(model) == layouts(Odd())
    assert model.first is model.second
    assert model.left.untyped_storage() is model.right.untyped_storage() is not model.first.untyped_storage()


def test_meta_init_keeps_ties_layouts_and_buffers():
    with respool.meta_init():
        model = Odd()
    assert on_meta(model) == ["first", "second", "left", "right"]
    assert_like_odd(model)
    assert_same(model.table, Odd().table)


def test_meta_init_nests_and_ends_with_an_exception():
    with pytest.raises(KeyError), respool.meta_init():
        with respool.meta_init():
            pass
        assert nn.Linear(2, 2).weight.is_meta
        raise KeyError
    assert not nn.Linear(2, 2).weight.is_meta


def test_meta_init_builds_more_than_fits():
    with respool.meta_init():
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(1000)))
    assert sum(parameter.nbytes for parameter in model.parameters()) > 250e9


@pytest.mark.filterwarnings("error")
def test_meta_init_does_not_empty_another_model():
    other = nn.Linear(2, 2)
    with respool.meta_init():
        model = nn.Sequential(other, nn.Linear(2, 2))
        model[1].weight = other.weight
        model.kept = [other.weight]
    assert on_meta(model) == ["1.weight", "1.bias"] and model.kept[0] is other.weight


def test_meta_init_is_local_to_the_thread():
    built = []
    with respool.meta_init():
        thread = threading.Thread(target=lambda: built.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        built.append(nn.Linear(2, 2))
    assert [layer.weight.is_meta for layer in built] == [False, True]


def test_a_table_is_never_left_as_junk(tmp_path):
    source, file = Odd(), tmp_path / "odd.safetensors"
    save(source, file)
    with pytest.raises(respool.CheckpointError, match=r"table would stay on the meta device.*respool.meta_init\(\)"):
        respool.load_weights(respool.to_meta(Odd()), file)
    model = respool.load_weights(respool.to_meta(Odd(), keep_buffers=True), file)
    assert_same_model(model, source)
    assert_like_odd(model)


def test_to_meta_frees_every_storage_in_place(device):
    with torch.device(device):
        model = Odd()
    model.alias, model.apart = model.first.detach()[0], torch.ones(1)
    with torch.enable_grad():
        model.first.sum().backward()
    tensors = [*tensors_of(model).values(), model.first.grad]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    tensors.pop()
    assert respool.to_meta(model) is model
    assert all(storage.expired() for storage in storages)
    assert all(old is new and new.is_meta for old, new in zip(tensors, tensors_of(model).values(), strict=True))
    assert model.alias.is_meta and not model.apart.is_meta
    assert_like_odd(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, 4).t(),
        lambda: nn.Parameter(torch.ones(3, 4).t()),
        lambda: torch.enable_grad(lambda: torch.ones(4, 3, requires_grad=True).exp())(),
        torch.inference_mode(lambda: torch.ones(4, 3)),
    ],
)
def test_to_meta_of_a_tensor(make):
    tensor, twin = make(), make()
    tensor.note = "kept"
    storage = StorageWeakRef(tensor.untyped_storage())
    assert respool.to_meta(respool.to_meta(tensor)) is tensor
    assert storage.expired() and tensor.is_meta and tensor.note == "kept" and (tensor + 1).shape == (4, 3)
    assert (type(tensor), tensor.stride(), tensor.requires_grad) == (type(twin), twin.stride(), twin.requires_grad)


def test_to_meta_of_wrapper_subclasses_and_sparse_tensors():
    model = nn.Module()
    model.pair = nn.Parameter(TwoTensor(torch.ones(3), torch.ones(3)))
    model.register_buffer("graph", torch.eye(3).to_sparse())
    respool.to_meta(model)
    assert type(model.pair) is TwoTensor and model.pair.is_meta and model.pair.a.is_meta and model.pair.b.is_meta
    assert model.graph.is_meta and model.graph.is_sparse


def test_to_meta_frees_an_accelerated_model_and_it_does_not_replay_on_nothing():
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    twins.settle(lambda: (torch.randn(2, 4),))
    storage, replayed = StorageWeakRef(twins.fast[0].weight.untyped_storage()), twins.replayed
    respool.to_meta(twins.fast)
    assert storage.expired()
    assert twins.fast(torch.empty(2, 4, device="meta")).is_meta and twins.replayed == replayed


@pytest.mark.parametrize("target", [None, 3, [torch.ones(1)], nn.Linear, "model"])
def test_anything_else_is_a_type_error(target):
    with pytest.raises(TypeError, match="to_meta takes a torch.nn.Module, a parameter or a tensor"):
        respool.to_meta(target)
    with pytest.raises(TypeError, match="check_meta takes a torch.nn.Module"):
        respool.check_meta(target)


def test_check_meta(tmp_path):
    assert respool.check_meta(nn.ReLU()) == respool.check_meta(Odd()) == []
    mixed = nn.Linear(2, 2)
    respool.to_meta(mixed.bias)
    assert respool.check_meta(mixed) == ["parameter bias is on the meta device, while other parameters have values"]

    model = respool.to_meta(Odd())
    table = "buffer table is on the meta device, and checkpoints do not hold it"
    problems = respool.check_meta(model)
    assert [problem.split()[1] for problem in problems] == list(tensors_of(model))
    assert (problems[0], problems[-1]) == ("parameter first is on the meta device, and no checkpoint was loaded", table)

    file = save({name: t for name, t in Odd().state_dict().items() if name != "saved"}, tmp_path / "odd.safetensors")
    saved = f"buffer saved is on the meta device, and {file} does not hold it"
    assert respool.check_meta(model, file) == [saved, table]


def test_check_meta_names_what_was_computed_from_a_meta_parameter():
    with respool.meta_init():
        model = nn.Linear(2, 2)
        model.doubled = model.weight * 2
    assert respool.check_meta(model)[-1].startswith("attribute doubled is on the meta device")


@pytest.mark.parametrize("devices", [None, "cpu", ["cpu", "cuda", "cuda:1", 0, torch.device("xpu", 0), "mps"]])
def test_clear_memory_empties_the_list_and_collects_cycles(devices):
    cycle = [torch.ones(3)]
    cycle.append(cycle)
    tensors, tensor, started = [cycle], weakref.ref(cycle[0]), torch.cuda.is_initialized()
    del cycle
    respool.clear_memory(tensors, devices)
    assert tensors == [] and tensor() is None
    assert torch.cuda.is_initialized() == started


@pytest.mark.parametrize(
    ("devices", "cleared"), [(None, [1, 2]), ("cuda", [2]), (1, [1]), (["cuda:0", "cuda:1"], [1]), ("cpu", [])]
)
def test_clear_memory_touches_only_gpus_that_are_named_and_in_use(monkeypatch, devices, cleared):
    """Three mock GPUs, of which the first is idle and the last is current."""
    calls = []
    mocks = dict(
        is_initialized=lambda: True,
        device_count=lambda: 3,
        current_device=lambda: 2,
        memory_reserved=lambda index: index * 1024,
        device=lambda device: nullcontext(calls.append(device.index)),
        empty_cache=lambda: calls.append("empty"),
    )
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: calls.append(f"wait {device.index}"))
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(gc, "collect", lambda: calls.append("collect"))
    respool.clear_memory(devices=devices)
    assert calls == [*(f"wait {i}" for i in cleared), "collect", *(call for i in cleared for call in (i, "empty"))]


def test_clear_memory_checks_its_arguments_first():
    tensors = [torch.ones(1)]
    with pytest.raises(TypeError, match="empties a list"):
        respool.clear_memory(tensors[0])
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        respool.clear_memory(tensors, "gpu")
    with pytest.raises(TypeError, match="a device must be"):
        respool.clear_memory(tensors, [0.5])
    assert len(tensors) == 1


@pytest.mark.parametrize("target", [nn.Sequential(nn.Linear(4, 4), nn.ReLU()), lambda x: (x + 1).relu()])
def test_dropped_plans_are_made_again(target):
    twins = Twins(target, fallback="error")
    twins.settle(lambda: (torch.randn(2, 4),))
    assert twins.fast in entries.accelerated
    entries.drop_plans(twins.fast, lambda plan: plan["graph"])
    assert summary(twins.fast)["plans"] == 1
    entries.drop_plans(twins.fast, lambda plan: True)
    assert summary(twins.fast)["plans"] == 0
    twins.settle(lambda: (torch.randn(2, 4),))


@pytest.mark.gpu
def test_clear_memory_returns_cached_blocks_and_the_memory_of_graphs():
    def graphs():
        return [plan for plan in entries.entry_of(twins.fast).describe()["plans"] if plan["graph"]]

    def pools():
        return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}

    twins = Twins(nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.ReLU()))).cuda())
    twins.settle(lambda: (torch.randn(8, 64, device="cuda"),))
    tensors = [torch.empty(256 << 20, dtype=torch.uint8, device="cuda")]
    reserved, pools_before = torch.cuda.memory_reserved(), pools()
    assert graphs()
    respool.clear_memory(tensors, "cuda")
    assert torch.cuda.memory_reserved() <= reserved - (256 << 20)
    assert not graphs() and pools() < pools_before
    twins.settle(lambda: (torch.randn(8, 64, device="cuda"),))
