"""An accelerated module stays the module that it was, and follows every edit."""

import copy
import inspect
import io
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import respool
from respool._model.entries import entry_of
from tests.support.twins import Twins, assert_same


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return x + self.dropout(F.relu(self.norm(self.linear(x)))).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, *, scale=1.0):
        for block in self.blocks:
            x = block(x)
        return x * scale


def warm(device="cpu"):
    twins = Twins(Net().to(device).eval())
    make_args = lambda: (torch.randn(4, 8, device=device),)  # noqa: E731
    twins.settle(make_args)
    return twins, make_args


def test_names_and_types_are_unchanged():
    twins, _ = warm()
    fast, plain = twins.fast, twins.plain
    assert type(fast) is Net
    assert repr(fast) == repr(plain)
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    assert set(dir(fast)) == set(dir(plain))
    assert [name for name, _ in fast.named_modules()] == [name for name, _ in plain.named_modules()]
    assert_same(fast.state_dict(), plain.state_dict())


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"respool._" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_runs_on_its_own_weights(duplicate, device):
    twins, make_args = warm(device)
    other, expected = duplicate(twins.fast), copy.deepcopy(twins.plain)
    for model in (other, expected):
        model.blocks[0].linear.weight.mul_(2)
    for _ in range(5):
        args = make_args()
        assert_same(other(*args), expected(*args))
    twins.settle(make_args, calls=1)


def test_a_shallow_copy_and_a_replica_run_on_their_own_attributes():
    twins, make_args = warm()
    for duplicate in (copy.copy, nn.Module._replicate_for_data_parallel):
        pair = [duplicate(twins.fast), duplicate(twins.plain)]
        for model in pair:
            model._modules = {"blocks": model.blocks[:1]}
        args = make_args()
        assert_same(pair[0](*args), pair[1](*args))


def test_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=16, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    twins = Twins(transformers.BertModel(config).eval())
    twins.settle(lambda: (torch.randint(16, (1, 4)),), calls=6)
    twins.fast.save_pretrained(tmp_path / "fast")
    twins.plain.save_pretrained(tmp_path / "plain")
    files = [{file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("fast", "plain")]
    assert files[0] == files[1]


def shifted_state(model):
    return {name: value + 1 for name, value in model.state_dict().items()}


IN_PLACE = {
    "mul_": lambda model: model.blocks[0].linear.weight.mul_(2),
    "data": lambda model: model.blocks[0].linear.weight.data.add_(1),
    "buffer": lambda model: model.blocks[1].norm.running_var.data.fill_(4),
    "load_state_dict": lambda model: model.load_state_dict(shifted_state(model)),
}


@pytest.mark.parametrize("edit", IN_PLACE)
def test_an_edit_in_place_keeps_the_plan(edit, device):
    twins, make_args = warm(device)
    twins.edit(IN_PLACE[edit])
    twins.settle(make_args, calls=1)
    assert_same(twins.fast.state_dict(), twins.plain.state_dict())


def first(model):
    return model.blocks[0].linear


def move_storage(model):
    weight = first(model).weight
    values, storage = weight + 1, weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    model.squatter = torch.zeros_like(values)
    storage.resize_(size)
    weight.copy_(values)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


WEIGHT_EDITS = {
    "data": lambda model: setattr(first(model).weight, "data", first(model).weight + 1),
    "transposed data": lambda model: setattr(first(model).weight, "data", first(model).weight.t()),
    "parameter": lambda model: setattr(first(model), "weight", nn.Parameter(first(model).weight + 1)),
    "set_": lambda model: first(model).weight.set_(first(model).weight + 1),
    "swap": lambda model: torch.utils.swap_tensors(first(model).weight, model.blocks[1].linear.weight),
    "assign": lambda model: model.load_state_dict(shifted_state(model), assign=True),
    "to and back": lambda model: model.bfloat16().float(),
    "tie": lambda model: setattr(first(model), "weight", model.blocks[1].linear.weight),
    "no bias": lambda model: setattr(first(model), "bias", None),
    "storage": move_storage,
}

STRUCTURE_EDITS = {
    "hook": lambda model: first(model).register_forward_hook(lambda _, args, y: y * 2),
    "pre-hook": lambda model: first(model).register_forward_pre_hook(lambda _, args: args[0] + 1),
    "root hook": lambda model: model.register_forward_pre_hook(lambda _, a, k: (a, {"scale": 2}), with_kwargs=True),
    "child's forward": lambda model: setattr(first(model), "forward", torch.sin),
    "root's forward": lambda model: setattr(model, "forward", types.MethodType(lambda m, x: m.blocks[1](x), model)),
    "child": lambda model: setattr(model.blocks[0], "norm", nn.Identity()),
    "class": lambda model: setattr(first(model), "__class__", Negated),
    "append": lambda model: model.blocks.append(model.blocks[0]),
    "delete": lambda model: model.blocks.__delitem__(1),
    "eps": lambda model: setattr(model.blocks[0].norm, "eps", 0.5),
    "train": lambda model: model.train(),
    "parametrize": lambda model: parametrize.register_parametrization(first(model), "weight", Doubled()),
}


def follow(change, device):
    twins, make_args = warm(device)
    twins.edit(change)
    twins.settle(make_args)
    assert_same(twins.fast.state_dict(), twins.plain.state_dict())


@pytest.mark.parametrize("edit", WEIGHT_EDITS)
def test_a_replaced_weight_gets_a_new_plan(edit, device):
    follow(WEIGHT_EDITS[edit], device)


class Tagged(nn.Parameter):
    pass


def give_history(weight):
    with torch.enable_grad():
        weight.add_(torch.ones(1, requires_grad=True))


def replace_dict(owner):
    """The old one is returned and so lives on, which no watcher is told of."""
    old, owner.__dict__ = vars(owner), dict(vars(owner))
    return old


def set_data(view):
    return lambda weight: setattr(weight, "data", view(weight.data))


# Each changes one thing about a tensor, and no dict.
UNANNOUNCED = {
    "sizes": set_data(lambda w: w[:2]),
    "strides": set_data(lambda w: w.transpose(0, 1)),
    "rank": set_data(lambda w: w[..., None]),
    "offset": lambda w: w.as_strided_(w.shape, w.stride(), 1),
    "dtype": set_data(lambda w: w.view(torch.int32)),
    "negation": lambda w: torch._C._set_neg(w, True),
    "address": lambda w: w.untyped_storage().resize_(1 << 20),
    "storage": set_data(lambda w: torch.from_numpy(w.numpy())),
    "requires_grad": lambda w: w.requires_grad_(),
    "history": give_history,
    "class": lambda w: setattr(w, "__class__", Tagged),
    "dict": replace_dict,
    "impl": lambda w: torch._C._swap_tensor_impl(w, nn.Parameter(w.data, requires_grad=False)),
}


@pytest.mark.parametrize("rank", [2, 5, 6])
@pytest.mark.parametrize("edit", UNANNOUNCED)
def test_every_property_of_one_weight_among_many_is_guarded(edit, rank):
    model = nn.Linear(4, 4)
    shape = (4, 4) + (1,) * (rank - 2)
    make = lambda: nn.Parameter(torch.zeros(17)[:16].view(shape).detach(), requires_grad=False)  # noqa: E731
    model.spares = [make() for _ in range(20)]
    x = torch.randn(4)
    respool.accelerate(model)
    for _ in range(5):
        model(x)
    assert entry_of(model).would_replay(x)
    weight = model.spares[13]
    kept = UNANNOUNCED[edit](weight)  # noqa: F841
    # Another TensorImpl on the same memory is as good as the old one, and is what is watched from then on.
    if edit == "impl":
        assert entry_of(model).would_replay(x)
        weight.requires_grad_()
    assert not entry_of(model).would_replay(x)


def test_a_dict_that_is_exchanged_while_the_old_one_lives():
    twins, make_args = warm()
    kept = [replace_dict(model.blocks[2].norm) for model in (twins.fast, twins.plain)]  # noqa: F841
    twins.edit(lambda model: setattr(model.blocks[2].norm, "eps", 0.5))
    twins.settle(make_args)


def test_the_guards_do_not_read_what_a_list_has_let_go_of():
    """There are so many objects that their memory goes back to the system."""
    model = nn.Linear(4, 4)
    model.nested = [[[[index] for index in range(100_000)], torch.zeros(1)]]
    x = torch.randn(4)
    respool.accelerate(model)
    for _ in range(5):
        model(x)
    assert entry_of(model).would_replay(x)
    model.nested[0] = None
    assert not entry_of(model).would_replay(x)


@pytest.mark.gpu
def test_offloading_and_back():
    def round_trip(model):
        first(model.cpu()).weight.add_(1)
        model.cuda()

    follow(round_trip, "cuda")


def test_an_edit_through_numpy():
    twins, make_args = warm()
    twins.edit(lambda model: first(model).weight.detach().numpy().fill(0.5))
    twins.settle(make_args, calls=1)


def test_a_weight_that_is_replaced_at_every_stage_of_warm_up(device):
    for calls in range(1, 5):
        twins = Twins(Net().to(device).eval())
        for _ in range(calls):
            twins(torch.randn(4, 8, device=device))
        twins.edit(WEIGHT_EDITS["data"])
        twins.settle(lambda: (torch.randn(4, 8, device=device),))


@pytest.mark.parametrize("edit", STRUCTURE_EDITS)
def test_an_edit_of_the_structure_gets_a_new_plan(edit, device):
    follow(STRUCTURE_EDITS[edit], device)


def test_a_hook_that_is_removed(device):
    twins, make_args = warm(device)
    handles = [STRUCTURE_EDITS["hook"](model) for model in (twins.fast, twins.plain)]
    twins.settle(make_args)
    for handle in handles:
        handle.remove()
    twins.settle(make_args)


def test_a_global_hook():
    twins, make_args = warm()
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: y + 1):
        twins.settle(make_args)
    twins.settle(make_args)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (nn.Linear, "forward", lambda self, x: x @ self.weight),
        (F, "relu", torch.sigmoid),
        (torch, "relu", torch.sigmoid),
        (torch.Tensor, "tanh", torch.Tensor.sin),
        (torch.Tensor, "__add__", torch.Tensor.sub),
    ],
)
def test_a_patch_of_torch(owner, name, replacement, monkeypatch):
    twins, make_args = warm()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        twins.settle(make_args)
    twins.settle(make_args)


def test_a_pruned_model_replays():
    twins, make_args = warm()
    twins.edit(lambda model: prune.l1_unstructured(first(model), "weight", 0.5))
    for _ in range(14):
        twins(*make_args())
    twins.settle(make_args, calls=1)
    assert_same(first(twins.fast).weight, first(twins.plain).weight)


def test_an_attention_processor(device):
    processors = pytest.importorskip("diffusers.models.attention_processor")
    twins = Twins(processors.Attention(8, heads=2, dim_head=8).to(device).eval())
    for processor in (processors.AttnProcessor2_0, processors.AttnProcessor, processors.AttnProcessor2_0):
        twins.edit(lambda model, processor=processor: model.set_processor(processor()))
        twins.settle(lambda: (torch.randn(1, 4, 8, device=device),), calls=6)


def test_a_child_that_is_shared_with_another_accelerated_model():
    twins, make_args = warm()
    other = respool.accelerate(nn.Sequential(twins.fast.blocks[0], nn.Tanh()))
    for _ in range(5):
        args = make_args()
        assert_same(other(*args), twins.plain.blocks[0](*args).tanh())
    respool.restore(other)
    twins.settle(make_args)
