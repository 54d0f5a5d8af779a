"""Norms, sums and softmax in fused kernels, against eager."""

import pytest
import torch
from torch.nn import functional as F

import respool
from tests.support.twins import WARM_UP, Twins, assert_same_but_for_nans, fused_ops, launches, summary

CASES = [pytest.param("cpu", torch.float32, id="cpu")] + [
    pytest.param("cuda", dtype, id=f"cuda-{dtype}", marks=pytest.mark.gpu)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
]


def spelled_rms_norm(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate_halves(x, table):
    front, back = x.chunk(2, -1)
    return x * table + torch.cat([-back, front], -1) * table.flip(-1)


def rotate_pairs(x, table):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * table + torch.stack([-imaginary, real], -1).flatten(-2).float() * table).to(x.dtype)


# By the op that reduces. Each takes two tensors of one shape, and a weight for the last dimension.
EVERYWHERE = {
    "mean": lambda x, y, w: spelled_rms_norm(x + y, w),
    "sum": lambda x, y, w: (x * y).sum(-1) * 3,
    "native_layer_norm": lambda x, y, w: F.layer_norm(x + y, w.shape, w, w),
    "native_layer_norm bare": lambda x, y, w: F.layer_norm(x, w.shape, eps=1e-6) * w + y,
    "native_layer_norm weighted": lambda x, y, w: F.layer_norm(x - y, w.shape, w),
}
CUDA_ONLY = {
    "_fused_rms_norm": lambda x, y, w: F.rms_norm(x + y, w.shape, w),
    "_softmax": lambda x, y, w: (x * 0.3 + y).softmax(-1),
    "_log_softmax": lambda x, y, w: (x + y).log_softmax(-1),
}


def left_to_aten(device, dtype, width):
    """The shapes whose order the fuser does not follow."""
    if device == "cpu":
        return {name for name in EVERYWHERE if width < 16 or (width % 16 and "layer_norm" in name)}
    uneven = {"mean": width >= 128 and width % 4, "sum": width >= 128 and width % (16 // dtype.itemsize)}
    uneven |= {"_fused_rms_norm": width % 4, "_softmax": width > 2048, "_log_softmax": width > 2048}
    return {name for name, left in uneven.items() if left}


def hard_rows(shape, device, dtype):
    """Rows at many scales. Some are constant, and some hold a special value."""
    x = torch.randn(shape) * 2.0 ** torch.randint(-12, 6, (*shape[:-1], 1))
    rows = x.view(-1, shape[-1])
    for row, value in zip(rows[1::3], [torch.nan, torch.inf, -torch.inf, 1e-40, 3e38], strict=False):
        row[-1] = value
    for row, value in zip(rows[2::3], [-0.0, 0.0, 0.1], strict=False):
        row.fill_(value)
    return x.to(device, dtype)


# The rows of the last three share warps.
SHAPES = [(40, 13), (3, 11, 100), (1, 2048), (5, 772), (33, 1001), (700, 1536)]
SHAPES += [pytest.param(shape, marks=pytest.mark.gpu) for shape in [(8196, 128), (16388, 64), (14566, 72)]]


@pytest.mark.parametrize(("device", "dtype"), CASES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_reduction_joins_its_neighbours_and_gives_eagers_bits(device, dtype, shape):
    formulas = EVERYWHERE | (CUDA_ONLY if device == "cuda" else {})

    def apply_all(operands):
        return [formula(*each) for formula, each in zip(formulas.values(), operands, strict=True)]

    def make_operands(make):
        return [(make(shape), make(shape), torch.randn(shape[-1]).to(device, dtype)) for _ in formulas]

    fast = respool.accelerate(apply_all)
    for _ in range(WARM_UP):
        fast(make_operands(lambda shape: torch.randn(shape).to(device, dtype)))
    operands = make_operands(lambda shape: hard_rows(shape, device, dtype))
    results = fast(operands)
    assert summary(fast)["replayed_calls"] == 1, respool.explain(fast)
    for name, ours, theirs in zip(formulas, results, apply_all(operands), strict=True):
        assert_same_but_for_nans(ours, theirs, name)
    expected = [name.split()[0] for name in formulas if name not in left_to_aten(device, dtype, shape[-1])]
    reducers = {name.split()[0] for name in formulas}
    assert sorted(op for ops in launches(fast) for op in ops if op in reducers) == sorted(expected)
    if len(expected) == len(formulas):
        assert len(launches(fast)) == len(formulas), launches(fast)


@pytest.mark.parametrize(("device", "dtype"), CASES)
@pytest.mark.parametrize("rotate", [rotate_halves, rotate_pairs])
@pytest.mark.parametrize("per_head", [False, True])
def test_a_norm_and_a_rotation_of_each_head_are_one_kernel(device, dtype, rotate, per_head):
    def forward(x, w, table):
        heads = x.unflatten(-1, (-1, 128))
        normed = F.rms_norm(heads, [128], w[:128]) if per_head else spelled_rms_norm(x, w).view_as(heads)
        return rotate(normed.transpose(1, 2), table)

    twins = Twins(forward)
    twins.settle(lambda: [torch.randn(shape).to(device, dtype) for shape in [(2, 300, 1024), 1024, (300, 128)]])
    assert len(launches(twins.fast)) == 1, launches(twins.fast)
    assert {"mean", "_fused_rms_norm"} & fused_ops(twins.fast)


@pytest.mark.parametrize(("device", "dtype"), CASES)
def test_rows_with_gaps_over_two_dimensions_and_in_place(device, dtype):
    def forward(x, y):
        left = F.layer_norm(x[:, :, :64], [64]) * 2
        both = (x * 2).mean((-2, -1), keepdim=True) + y
        total = x + y
        total.copy_(F.layer_norm(total, total.shape[1:]) * total)
        return left, both, total, (y * y).sum() + 1, (x + 1).sum(0) * 2

    twins = Twins(forward)
    twins.settle(lambda: [torch.randn(6, 4, 192).to(device, dtype) for _ in range(2)])
    assert {"native_layer_norm", "mean", "sum", "copy_"} <= fused_ops(twins.fast)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3072, 3500, 4096])
def test_many_long_rows_whose_inputs_are_loaded_early(width):
    twins = Twins(lambda x, w, shift: spelled_rms_norm(x, w) + shift)
    twins.settle(lambda: [torch.randn(shape).to("cuda", torch.bfloat16) for shape in [(1031, width), width, width]])
    assert "mean" in fused_ops(twins.fast) and len(launches(twins.fast)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(2048, torch.bfloat16), (3080, torch.float16), (4096, torch.bfloat16), (8192, torch.float32)],
    ids=str,
)
def test_large_inputs_are_prefetched_also_when_just_written_and_in_place(width, dtype, tmp_path):
    def forward(x, w, shift):
        first = (spelled_rms_norm(x[3:], w) + shift).cumsum(0)
        second = F.layer_norm(first, w.shape, w) * shift
        rest = second[1:]  # other rows than the last kernel's, so that the two stay apart
        return rest.copy_(spelled_rms_norm(rest, shift))

    rows = (16 << 20) // (width * dtype.itemsize) + 11
    twins = Twins(forward)
    twins.settle(lambda: [torch.randn(shape, device="cuda", dtype=dtype) for shape in [(rows, width), width, width]])
    sources = [path.read_text() for path in respool.explain(twins.fast).save(tmp_path).rglob("*.cu")]
    assert sum(") prefetch(p" in source for source in sources) == 3, launches(twins.fast)


def test_a_tensor_that_is_split_and_put_together_again_stays_in_the_kernel(device):
    def forward(x, y):
        parts = (x + y).split([3, 1, 5], 1)
        return F.layer_norm(torch.cat(parts, 1), [96]), torch.cat([parts[0], parts[2], parts[1]], 1)

    twins = Twins(forward)
    twins.settle(lambda: torch.randn(2, 2, 9, 96, device=device).unbind())
    assert ["add", "cat", "native_layer_norm"] in launches(twins.fast)


def test_a_forward_that_enters_inference_mode_by_itself_fuses(device):
    twins = Twins(torch.inference_mode()(lambda x, y: F.layer_norm(x * y - y, [96]).sum(-1) + 1))
    twins.settle(lambda: [torch.randn(50, 96, device=device) for _ in range(2)])
    assert launches(twins.fast) == [["mul", "sub", "native_layer_norm", "sum", "add"]]


def test_the_statistics_that_a_norm_returns_are_eagers(device):
    twins = Twins(lambda x: torch.native_layer_norm(x * 2, [96], None, None, 1e-5))
    twins.settle(lambda: (torch.randn(50, 96, device=device),))
    assert launches(twins.fast) == [["mul", "native_layer_norm"]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 64, 5, 7), (1, 320, 16, 16), (2, 320, 64, 64)], ids=str)
def test_group_norm_joins_the_activation_after_it(dtype, shape):
    def forward(x, y, weight, bias):
        return F.silu(F.group_norm(x, 32, weight, bias)), F.group_norm(y, 32, eps=1e-6) * 2

    twins = Twins(forward)
    twins.settle(lambda: [torch.randn(size).to("cuda", dtype) + 1 for size in [shape, shape, shape[1], shape[1]]])
    assert sorted(ops for ops in launches(twins.fast) if len(ops) > 1) == [
        ["native_group_norm", "mul"],
        ["native_group_norm", "silu"],
    ]


@pytest.mark.parametrize(("device", "dtype"), CASES[1:])
@pytest.mark.parametrize("group", [(3, 4104), (8, 2051), (1, 16384), (10, 16384)], ids=str)
def test_a_long_group_is_one_launch_where_blocks_form_clusters(device, dtype, group):
    def forward(x, weight, bias):
        y, mean, inverse = torch.native_group_norm(x, weight, bias, 2, x.shape[1], x.shape[2], 16, 1e-5)
        return F.silu(y), mean, inverse

    x = hard_rows((32, group[0] * group[1]), device, dtype)
    x[-3:] *= 1e-36  # their steps are too small for the quick division
    x[-1, 512:] = 0
    x = x.view(2, -1, group[1])
    weight, bias = torch.randn(2, x.shape[1]).to(device, dtype)
    fast = respool.accelerate(forward)
    for _ in range(WARM_UP):
        fast(torch.randn_like(x), weight, bias)
    for ours, theirs in zip(fast(x, weight, bias), forward(x, weight, bias), strict=True):
        assert_same_but_for_nans(ours, theirs, "group_norm")
    assert summary(fast)["replayed_calls"] == 1, respool.explain(fast)
    assert (launches(fast) == [["native_group_norm", "silu"]]) == (torch.cuda.get_device_capability() >= (9, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_complex_rotation_joins_the_norm_before_it(dtype):
    def forward(x, table):
        pairs = torch.view_as_complex(F.rms_norm(x, x.shape[-1:]).to(dtype).unflatten(-1, (4, -1, 2)))
        return torch.view_as_real(pairs * torch.view_as_complex(table)).flatten(-3).type_as(x)

    twins = Twins(forward)
    twins.settle(lambda: (torch.randn(2, 99, 512).cuda().bfloat16(), torch.randn(99, 1, 64, 2, dtype=dtype).cuda()))
    assert launches(twins.fast) == [["_fused_rms_norm", "_to_copy", "mul", "_to_copy"]]
