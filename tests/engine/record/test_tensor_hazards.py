"""Who owns the outputs, values that steer the Python, aliasing, and odd tensors."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


@dataclasses.dataclass
class Result:
    hidden: list
    extras: dict


def deep(x):
    """Enough steps that do not fuse for a CUDA graph to pay."""
    for _ in range(8):
        x = x.softmax(-1).roll(1, -1) + x
    return x


def test_outputs_survive_later_calls(device):
    def forward(x):
        y = deep(x)
        return Result([y, Pair(y + 1, 3)], {"sum": y.sum(), "zeros": torch.zeros(2, device=x.device)})

    twins = Twins(forward)
    inputs = [torch.randn(4, 8, device=device) for _ in range(8)]
    kept = [twins(x) for x in inputs]
    assert twins.replayed == len(inputs) - WARM_UP
    assert summary(twins.fast)["regions"][0]["mode"] == ("graph" if device == "cuda" else "steps")
    assert_same(kept, [forward(x) for x in inputs])


def test_an_output_is_fed_back_in(device):
    twins = Twins(deep)
    states = [torch.randn(4, 8, device=device)]
    for _ in range(8):
        states.append(twins(states[-1]))
    assert twins.replayed == 8 - WARM_UP
    assert_same(states[1:], [deep(x) for x in states[:-1]])


def test_the_caller_may_change_what_it_gets(device):
    twins = Twins(lambda x: [deep(x), torch.arange(3, device=x.device), torch.tensor([1.0]), {"notes": []}])
    for _ in range(8):
        *tensors, extras = twins(torch.randn(4, 8, device=device))
        for tensor in tensors:
            tensor.add_(1).resize_(64)
        extras["notes"].append(1)
    assert twins.replayed == 8 - WARM_UP


def test_identity_within_the_result_is_kept(device):
    weight = torch.ones(8, device=device)

    def forward(x):
        y, shared = deep(x), []
        return y, Slotted(y), x, weight, shared, shared, y + 1, y + 1

    fast = respool.accelerate(forward)
    for _ in range(6):
        x = torch.randn(4, 8, device=device)
        y, slotted, argument, state, one, other, equal, twin = fast(x)
        assert (slotted.value is y, argument is x, state is weight, one is other) == (True,) * 4
        equal.zero_()
        assert_same(twin, deep(x) + 1)
    assert summary(fast)["replayed_calls"] == 6 - WARM_UP


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(lambda y: lambda: y, lambda f: f()), (lambda y: iter([y]), next), (lambda y: (y for _ in "a"), next)],
)
def test_a_result_that_cannot_be_rebuilt_is_eager(wrap, unwrap):
    fast = respool.accelerate(lambda x: wrap(x * 2 + 1))
    for _ in range(8):
        x = torch.randn(4)
        assert_same(unwrap(fast(x)), x * 2 + 1)
    assert "it returns a new" in summary(fast)["regions"][0]["reason"]


# Each turns an integer tensor `n`, which is 2 or 3, into something that only the host can know.
HOST_READS = {
    "item": lambda x, n: x * n.item(),
    "bool": lambda x, n: x + 1 if n > 2 else x - 1,
    "tolist": lambda x, n: x * n.expand(2).tolist()[1],
    "range": lambda x, n: sum(x for _ in range(n)),
    "format": lambda x, n: x * int(f"{n:d}"),
    "equal": lambda x, n: x * torch.equal(n, n.clamp(max=2)),
    "allclose": lambda x, n: x * torch.allclose(n, n.clamp(max=2)),
    "slice": lambda x, n: x[:n] + 1,
    "select": lambda x, n: x[n] + 1,
    "narrow": lambda x, n: x.narrow(0, n, 1) + 1,
    "size": lambda x, n: x.new_ones(n) + x[0, 0],
    "arange": lambda x, n: torch.arange(n, device=x.device) + x[0, 0],
    "full": lambda x, n: torch.full((8,), n, device=x.device) + x,
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "pad": lambda x, n: F.pad(x, (0, n)),
    "topk": lambda x, n: x.topk(n).values,
    "one_hot": lambda x, n: F.one_hot(n[None]) + x[0, 0],
    "nonzero": lambda x, n: x[(torch.arange(4, device=x.device) < n).nonzero()[:, 0]],
    "mask": lambda x, n: x[torch.arange(4, device=x.device) < n] * 2,
    "mask store": lambda x, n: x.clone().index_put_((torch.arange(4, device=x.device) < n,), x[0]),
    "masked_select": lambda x, n: x[0].masked_select(torch.arange(8, device=x.device) < n),
    "unique": lambda x, n: torch.arange(8, device=x.device).minimum(n).unique() + x[0, 0],
    "bincount": lambda x, n: n[None].bincount() + x[0, 0],
    "repeat_interleave": lambda x, n: x.repeat_interleave(n, 0),
    "linspace": lambda x, n: torch.linspace(n * 0, n, 8, device=x.device) + x,
}

UNSEEN_READS = {
    "tensor of tensors": lambda x, n: x[:, :2] * torch.tensor([n, n], device=x.device),
    "Tensor of tensors": lambda x, n: x[:, :2] * torch.Tensor([n, n]).to(x.device),
    "new_tensor": lambda x, n: x * x.new_tensor([n]),
    "list index": lambda x, n: x[[n, n - 1], :] + 1,
    "tensor_split": lambda x, n: x.tensor_split(n.cpu()[None])[0] + 1,
    "sections": lambda x, n: x.tensor_split(n.cpu(), 1)[0] + 1,
    "numpy": lambda x, n: x * int(n.cpu().numpy()),
    "repr": lambda x, n: x * ("3" in repr(n)),
    "dlpack": lambda x, n: x * torch.from_dlpack(n),
    "capsule": lambda x, n: x * torch.from_dlpack(torch.to_dlpack(n)),
    "storage": lambda x, n: x * n.untyped_storage()[0],
    "apply_": lambda x, n: x * n.cpu().clone().apply_(lambda value: value + 1),
    "packed": lambda x, n: nn.utils.rnn.pack_padded_sequence(x[:, None], n.cpu()[None]).data + 1,
}


@pytest.mark.parametrize("read", HOST_READS)
def test_a_host_read_replays_for_each_of_its_values(read, device):
    twins = Twins(lambda x, n: HOST_READS[read](deep(x), n + 1))
    make_args = lambda n: lambda: (torch.randn(4, 8, device=device), torch.tensor(n, device=device))  # noqa: E731
    twins.settle(make_args(1))
    twins.settle(make_args(2))
    for n in (1, 2, 1):
        twins.settle(make_args(n), calls=1)


@pytest.mark.parametrize("read", UNSEEN_READS)
def test_a_read_behind_the_dispatcher_is_never_frozen(read, device):
    twins = Twins(lambda x, n: UNSEEN_READS[read](x, n + 1))
    for n in [1] * 6 + [2] * 6:
        twins(torch.randn(4, 8, device=device), torch.tensor(n, device=device))
    region = summary(twins.fast)["regions"][0]
    assert region["mode"] in ("steps", "graph") or (region["reason"] and __file__ in region["where"]), region


OUT_FORMS = {
    "nonzero": lambda x: torch.nonzero(x > 0, out=x.new_empty(0)),
    "masked_select": lambda x: torch.masked_select(x, x > 0, out=x.new_empty(0)),
    "index": lambda x: torch.ops.aten.index.Tensor_out(x, [x > 0], out=x.new_empty(0)),
    "bincount": lambda x: torch.ops.aten.bincount.out(x, out=x.new_empty(0)),
    "repeat_interleave": lambda x: torch.ops.aten.repeat_interleave.Tensor_out(x, out=x.new_empty(0)),
    "unique": lambda x: torch.ops.aten._unique2.out(x, **{f"out{i}": x.new_empty(0) for i in range(3)})[0],
}


@pytest.mark.parametrize("form", OUT_FORMS)
def test_the_shape_of_an_out_argument_is_never_frozen(form, device):
    twins = Twins(lambda x: OUT_FORMS[form](x) * 2)
    for first in (4, 4, 4, 4, 4, 6, 1):
        twins((torch.arange(8, device=device) - first).relu())
    assert "`out=` argument a shape that depends on values" in summary(twins.fast)["regions"][0]["reason"]


def test_an_out_argument_of_a_fixed_shape_replays(device):
    twins = Twins(lambda x, rows: torch.ops.aten.index.Tensor_out(deep(x), [rows], out=x.new_empty(0)) * 2)
    twins.settle(lambda: (torch.randn(4, 8, device=device), torch.randint(4, (3,), device=device)))


def test_a_pooled_mask_is_computed_by_a_replay(device):
    """On the CPU `max_pool1d` calls no op for its work. A result of NaNs would pass for a mask of ones."""
    twins = Twins(lambda x, mask: torch.where(F.max_pool1d(mask, 2) != 0, x, 0) + 1)
    mask = torch.ones(1, 128, device=device)
    twins.settle(lambda: (torch.randn(1, 64, device=device), mask))
    mask[:, 40:] = 0
    twins.settle(lambda: (torch.randn(1, 64, device=device), mask), calls=1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * torch._shape_as_tensor(x).bool(), "_shape_as_tensor fills a tensor"),
        (lambda x: x * torch._shape_as_tensor(x).abs_().bool(), "_shape_as_tensor fills a tensor"),
        (lambda x: torch._saturate_weight_to_fp16(x * 2) + 1, "_saturate_weight_to_fp16 reads"),
    ],
)
@pytest.mark.filterwarnings("ignore:FOUND weight out of range")
def test_an_op_that_works_behind_the_dispatcher_runs_eager(function, reason):
    twins = Twins(function)
    for scale in [1] * 6 + [1e6] * 2:
        twins(torch.randn(2, 2) * scale)
    assert reason in summary(twins.fast)["regions"][0]["reason"]


def test_a_tensor_that_starts_empty_and_is_filled_by_ops_replays(device):
    def function(x):
        parts = torch.empty(2, 4, 4, device=x.device).flatten(0, 1).unflatten(0, (2, 4))
        parts[0] = x
        torch.matmul(x, x, out=parts[1])
        return parts

    Twins(function).settle(lambda: (torch.randn(4, 4, device=device),))


def test_a_read_tells_the_zeros_apart_and_accepts_nan(device):
    twins = Twins(lambda x, n: 1 / (x * n.item()))
    for value in (0.0, -0.0, float("nan")):
        twins.settle(lambda value=value: (torch.rand(4, device=device), torch.tensor(value, device=device)))


class Gate(nn.Module):
    """Writes to a buffer and an argument, and draws numbers, before it branches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, flag):
        self.total += deep(x.mul_(2)).sum(0) + torch.rand_like(self.total)
        return deep(x) + self.total if flag.any() else x - self.total


def test_what_ran_before_a_branch_that_went_the_other_way_is_undone(device):
    twins, histories = Twins(Gate().to(device)), []
    for model in (twins.fast, twins.plain):
        torch.manual_seed(1)
        histories.append([])
        for flag in [0, 0, 1, 0, 0, 0, 1, 1, 1, 1, 0, 1, 0]:
            x = torch.randn(4, 8, device=device)
            histories[-1].append((model(x, torch.tensor([flag], device=device)), x, model.total.clone()))
    assert_same(*histories)
    assert twins.replayed >= 5


class Skipper(nn.Module):
    """Reuses the residual of its blocks while its input changes little."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
        self.previous = self.residual = None

    def forward(self, x):
        if self.previous is None or (x - self.previous).abs().mean().item() > 0.15:
            self.previous, self.residual = x, self.blocks(x) - x
        return x + self.residual


def test_a_step_skipping_cache_replays(device):
    twins = Twins(Skipper().to(device))
    x = torch.randn(4, 8, device=device)
    for step in range(29):
        twins(x + step / 10)
    assert twins.replayed >= 18, str(respool.explain(twins.fast))


def test_a_value_that_never_repeats_is_blamed_on_its_line():
    def forward(x):
        y = x * 2
        return y / float(str(y.max().item()))

    twins = Twins(forward)
    for _ in range(10):
        twins(torch.randn(4))
    region = summary(twins.fast)["regions"][0]
    assert "value that keeps changing" in region["reason"]
    assert region["where"] == f"{__file__}:{forward.__code__.co_firstlineno + 2}"


def overwrite(a, b):
    a.mul_(2)
    a[0] = deep(b)[1]
    return a + b


ALIASINGS = {
    "apart": lambda base: (base[:4].clone(), base[4:].clone()),
    "same": lambda base: (x := base[:4], x),
    "same memory": lambda base: (base[:4], base[:4]),
    "overlapping": lambda base: (base[:4], base[2:6]),
    "neighbours": lambda base: (base[:4], base[4:]),
    "interleaved": lambda base: (base[::2], base[1::2]),
}


def test_arguments_that_are_written_under_each_aliasing(device):
    fast = respool.accelerate(overwrite)
    for name in [name for name in ALIASINGS for _ in range(WARM_UP + 3)] + list(ALIASINGS):
        base = torch.randn(8, 16, device=device)
        copy = base.clone()
        ours, theirs = ALIASINGS[name](base), ALIASINGS[name](copy)
        assert_same((fast(*ours), ours, base), (overwrite(*theirs), theirs, copy), name)
    assert summary(fast)["replayed_calls"] >= 4 * len(ALIASINGS)


def test_arguments_that_share_memory_through_numpy():
    fast = respool.accelerate(overwrite)
    for shared in [False] * 5 + [True] * 5:
        pairs = [
            (x, torch.from_numpy(x.numpy()) if shared else x.clone()) for x in map(torch.clone, [torch.randn(4, 8)] * 2)
        ]
        assert_same((fast(*pairs[0]), pairs[0]), (overwrite(*pairs[1]), pairs[1]))
    assert summary(fast)["plans"] == 1  # for the calls whose arguments share nothing
    assert summary(fast)["replayed_calls"] > 5 - WARM_UP


def test_outputs_that_are_views_stay_views(device):
    state = torch.zeros(4, 8, device=device)

    def forward(x):
        y = deep(x)
        return x[1:], state.t(), y, y[:, 2], y.view(torch.int32)

    fast = respool.accelerate(forward)
    for _ in range(6):
        x = torch.randn(4, 8, device=device)
        actual = fast(x)
        assert_same(actual, forward(x))
        owners = x, state, actual[2], actual[2], actual[2]
        assert [t.data_ptr() - owner.data_ptr() for t, owner in zip(actual, owners, strict=True)] == [32, 0, 0, 8, 0]
        assert actual[0]._base is x and actual[1]._base is state
        version = actual[3]._version
        actual[2].neg_()
        assert actual[3]._version == version + 1
    assert summary(fast)["replayed_calls"] == 6 - WARM_UP


@pytest.mark.parametrize("returns_base", [False, True])
def test_a_write_through_one_returned_view_reaches_the_gradient_of_another(returns_base):
    def forward(x):
        y = deep(x)
        return y[:, 0], y if returns_base else y[:2]

    def gradient(function):
        weight = torch.ones(4, requires_grad=True)
        with torch.enable_grad():
            first, second = function(torch.randn(4, 8))
            (first.add_(weight).sum() + second.sum()).backward()
        return weight.grad

    fast = respool.accelerate(forward)
    for _ in range(WARM_UP + 2):
        assert_same(gradient(fast), gradient(forward))
    assert summary(fast)["replayed_calls"] == 2


def test_a_buffer_that_is_also_passed_as_the_argument(device):
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4, 8))

        def forward(self, x):
            self.total.mul_(0.5).add_(deep(x))
            return x + 1

    twins = Twins(Accumulator().to(device))
    other = torch.randn(4, 8, device=device)
    for own in [False] * 5 + [True] * 5 + [False, True]:
        assert_same(*[(model(model.total if own else other), model.total) for model in (twins.fast, twins.plain)])
    assert twins.replayed >= 6


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.unsqueeze_(0), lambda x: x.resize_(64).zero_()])
def test_an_argument_whose_shape_is_changed_in_place(change):
    fast = respool.accelerate(lambda x: change(x) * 2 + 1)
    for _ in range(8):
        ours, theirs = map(torch.clone, [torch.randn(4, 4)] * 2)
        assert_same((fast(ours), ours), (change(theirs) * 2 + 1, theirs))
    assert summary(fast)["regions"][0]["mode"] == "eager"


@pytest.mark.parametrize("write", [lambda fast, x: fast(x, True), lambda fast, x: fast(x, False).add_(1)])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(write):
    fast = respool.accelerate(lambda x, inside: x.add_(1) if inside else x[(x * 2 + 1).dim() :])
    for _ in range(6):
        x = torch.ones(4)
        with torch.enable_grad():
            loss = (torch.ones(4, requires_grad=True) * x).sum()
        write(fast, x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert summary(fast)["replayed_calls"] > 0


SPECIAL = [float("nan"), float("inf"), -float("inf"), -0.0, 0.0, 1e-40, -1e-45, 3e38, 6e-8, 1.0]

ODD_TENSORS = {
    "empty": lambda d: torch.randn(0, 3, device=d),
    "zero-dimensional": lambda d: torch.randn((), device=d),
    "misaligned": lambda d: torch.randn(70, device=d)[1:],
    "misaligned half": lambda d: torch.randn(70, device=d).half()[3:],
    "expanded": lambda d: torch.randn(5, 1, device=d).expand(5, 7),
    "overlapping": lambda d: torch.randn(20, device=d).unfold(0, 5, 2),
    "permuted": lambda d: torch.randn(2, 3, 4, 5, device=d).permute(2, 0, 3, 1),
    "strides of ones": lambda d: torch.randn(64, device=d).as_strided((1, 4, 1), (7, 1, 9)),
    "many dimensions": lambda d: torch.randn([3] * 9, device=d)[(slice(2),) * 9],
    "complex": lambda d: torch.randn(9, dtype=torch.complex64, device=d),
    "int8": lambda d: torch.randint(-128, 128, (9,), dtype=torch.int8, device=d),
    "extreme int64": lambda d: torch.tensor([-(2**63), 2**63 - 1, 2**53 + 1], device=d),
    **{
        f"special {dtype}": lambda d, dtype=dtype: torch.tensor(SPECIAL * 7, device=d)[torch.randperm(70)].to(dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    },
}


def arithmetic(x, y):
    results = [x * y + x, -(x - y) / 2, (x + 0) * 1, (x * 0).abs() + 1, torch.where(x == y, x, -y)]
    results.append((x + y).sum().nan_to_num(7.0))  # different NaNs meet in it
    if not x.is_complex():
        results += [(x * 1).relu(), torch.maximum(x, -y), (-x).clamp(0, 1), (x / y).float().sqrt()]
    return results


@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_odd_tensors(kind, device):
    Twins(arithmetic).settle(lambda: (ODD_TENSORS[kind](device), ODD_TENSORS[kind](device)), calls=6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_special_values_that_warm_up_never_saw(dtype, device):
    twins = Twins(arithmetic)
    twins.settle(lambda: [torch.randn(100, dtype=dtype, device=device) for _ in range(2)])
    values = torch.tensor(SPECIAL, dtype=dtype, device=device)
    twins.settle(lambda: (values.repeat(10), values.repeat_interleave(10)), calls=1)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64], ids=["bfloat16", "float32", "float64"]
)
def test_two_different_nans_give_a_nan(dtype, device):
    """Which of them is not promised: ATen's own choice differs between its vector code and its scalar tail."""
    twins = Twins(lambda x, y: (x + -y, x - -y, x * -y, torch.cat([x, -y]).sum()))
    twins.settle(lambda: [torch.randn(100, dtype=dtype, device=device) for _ in range(2)])
    results = twins.fast(*(torch.full((100,), torch.nan, dtype=dtype, device=device) for _ in range(2)))
    assert all(result.isnan().all() for result in results)
    assert twins.replayed == 3


def test_nans_during_verification_only_delay_the_replay():
    twins = Twins(lambda x: (x + x * 2, -x + x, x - -x))
    for call in range(3):
        twins(torch.full((24,), torch.nan if call == 2 else 1.0))
    twins.settle(lambda: (torch.randn(24),), calls=40)


def test_slices_at_moving_offsets(device):
    weight, data = torch.randn(16, 16, device=device), torch.randn(400, device=device)
    twins = Twins(lambda x: (deep(x.view(4, 16) @ weight), x.sum()))
    for offset in [0] * 5 + [1] * 5 + [64, 65, 128, 129, 2, 4, 0]:
        twins(data[offset : offset + 64])
    assert twins.replayed >= 7


@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda: torch.randn(3, dtype=torch.cfloat).conj(), "conjugated"), (lambda: torch.eye(3).to_sparse(), "sparse")],
)
def test_tensors_that_cannot_replay(make, reason):
    twins = Twins(lambda x: (x * 2).to_dense() + 1)
    for _ in range(6):
        twins(make())
    assert reason in summary(twins.fast)["regions"][0]["reason"]


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free device memory")
    forward = lambda x: (x + 3) * x  # noqa: E731
    fast = respool.accelerate(forward)
    x = torch.empty(2**31 + 4099, dtype=torch.uint8, device="cuda")
    for _ in range(WARM_UP + 2):
        x.random_()
        same = torch.equal(fast(x), forward(x))
        assert same
    assert summary(fast)["replayed_calls"] == 2
    del x
    respool.restore(fast)


def test_a_write_to_a_lazy_clone_leaves_its_source_alone():
    forward = lambda x: x.mul_(2).add_(1)  # noqa: E731
    fast = respool.accelerate(forward)
    for _ in range(WARM_UP + 1):
        fast(torch.ones(16))
    source = torch.ones(16)
    assert_same(fast(torch._lazy_clone(source)), torch.full((16,), 3.0))
    assert_same(source, torch.ones(16))
    assert summary(fast)["replayed_calls"] == 2
