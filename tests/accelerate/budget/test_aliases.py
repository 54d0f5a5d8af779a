"""Edits that reach a weight under a budget through memory that others have too, or through an extension."""

import copy
import ctypes
import mmap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import respool
from tests.support.budgets import WIDTH, Stack, assert_streams, budgeted, memory, rows, share_of, stack
from tests.support.checkpoints import assert_same_model, save
from tests.support.twins import Twins, assert_same

LIBRARY = torch.library.Library("budget_aliases", "DEF")
ops = torch.ops.budget_aliases


def fill_first_row(weight, byte):
    """Writes as a kernel of an extension does, unseen by torch."""
    count = weight.element_size() * weight.shape[1]
    if weight.is_cpu:
        ctypes.memset(torch._C._data_address(weight), byte, count)
    else:
        pointer, stream = ctypes.c_size_t(torch._C._data_address(weight)), ctypes.c_size_t(0)
        assert ctypes.CDLL("libcuda.so.1").cuMemsetD8Async(pointer, byte, ctypes.c_size_t(count), stream) == 0


def define(schema, kernel):
    LIBRARY.define(schema)
    LIBRARY.impl(schema.split("(")[0], kernel, "CompositeExplicitAutograd")


def stamp(weight, byte):
    fill_first_row(weight, int(byte))
    return torch.zeros((), device=weight.device)


def stamp_both(declared, hidden):
    fill_first_row(declared, 0)
    fill_first_row(hidden, 0)


def stamp_in_two_ways(weight):
    fill_first_row(weight, 0)
    weight.detach().numpy()[1] = 0.25
    return torch.zeros(())


define("stamp(Tensor weight, Tensor byte) -> Tensor", stamp)
define("stamp_both(Tensor(a!) declared, Tensor hidden) -> ()", stamp_both)
define("stamp_all(Tensor[] weights) -> int", lambda weights: len([fill_first_row(weight, 0) for weight in weights]))
define("stamp_in_two_ways(Tensor weight) -> Tensor", stamp_in_two_ways)
define("product(Tensor x, Tensor weight) -> Tensor", lambda x, weight: x @ weight.t())


def ups(model):
    return [block.up.weight for block in model.blocks]


def evict_all(twins, device):
    with torch.enable_grad():  # a new kind of call
        twins(rows(device), [0])


def over_arrays(model, folder):
    arrays = [weight.detach().numpy().copy() for weight in ups(model)]
    for weight, array in zip(ups(model), arrays, strict=True):
        weight.data = torch.from_numpy(array)
    return arrays


def over_safetensors(model, folder):
    save_file(model.state_dict(), folder / str(id(model)))
    state = load_file(folder / str(id(model)))
    model.load_state_dict(state, assign=True)
    return [tensor.numpy() if "up" in name else tensor for name, tensor in state.items()]


def over_a_mapped_pickle(model, folder):
    torch.save(model.state_dict(), folder / str(id(model)))
    model.load_state_dict(torch.load(folder / str(id(model)), mmap=True), assign=True)
    return [weight.detach()[1:] for weight in ups(model)]


def frozen_and_exported(model, folder):
    return [np.from_dlpack(weight.requires_grad_(False)) for weight in ups(model)]


def arrays_at_pointers(model, folder):
    pointers = [ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_float)) for weight in ups(model)]
    return [np.ctypeslib.as_array(pointer, (300,)) for pointer in pointers]


ALIASES = {
    "numpy": lambda model, _: [weight.detach().numpy() for weight in ups(model)],
    "DLPack": lambda model, _: [torch.from_dlpack(weight.detach()) for weight in ups(model)],
    "DLPack of the parameter": frozen_and_exported,
    "a pointer": arrays_at_pointers,
}
EARLIER = {
    **ALIASES,
    "from_numpy": over_arrays,
    "safetensors": over_safetensors,
    "a mapped pickle": over_a_mapped_pickle,
    "a slice of the storage": lambda model, _: [torch.empty(0).set_(w.untyped_storage()[:512]) for w in ups(model)],
}


def assert_edits_go_both_ways(twins, ours, theirs, device="cpu"):
    for _ in range(3):
        twins.settle(lambda: (rows(device),))
        for alias in (*ours, *theirs):
            alias *= 0.5
        twins(rows(device))
        twins.edit(lambda model: [weight.add_(0.01) for weight in ups(model)])
        assert all((our == their).all() for our, their in zip(ours, theirs, strict=True))
    evict_all(twins, device)
    respool.restore(twins.fast)
    for alias in (*ours, *theirs):
        alias *= 0.5
    assert_same_model(twins.fast, twins.plain)


@pytest.mark.usefixtures("unsealed")
@pytest.mark.parametrize("share", [0.4, 2])
@pytest.mark.parametrize("way", EARLIER)
def test_an_alias_from_before_the_budget_stays_the_weight(way, share, tmp_path):
    twins = Twins(stack("cpu", 8))
    ours, theirs = (EARLIER[way](model, tmp_path) for model in (twins.fast, twins.plain))
    respool.accelerate(twins.fast, budget=share_of(stack("cpu", 12), share, "cpu"), device="cpu")
    twins(rows("cpu"))
    assert memory(twins.fast)["uploaded_bytes"] > 0.9 * share_of(twins.plain, 1, "cpu")
    assert_edits_go_both_ways(twins, ours, theirs)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("way", ALIASES)
def test_an_alias_that_is_taken_under_the_budget_stays_the_weight(way, tmp_path):
    twins = budgeted(stack("cpu", 8), "cpu", 0.7)
    twins.settle(lambda: (rows("cpu"),))
    twins.edit(lambda model: [weight.mul_(0.5) for weight in ups(model)])
    ours, theirs = (ALIASES[way](model, tmp_path) for model in (twins.fast, twins.plain))
    twins(rows("cpu"))
    assert_streams(twins.fast)
    assert_edits_go_both_ways(twins, ours, theirs)


class CudaArray:
    """What CuPy or Numba keeps of a tensor."""

    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


@pytest.mark.gpu
@pytest.mark.parametrize("export", [torch.from_dlpack, lambda weight: torch.as_tensor(CudaArray(weight))])
def test_a_weight_that_another_library_takes_stays_on_the_gpu(export):
    twins = budgeted(stack("cuda"), "cuda")
    twins.settle(lambda: (rows("cuda"),))
    twins.edit(lambda model: [weight.mul_(0.5) for weight in ups(model)])
    ours, theirs = ([export(weight.detach()) for weight in ups(model)[::8]] for model in (twins.fast, twins.plain))
    twins.settle(lambda: (rows("cuda"),), calls=8)
    assert memory(twins.fast)["streamed_bytes"] > 0
    assert_edits_go_both_ways(twins, ours, theirs, "cuda")


@pytest.mark.usefixtures("unsealed")
def test_a_weight_in_another_librarys_memory_stays_there(device):
    twins = Twins(stack(device))
    ours, theirs = ([ups(model)[3].detach().clone()] for model in (twins.fast, twins.plain))
    ups(twins.fast)[3].data, ups(twins.plain)[3].data = torch.from_dlpack(ours[0]), torch.from_dlpack(theirs[0])
    respool.accelerate(twins.fast, budget=share_of(twins.plain, 0.5, device), device=device)
    assert_edits_go_both_ways(twins, ours, theirs, device)


@pytest.mark.gpu
def test_going_to_the_gpu_parts_a_weight_from_its_aliases_as_to_does():
    model = stack("cuda").cpu()
    plain = copy.deepcopy(model)
    states = [model.state_dict(), plain.state_dict()]
    respool.accelerate(model, budget=share_of(model, 0.5, "cuda"), device="cuda")
    plain.to("cuda")
    for state, weights in zip(states, (ups(model), ups(plain)), strict=True):
        state["blocks.1.up.weight"].zero_()
        weights[2].zero_()
    x = rows("cuda")
    assert_same(model(x), plain(x))
    assert_same(*states)


class KeepsPointer(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "address"):
            self.address = self.weight.data_ptr()
        weight = torch.empty(self.weight.shape)
        ctypes.memmove(weight.data_ptr(), self.address, weight.nbytes)
        return x @ weight


@pytest.mark.usefixtures("either_way")
def test_a_pointer_from_one_call_is_good_in_the_next():
    twins = budgeted(nn.Sequential(*(KeepsPointer(128, 128) for _ in range(32))), "cpu")
    for _ in range(4):
        twins(rows("cpu"))
        twins.edit(lambda model: [layer.weight.mul_(1.5) for layer in model])
    assert memory(twins.fast)["streamed_bytes"] > 0


@pytest.mark.usefixtures("unsealed")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_weight_in_memory_that_is_read_only_is_never_written(tmp_path):
    twins, x = Twins(stack("cpu")), rows("cpu")
    weight = ups(twins.fast)[0]
    (tmp_path / "weight").write_bytes(weight.detach().numpy().tobytes())
    with open(tmp_path / "weight", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    weight.data = torch.frombuffer(mapped, dtype=torch.float32).view_as(weight)
    respool.accelerate(twins.fast, budget=share_of(twins.plain, 0.5, "cpu"), device="cpu")
    twins.settle(lambda: (x,))
    assert_same(ops.product(x, weight), ops.product(x, ups(twins.plain)[0]))
    evict_all(twins, "cpu")
    assert_same_model(respool.restore(twins.fast), twins.plain)


HIDDEN_WRITES = {
    "with a result": lambda weights: [ops.stamp(weight, torch.tensor(0)) for weight in weights],
    "beside a declared one": lambda weights: [ops.stamp_both(*weights[i : i + 2]) for i in range(0, len(weights), 2)],
    "in a list": ops.stamp_all,
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("way", HIDDEN_WRITES)
def test_an_extensions_write_is_kept_whatever_its_schema_says(device, way):
    twins = budgeted(stack(device), device)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda model: HIDDEN_WRITES[way]([weight.detach() for weight in ups(model)]))
    twins.settle(lambda: (rows(device),), calls=2)
    assert_streams(twins.fast)
    evict_all(twins, device)
    assert not any(weight[0].any() for weight in ups(twins.fast))
    assert_same_model(twins.fast, twins.plain)


def test_an_extension_writes_through_its_pointer_and_through_numpy():
    twins = budgeted(stack("cpu"), "cpu")
    twins.settle(lambda: (rows("cpu"),))
    twins.edit(lambda model: [ops.stamp_in_two_ways(weight) for weight in ups(model)])
    twins.settle(lambda: (rows("cpu"),), calls=2)
    assert_same_model(twins.fast, twins.plain)


class Stamping(Stack):
    def forward(self, x, byte):
        return super().forward(x + sum(ops.stamp(weight, byte) for weight in ups(self)))


@pytest.mark.usefixtures("either_way")
def test_an_extensions_write_in_a_call_is_kept(device):
    twins = budgeted(Stamping(WIDTH[device]).to(device).eval(), device)
    for byte in [0, 0x3C] * 4:
        twins(rows(device), torch.tensor(byte))
    assert_streams(twins.fast)
    assert_same_model(respool.restore(twins.fast), twins.plain)


def test_a_weight_that_an_extension_only_reads_stays_in_its_file(device, tmp_path):
    plain, x = stack(device), rows(device)
    path = save(plain, tmp_path / "model.safetensors")
    with respool.meta_init():
        model = Stack(WIDTH[device]).eval()
    respool.load_weights(model, path, device, share_of(plain, 0.4, device), host_budget=0)
    read, written = ups(model)[:2]
    assert_same(ops.product(x, read), ops.product(x, ups(plain)[0]))
    for weight in (written, ups(plain)[1]):
        ops.stamp(weight, torch.tensor(0))
    open(path, "wb").close()
    assert_same(written, ups(plain)[1])
    with pytest.raises(RuntimeError, match="model.safetensors"):
        read.sum()


@pytest.mark.usefixtures("unsealed")
def test_code_that_is_no_operator_reaches_a_weight_in_the_cpus_memory():
    twins = budgeted(stack("cpu"), "cpu")
    twins.settle(lambda: (rows("cpu"),))
    twins.edit(lambda model: [fill_first_row(weight, 0) for weight in ups(model)])
    twins.edit(lambda model: [weight.untyped_storage()[512:1024].fill_(0) for weight in ups(model)])
    twins.settle(lambda: (rows("cpu"),), calls=1)
    assert not any(weight[:2].any() for weight in ups(twins.fast))
    assert_streams(twins.fast)


@pytest.mark.gpu
def test_a_kernel_reaches_a_streamed_weight_though_nothing_may_be_pinned():
    twins = budgeted(stack("cuda"), "cuda", 0.3, host_budget=0)
    twins.settle(lambda: (rows("cuda"),))
    for weight in (*ups(twins.fast), *ups(twins.plain)):
        pointer, count, stream = map(ctypes.c_size_t, (weight.data_ptr(), weight[0].nbytes, 0))
        assert ctypes.CDLL("libcuda.so.1").cuMemsetD8Async(pointer, 0, count, stream) == 0
    twins.settle(lambda: (rows("cuda"),), calls=2)
    assert not any(weight[0].any() for weight in ups(twins.fast))
    assert memory(twins.fast)["pinned_bytes"] == 0
