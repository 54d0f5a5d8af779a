"""What can be done with a weight under a budget, inside calls and between them."""

import copy
import ctypes
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._pytree import tree_map_only

import respool
from tests.support.budgets import WIDTH, assert_streams, budgeted, memory, rows, share_of, stack, weight_bytes
from tests.support.checkpoints import assert_same_model
from tests.support.twins import Twins, assert_same, summary


class Tied(nn.Module):
    def __init__(self, device):
        super().__init__()
        width = WIDTH[device]
        self.embed, self.inner = nn.Embedding(4 * width, width), stack(device)
        self.head = nn.Linear(width, 4 * width, bias=False)
        self.head.weight = self.embed.weight
        whole = torch.randn(2 * width, width, device=device) / width
        self.first, self.second = nn.Parameter(whole[:width]), nn.Parameter(whole[width:].t())

    def forward(self, ids):
        return self.head(self.inner(self.embed(ids) @ self.first) @ self.second)


def test_ties_and_views_stay_and_count_once(device):
    model = Tied(device).to(device)
    total = weight_bytes(model)
    twins = budgeted(model, device)
    twins.plain = Tied(device).to(device)  # a deep copy would part the two views
    twins.plain.load_state_dict(model.state_dict())
    twins.settle(lambda: (torch.randint(64, (4,), device=device),))
    assert model.head.weight is model.embed.weight
    assert model.first.untyped_storage() is model.second.untyped_storage()
    assert memory(model)["resident_bytes"] + memory(model)["streamed_bytes"] == pytest.approx(total, rel=0.005)
    assert_streams(model)


class Borrower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, width, batch_first=True) for _ in range(6))
        self.attention = nn.MultiheadAttention(width, 4)
        self.child, self.apply_weight = nn.Linear(width, width), Product()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = self.attention(x, x, x)[0] @ self.child.weight.t()
        return self.apply_weight(x, self.child.weight)


class Product(nn.Module):
    def forward(self, x, weight):
        return x @ weight


def test_weights_are_used_outside_their_forward(device):
    model = Borrower(WIDTH[device]).to(device).eval()
    twins = budgeted(model, device, 0.7)
    twins.settle(lambda: (rows(device)[None],), calls=9)
    assert memory(model)["uploaded_bytes"] <= 1.3 * memory(model)["streamed_bytes"]  # a layer is one op here
    x = rows(device)
    for _ in range(5):
        assert_same(model.apply_weight(x, model.child.weight), x @ twins.plain.child.weight)


def test_a_recurrent_layer_takes_all_its_weights_at_once(device):
    model = nn.Sequential(stack(device), nn.GRU(WIDTH[device], WIDTH[device] // 4)).to(device).eval()
    twins = budgeted(model, device, 0.7)
    twins.plain[1].flatten_parameters()
    for _ in range(9):
        twins(rows(device))
    assert summary(model)["replayed_op_share"] > 0.5, str(respool.explain(model))
    assert_streams(model)


def test_an_op_may_take_more_weights_than_the_arena_holds(device):
    model = stack(device)
    twins = budgeted(model, device, 0.3)
    twins.settle(lambda: (rows(device),))
    assert_same(*(torch.cat([block.up.weight for block in m.blocks]) for m in (model, twins.plain)))
    assert memory(model)["spilled_bytes"] > 0
    twins.settle(lambda: (rows(device),), calls=1)


class Int8Weight(torch.Tensor):
    """A wrapper subclass, as torchao and quanto have them."""

    @staticmethod
    def __new__(cls, values, scale):
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype, device=values.device)
        tensor.values_, tensor.scale = values, scale
        return tensor

    def __tensor_flatten__(self):
        return ["values_", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default, torch.ops.aten._to_copy.default):
            options = {"device": kwargs["device"]} if kwargs and "device" in kwargs else {}
            return cls(op(args[0].values_, **options), op(args[0].scale, **options))
        return op(*tree_map_only(cls, lambda w: w.values_ * w.scale, args), **(kwargs or {}))


def quantised(model):
    for block in model.blocks:
        for layer in (block.up, block.down):
            scale = layer.weight.abs().amax(1, keepdim=True) / 127
            layer.weight = nn.Parameter(Int8Weight((layer.weight / scale).to(torch.int8), scale), False)
    return model


def test_a_subclass_keeps_its_parts(device):
    model = quantised(stack(device, 48).cpu())
    plain = copy.deepcopy(model)
    for layer in (layer for block in plain.blocks for layer in (block.up, block.down)):
        layer.weight = nn.Parameter(layer.weight.to(device), False)  # Module.to would leave its parts behind
    plain.to(device)
    packed = 48 * 4 * WIDTH[device] ** 2
    respool.accelerate(model, budget=share_of(stack(device, 8), 1, device), device=device)
    for _ in range(8):
        x = rows(device)
        assert_same(model(x), plain(x))
    assert type(model.blocks[0].up.weight) is Int8Weight and memory(model)["streamed_bytes"] > packed / 3
    assert_streams(model)
    respool.restore(model)
    assert_same(model.blocks[5].up.weight.values_, plain.blocks[5].up.weight.values_.cpu())


@pytest.mark.parametrize("library", ["torchao", "optimum.quanto"])
def test_quantised_by_a_library(device, library):
    package = pytest.importorskip(library)
    models = [stack(device, 48), stack(device, 48)]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        if library == "torchao":
            package.quantization.quantize_(model, package.quantization.Int8WeightOnlyConfig())
        else:
            package.quantize(model, weights=package.qint8)
            package.freeze(model)
    respool.accelerate(models[0], budget=share_of(stack(device, 8), 1, device))
    for _ in range(6):
        x = rows(device)
        assert_same(*(model(x) for model in models))
    assert_streams(models[0])


def test_a_parameter_keeps_its_identity_and_attributes(device):
    model = stack(device).cpu()
    weight = model.blocks[3].up.weight
    weight.group_size = 32
    respool.accelerate(model, budget=share_of(model, 0.5, device), device=device)
    assert model.blocks[3].up.weight is weight and weight.group_size == 32 and weight.requires_grad
    assert weight.device.type == device
    assert respool.restore(model).blocks[3].up.weight is weight and weight.group_size == 32 and weight.is_cpu


EDITS = {
    "through data": lambda weight: weight.data.add_(0.01),
    "a slice": lambda weight: weight[3].zero_(),
    "as out": lambda weight: torch.mul(weight, 0.5, out=weight.data),
    "in a list": lambda weight: torch._foreach_mul_([weight], 0.5),
    "new data": lambda weight: setattr(weight, "data", weight * 0.5),
    "set_": lambda weight: weight.set_(torch.empty(0, device=weight.device).set_(weight) * 0.5),
    "the storage": lambda weight: weight.untyped_storage().copy_((weight * 0.5).untyped_storage()),
}


@pytest.mark.parametrize("share", [0.3, 0.6, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_outlive_eviction(device, share, edit):
    model = stack(device)
    twins = budgeted(model, device, share)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda m: [EDITS[edit](block.up.weight) for block in m.blocks])
    twins.settle(lambda: (rows(device),), calls=6)
    twins(rows(device)[None], [0, 1])
    with torch.enable_grad():  # a new kind of call, for which every weight is evicted
        twins(rows(device), [0])
    twins(rows(device))
    usage = memory(model)
    assert usage["resident_bytes"] + usage["streamed_bytes"] == pytest.approx(weight_bytes(twins.plain), rel=0.01)
    assert_same_model(respool.restore(model), twins.plain)


LIBRARIES = []  # torch.compile trips over the operators of one that has been freed


def test_an_operator_that_does_not_declare_its_write(device):
    library = torch.library.Library(f"budget_test_{device}", "DEF")
    LIBRARIES.append(library)
    library.define("clear_(Tensor weight) -> ()")

    def clear(weight):
        pointer = weight.data_ptr()
        weight[0].zero_() if weight.is_cuda else ctypes.memset(pointer, 0, 4 * weight.shape[1])

    library.impl("clear_", clear, "CompositeExplicitAutograd")
    twins = budgeted(stack(device), device)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda m: [getattr(torch.ops, library.ns).clear_(block.up.weight) for block in m.blocks])
    twins.settle(lambda: (rows(device),), calls=2)


def test_an_older_alias_still_edits_the_model(device):
    model = stack(device)
    plain, state = copy.deepcopy(model), model.state_dict()
    respool.accelerate(model, budget=share_of(model, 0.4, device))
    for _ in range(6):
        x = rows(device)
        assert_same(model(x), plain(x))
        for tensors in (state, plain.state_dict()):
            for tensor in tensors.values():
                tensor.mul_(0.9)
    assert_streams(model)


class Remembering(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("memory", torch.zeros(inner.width * 2, inner.width))

    def forward(self, x):
        self.memory[:4] += x
        return self.inner(self.memory[:4])


def test_a_call_may_write_to_a_streamed_buffer(device):
    model = Remembering(stack(device)).to(device)
    twins = budgeted(model, device, 0.3)
    for _ in range(12):
        twins(rows(device))
    assert "it writes to a weight under a budget" in str(respool.explain(model))
    assert_same_model(model, twins.plain)


def test_layouts_stay(device):
    width = WIDTH[device] // 4 + 1
    model = nn.Sequential(*(nn.Conv2d(width, width, 3, padding=1) for _ in range(24)), nn.Linear(7, 4001))
    model.to(memory_format=torch.channels_last)
    model[-1].weight.data = model[-1].weight.data.t().contiguous().t()
    plain = copy.deepcopy(model).to(device)
    respool.accelerate(model, budget=share_of(model, 0.7, device) + (8 << 20) * (device == "cpu"), device=device)
    for _ in range(6):
        x = torch.randn(1, width, 2, 7, device=device)
        assert_same(model(x), plain(x))
    assert_same_model(model, plain)


def test_a_misaligned_weight_stays_so():
    model = stack("cpu")
    for block in model.blocks:
        values = block.up.weight.numpy().tobytes()
        block.up.weight.data = torch.frombuffer(bytearray(4) + values, dtype=torch.float32, offset=4).view(-1, 128)
    skews = [block.up.weight.data_ptr() % 64 for block in model.blocks]
    x = rows("cpu")
    expected = model(x)
    respool.accelerate(model, budget=share_of(model, 0.5, "cpu"), device="cpu")
    assert_same(model(x), expected)
    assert [block.up.weight.data_ptr() % 64 for block in model.blocks] == skews


def through_torch_save(model, _):
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    return torch.load(io.BytesIO(stream.getvalue()))


def through_safetensors(model, folder):
    save_file(model.state_dict(), folder / "model.safetensors")
    return load_file(folder / "model.safetensors")


COPIES = {
    "deepcopy": lambda model, _: copy.deepcopy(model).state_dict(),
    "deepcopy of the state": lambda model, _: copy.deepcopy(model.state_dict()),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)).state_dict(),
    "torch.save": through_torch_save,
    "safetensors": through_safetensors,
    "tolist": lambda model, _: {name: torch.tensor(t.tolist()) for name, t in list(model.state_dict().items())[:6]},
    "numpy": lambda model, _: {name: torch.tensor(t.cpu().numpy()) for name, t in model.state_dict().items()},
}


@pytest.mark.parametrize("way", COPIES)
def test_a_model_under_a_budget_is_saved_and_copied(device, way, tmp_path):
    model = stack(device)
    twins = budgeted(model, device)
    twins.settle(lambda: (rows(device),))
    twins.edit(lambda m: [weight.mul_(0.5) for weight in m.parameters()])
    expected = twins.plain.state_dict()
    for name, tensor in COPIES[way](model, tmp_path).items():
        assert_same(tensor.cpu(), expected[name].cpu(), name)
    twins.settle(lambda: (rows(device),), calls=6)


def test_a_pointer_between_calls_reads_and_writes_the_weight():
    model = stack("cpu")
    twins = budgeted(model, "cpu")
    twins.settle(lambda: (rows("cpu"),))
    twins.edit(lambda m: [ctypes.memset(block.up.weight.data_ptr(), 0, 4096) for block in m.blocks])
    twins.settle(lambda: (rows("cpu"),), calls=6)
    assert_streams(model)


def test_a_numpy_view_stays_the_weight():
    model = stack("cpu")
    twins = budgeted(model, "cpu")
    arrays = [m.blocks[2].up.weight.detach().numpy() for m in (model, twins.plain)]
    for _ in range(6):
        twins(rows("cpu"))
        for array in arrays:
            array *= 0.5
    assert_streams(model)


class RawCopy(nn.Linear):
    """Reaches its weight as a Triton kernel would."""

    def forward(self, x):
        address, weight = self.weight.data_ptr(), torch.empty_like(self.weight)
        torch.relu(x)
        if weight.is_cpu:
            ctypes.memmove(weight.data_ptr(), address, weight.nbytes)
        else:
            arguments = map(ctypes.c_size_t, (weight.data_ptr(), address, weight.nbytes, 0))
            assert ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2(*arguments) == 0
        return x @ weight


def test_a_pointer_in_a_call_is_valid_to_the_end_of_its_module(device):
    model = nn.Sequential(*(RawCopy(WIDTH[device], WIDTH[device]) for _ in range(32))).to(device)
    twins = budgeted(model, device)
    for _ in range(8):
        twins(rows(device))
    assert_streams(model)
    assert memory(model)["spilled_bytes"] == 0


def test_an_access_that_cannot_be_served_raises(device):
    model = stack(device)
    twins = budgeted(model, device)
    with pytest.raises(RuntimeError, match="this weight is under a budget.*respool.restore"):
        model.blocks[0].up.weight.untyped_storage()[:512]
    twins(rows(device))


def test_a_weights_storage_is_indexed_and_copied(device):
    model = stack(device)
    twins = budgeted(model, device, 0.3)
    twins.settle(lambda: (rows(device),))
    for ours, theirs in zip(model.blocks, twins.plain.blocks, strict=True):
        ours, theirs = (block.up.weight.untyped_storage() for block in (ours, theirs))
        assert ours[5] == theirs[5]
        ours[2] = theirs[2] = 77
    ours, theirs = (m.blocks[0].up.bias.untyped_storage() for m in (model, twins.plain))
    assert torch.UntypedStorage(ours).tolist() == theirs.tolist()
    twins.settle(lambda: (rows(device),), calls=6)
    assert_streams(model)
    assert_same_model(respool.restore(model), twins.plain)


def test_a_weight_says_that_it_is_not_shared():
    model = stack("cpu")
    twins = budgeted(model, "cpu")
    twins.settle(lambda: (rows("cpu"),))
    assert not any(weight.is_shared() for weight in model.parameters())
    assert torch.zeros(1).share_memory_().is_shared()
    assert_streams(model)


def test_gradients_reach_streamed_weights(device):
    model = stack(device, 32)
    twins = budgeted(model, device, 0.6)
    x = rows(device)
    with torch.enable_grad():
        for m in (model, twins.plain):
            m(x).sum().backward()
    assert_same(model.blocks[0].up.weight.grad, twins.plain.blocks[0].up.weight.grad)


def with_weights(model, x):
    return lambda weights: torch.func.functional_call(model, weights, (x,)).sum()


TRANSFORMS = {
    "vjp": lambda model, x, weights: torch.func.vjp(with_weights(model, x), weights)[1](x.new_ones(()))[0],
    "an ensemble": lambda model, x, weights: torch.vmap(with_weights(model, x))(
        {name: torch.stack([weight, -weight]) for name, weight in weights.items()}
    ),
    "per sample": lambda model, x, weights: torch.vmap(lambda row: torch.func.grad(with_weights(model, row))(weights))(
        x
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func_transforms_a_model_by_its_weights(device, transform):
    twins, x = budgeted(stack(device, 32), device, 0.7), rows(device)
    results = [
        TRANSFORMS[transform](model, x, {"blocks.3.up.weight": model.blocks[3].up.weight.detach()})
        for model in (twins.fast, twins.plain)
    ]
    assert_same(*results)
    twins.settle(lambda: (rows(device),), calls=9)
    assert_streams(twins.fast)


def test_autocast_keeps_no_copies_of_the_weights(device):
    model = stack(device, 32)
    twins = budgeted(model, device, 0.3)
    with torch.autocast(device, torch.bfloat16):
        twins.settle(lambda: (rows(device),))
    assert memory(model)["streamed_bytes"] > 0


def test_a_function_around_a_budgeted_model_leaves_it_to_its_budget(device):
    model = stack(device)
    twins = budgeted(model, device)
    outer = Twins(lambda x: model(x) + 1)
    for _ in range(16):
        outer(rows(device))
    assert "under another model's budget" in str(respool.explain(outer.fast))
    assert twins.replayed > 0


def test_a_named_kernel_takes_a_streamed_weight(device):
    model = stack(device)
    twins = budgeted(model, device)
    x = rows(device)
    for _ in range(3):
        assert_same(*(respool.kernels.rms_norm(x, m.blocks[0].up.weight[0]) for m in (model, twins.plain)))
