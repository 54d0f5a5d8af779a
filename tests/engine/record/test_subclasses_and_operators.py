"""What Python carries out for an op is traced like any other Python, and an operator that is vouched for is a step."""

import ctypes
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary

SETTINGS = {"gain": 1.0}
_names = (f"operators::op_{index}" for index in itertools.count())


class Packed(torch.Tensor):
    """Whole numbers and their scale."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, whole, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=torch.float32, device=whole.device)
        made.whole, made.scale = whole, scale
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.t.default:
            return Packed(args[0].whole.t(), args[0].scale)
        unpack = lambda packed: packed.whole * (packed.scale * SETTINGS["gain"])  # noqa: E731
        return func(*tree_map_only(Packed, unpack, args), **kwargs or {})


def packed(device, rows=8):
    return Packed(torch.randint(-9, 9, (rows, 8), dtype=torch.int8, device=device), 0.25)


CHANGES = {
    "values": lambda held, patch: held[0].whole.add_(1),
    "inner tensor": lambda held, patch: setattr(held[0], "whole", -held[0].whole),
    "scale": lambda held, patch: setattr(held[0], "scale", 0.5),
    "global": lambda held, patch: patch.setitem(SETTINGS, "gain", 3.0),
    "swap": lambda held, patch: torch.utils.swap_tensors(held[0], packed(held[0].device, 4)),
    "class": lambda held, patch: patch.setattr(
        Packed, "__torch_dispatch__", classmethod(lambda cls, func, types, args, kwargs=None: args[0].whole.float().t())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_subclass_with_its_own_dispatch_is_followed(change, mode, device, monkeypatch):
    twins = Twins(lambda x: (x @ held[0].t()).relu() * held[0].shape[0])
    with mode():
        held = [packed(device)]
        twins.settle(lambda: (torch.randn(3, 8, device=device),))
        CHANGES[change](held, monkeypatch)
        twins.settle(lambda: (torch.randn(3, 8, device=device),), calls=WARM_UP + 4)


def test_a_subclass_at_new_sizes(device):
    weight = packed(device)
    twins = Twins(lambda x: torch.mm(x, weight.t()).relu() / len(x))
    for rows in range(2, 12):
        twins(torch.randn(rows, 8, device=device))
    assert twins.replayed >= 6, str(respool.explain(twins.fast))


class Index(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(Index, lambda index: index.inner, args), **kwargs or {})


def test_a_slice_beside_a_subclass_that_is_an_index():
    columns = Index(torch.tensor([0, 2]))
    twins = Twins(lambda x: x[:8, columns] + 1)
    for rows in [2] * 5 + list(range(3, 12)):
        twins(torch.randn(rows, 4))
    assert twins.replayed > 0


def test_writes_to_a_subclass_are_counted():
    total = Index(torch.zeros(4))
    fast = respool.accelerate(lambda x: (total.add_(x), x + 1)[1])
    for _ in range(12):
        fast(torch.ones(4))
    assert (total._version, total.inner.tolist()) == (12, [12] * 4)


def test_a_subclass_under_autograd_runs_eager():
    weight = packed("cpu")
    fast = respool.accelerate(lambda x: torch.mm(x, weight))
    with torch.enable_grad():
        for _ in range(8):
            x = torch.randn(3, 8, requires_grad=True)
            assert fast(x).grad_fn is not None
    assert summary(fast)["replayed_calls"] == 0


class Tagged(torch.Tensor):
    pass


# Each is given a plain tensor, and the same as a subclass.
USES_OF_A_TAGGED_TENSOR = {
    "shape": lambda x, tagged: x * tagged.shape[0],
    "size": lambda x, tagged: x / tagged.size(0) + tagged.numel(),
    "len": lambda x, tagged: x + len(tagged),
    "item": lambda x, tagged: x * tagged.sin().max().item(),
    "pinned view": lambda x, tagged: tagged.view(tagged.shape[0] * 2, -1).sum(1),
    "pinned index": lambda x, tagged: tagged[: tagged.shape[0] // 2],
}


@pytest.mark.parametrize("use", USES_OF_A_TAGGED_TENSOR)
def test_the_sizes_of_a_subclass_with_its_own_functions_vary(use):
    twins = Twins(lambda x: USES_OF_A_TAGGED_TENSOR[use](x, x.as_subclass(Tagged)).as_subclass(torch.Tensor) + 1)
    for rows in [2, 2, 2, 2, 2, *range(3, 14)]:
        twins(torch.randn(rows, 8))
    assert twins.replayed >= (2 if "pinned" in use else 8), str(respool.explain(twins.fast))


def operator(kernel, **options):
    def annotated(x: torch.Tensor) -> torch.Tensor:
        return kernel(x)

    return torch.library.custom_op(next(_names), annotated, mutates_args=(), **options)


def by_name(definition):
    return getattr(torch.ops.operators, definition._name)


@pytest.mark.parametrize("reach", [lambda definition: definition, by_name], ids=["definition", "torch.ops"])
def test_a_kernel_in_python_is_followed(reach, device):
    scale = [2.0]
    definition = operator(lambda x: x.sin() * scale[0])
    call = reach(definition)
    twins = Twins(lambda x: call(x) + 1)
    changes = [lambda: None, lambda: scale.insert(0, 3.0), lambda: definition.register_kernel(device)(lambda x: -x)]
    changes += [lambda: definition.register_kernel(device)(lambda x: x.cos())]
    for change in changes:
        change()
        twins.settle(lambda: (torch.randn(4, device=device),), calls=WARM_UP + 5)


def test_a_kernel_that_is_registered_again():
    twins = Twins(lambda x: torch.ops.again.clone(x) + 1)
    with torch.library._scoped_library("again", "DEF") as definitions:
        definitions.define("clone(Tensor x) -> Tensor")
        for kernel in (lambda x: x * 2, lambda x: x * 3):
            with torch.library._scoped_library("again", "IMPL") as kernels:
                kernels.impl("clone", kernel, "CPU")
                twins.settle(lambda: (torch.randn(4),), calls=WARM_UP + 4)


def test_a_kernel_with_a_hidden_effect_runs_once_a_call(device):
    tickets = itertools.count()
    definition = operator(lambda x: x * next(tickets))
    fast = respool.accelerate(lambda x: definition(x) + 1)
    assert [fast(torch.ones((), device=device)).item() for _ in range(12)] == list(range(1, 13))


class Counter:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * self.calls


def count_in(x, state):
    state.append(None)
    return x * len(state)


KERNELS_WITH_STATE = {
    "object": Counter,
    "method": lambda: Counter().__call__,
    "partial": lambda: functools.partial(count_in, state=[]),
    "default": lambda: lambda x, state=[]: count_in(x, state),
    "C function": lambda: functools.partial(next, map(torch.tensor, itertools.count(1.0))),
    "list of results": lambda: functools.partial(next, iter(torch.arange(1.0, 99).unbind())),
}


@pytest.mark.parametrize("kernel", KERNELS_WITH_STATE)
@pytest.mark.parametrize("register", [torch.library.impl, torch.library.register_kernel])
def test_a_kernel_whose_state_no_name_leads_to_runs_once_a_call(kernel, register):
    with torch.library._scoped_library("stateful", "FRAGMENT") as library:
        library.define("count(Tensor x) -> Tensor")
        register("stateful::count", "cpu", KERNELS_WITH_STATE[kernel](), lib=library)
        fast = respool.accelerate(lambda x: torch.ops.stateful.count(x) + 1)
        assert [fast(torch.ones(())).item() for _ in range(12)] == list(range(2, 14))


def test_a_kernel_that_returns_a_view_at_one_size_raises_there():
    definition = operator(lambda x: x.t().reshape(-1))
    twins = Twins(lambda x: definition(x) + 1)
    for rows in range(2, 10):
        twins(torch.randn(rows, 3))
    assert twins.replayed > 0
    with pytest.raises(RuntimeError, match="alias"):
        twins.fast(torch.randn(1, 3))


def raw_copy(x):
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result.add_(1)


def test_an_operator_with_raw_access_replays_once_it_is_vouched_for():
    definition = operator(raw_copy)
    for is_vouched in (False, True):
        assert not is_vouched or respool.vouch(definition) is definition
        twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
        twins.edit(lambda model: model.register_forward_hook(lambda _, args, y: definition(y) * 2))
        for rows in [2] * 6 + list(range(3, 9)):
            twins(torch.randn(rows, 4))
        assert twins.replayed >= 6 if is_vouched else "respool.vouch" in str(respool.explain(twins.fast))


@pytest.mark.parametrize("name", ["clone", "empty_like", "relu", "cat"])
def test_a_vouched_operator_that_shares_a_name_with_atens(name, device):
    with torch.library._scoped_library("namesakes", "FRAGMENT") as library:
        library.define(f"{name}(Tensor self) -> Tensor", tags=[torch.Tag.pointwise])
        library.impl(name, lambda x: raw_copy(x) if x.is_cpu else x * 3, device.upper())
        call = respool.vouch(getattr(torch.ops.namesakes, name).default)
        Twins(lambda x: call(x * 2).sin() + 1).settle(lambda: (torch.randn(4, device=device),))


def test_a_vouched_operator_whose_shape_depends_on_values():
    positive = respool.vouch(operator(lambda x: x[x > 0]))
    function = lambda x: (y := positive(x)).sum() / (len(y) + 1)  # noqa: E731
    fast = respool.accelerate(function)
    for x in [torch.ones(6)] * 6 + list(torch.randn(12, 6)):
        assert_same(fast(x), function(x))
    assert summary(fast)["replayed_calls"] >= 6


def on_default_stream(work):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return work()


def accumulate_into_stray_zeros(x):
    total = torch.empty_like(x)
    on_default_stream(total.zero_)
    return total.add_(x) * 1


LAUNCHES = {
    "current stream": lambda x: x * 3,
    "wrong stream": lambda x: on_default_stream(lambda: x * 3),
    "wrong stream, and then the right one": lambda x: on_default_stream(lambda: x * 3) + 1,
    "only its zeros on the wrong stream": accumulate_into_stray_zeros,
    "a wait for the device": lambda x: x * x.max().item(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("of_weight", [False, True])
def test_a_graph_holds_a_vouched_operator_only_if_it_is_captured(launch, of_weight):
    calls = []
    vouched = respool.vouch(operator(lambda x: calls.append(1) or LAUNCHES[launch](x)))
    weight = torch.rand(8, 8, device="cuda")

    def forward(x):
        for _ in range(4):
            x = (x @ weight).tanh()
        return (x @ vouched(weight) if of_weight else vouched(x) @ weight) @ weight

    fast = respool.accelerate(forward)
    for x in torch.randn(WARM_UP + 5, 8, 8, device="cuda"):
        weight.uniform_()
        expected = forward(x.clone())
        calls.clear()
        assert_same(fast(x.clone()), expected)
    assert summary(fast)["regions"][0]["mode"] == "graph", respool.explain(fast)
    assert len(calls) == (launch != "current stream")


def test_vouch_takes_only_operators():
    with pytest.raises(TypeError, match="custom_op"):
        respool.vouch(raw_copy)
