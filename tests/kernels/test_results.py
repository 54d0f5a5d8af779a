"""What the named kernels return, write and refuse."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import respool
from respool import kernels
from respool.kernels import _dispatch
from tests.support.named_cases import CASES, NAMES, PREPARING, llama_norm, llama_rope, native_replays
from tests.support.twins import assert_same, raw_bytes


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(raw_bytes(a), raw_bytes(b))


def check_case(case, device, dtype, suffix=""):
    for _ in range(PREPARING + 1):
        x, *others = case.inputs(device, dtype)
        before, version = x.clone(), x._version
        expected = case.reference(x, *others)
        result = case(x, *others, suffix=suffix)
        assert same_bits(result, expected)
        width = result.shape[-1]
        if suffix:
            assert result.data_ptr() == x.data_ptr() and x._version > version
            assert result is x or same_bits(x[..., width:], before[..., width:])
        else:
            assert same_bits(x, before) and x._version == version and result.is_contiguous()
    assert native_replays() == 1


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_equal_the_spelling_of_models(name, dtype, suffix):
    check_case(CASES[name], "cpu", dtype, suffix)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_kernels_equal_the_spelling_of_models_on_cuda(name):
    check_case(CASES[name], "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "rope interleaved", "scale_shift by segments", "swiglu packed"])
def test_in_place_forms_equal_the_spelling_of_models_on_cuda(name):
    check_case(CASES[name], "cuda", torch.bfloat16, "_")


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", ["scale_shift", "scale_shift by frames", "gated_residual", "rope", "rope interleaved"])
def test_pointwise_kernels_are_fused_in_full(name, suffix):
    check_case(CASES[name], "cpu", torch.float32, suffix)
    plan = _dispatch.engine().describe_last()
    assert plan["fused"] == plan["steps"] <= 2


@pytest.mark.parametrize("name", NAMES)
def test_strided_inputs_keep_their_memory_order(name):
    case = CASES[name]
    for _ in range(PREPARING + 1):
        x, *others = case.inputs()
        spaced = torch.zeros(x.shape[1], x.shape[0], *x.shape[2:-1], 2 * x.shape[-1] + 1)
        x = spaced[..., 1::2].transpose(0, 1).copy_(x)
        result = case(x, *others)
        assert same_bits(result, case.reference(x, *others)) and result.stride() == torch.empty_like(x).stride()
    assert native_replays() == 1


@pytest.mark.parametrize("name", NAMES)
def test_special_values_and_empty_batches(name):
    case = CASES[name]
    for _ in range(PREPARING):
        case(*case.inputs())
    x, *others = case.inputs()
    x[0].view(-1)[:6] = torch.tensor([-0.0, 0.0, 1e-42, 3e38, torch.inf, torch.nan])
    result, expected = case(x, *others), case.reference(x, *others)
    assert same_bits(result.nan_to_num(7), expected.nan_to_num(7)) and native_replays() == 1

    empty = [t[:0] if isinstance(t, torch.Tensor) and t.shape[0] == 2 else t for t in (x, *others)]
    assert all(case(*empty).shape == empty[0].shape for _ in range(PREPARING + 1))


def test_a_plan_serves_only_its_own_numbers_and_aliasing():
    for _ in range(PREPARING + 1):
        x, weight, memory = torch.randn(4, 8), torch.randn(8), torch.randn(5, 8)
        for eps in (0.5, 0.25):
            assert same_bits(kernels.rms_norm(x, weight, eps), llama_norm(x, weight, eps))
        for target, update in [(x.clone(), x), (x, x), (memory[1:], memory[:-1]), (memory[:-1], memory[1:])]:
            expected = target + weight * update
            assert same_bits(kernels.gated_residual_(target, update, weight), expected)
    assert native_replays() == 1


def test_memory_that_is_shared_through_numpy_is_read_before_it_is_written():
    gate = torch.randn(8)
    for shared in [False] * (PREPARING + 1) + [True]:
        memory = torch.randn(6, 8)
        x, update = memory[2:], torch.from_numpy((memory if shared else memory.clone()).numpy()[:4])
        expected = x + gate * update
        assert same_bits(kernels.gated_residual_(x, update, gate), expected)
    assert native_replays() == 1


def test_a_part_of_the_features_can_be_rotated():
    for _ in range(PREPARING + 1):
        x, cos, sin = torch.randn(5, 12), torch.randn(5, 8), torch.randn(5, 8)
        expected = torch.cat([llama_rope(x[:, :8], cos, sin), x[:, 8:]], -1)
        kernels.rope_(x[:, :8], cos, sin, interleaved=False)
        assert same_bits(x, expected)
    assert native_replays() == 1


def test_inference_mode_autocast_and_a_default_device():
    case = CASES["layer_norm_modulate"]
    for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.device("cpu")):
        with mode:
            for _ in range(PREPARING + 1):
                arguments = case.inputs()
                assert_same(case(*arguments), case.reference(*arguments))
        assert native_replays() == 1


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", [*NAMES, "scale_shift by segments", "rope complex", "swiglu packed"])
def test_gradients_are_those_of_the_formula(name, suffix):
    case = CASES[name]
    with torch.enable_grad():
        for _ in range(PREPARING + 1):
            x, *others = case.inputs()
            leaves = [t.requires_grad_() for t in (x, *others) if isinstance(t, torch.Tensor)]
            ours = torch.autograd.grad(case(x * 1, *others, suffix=suffix).square().sum(), leaves)
        theirs = torch.autograd.grad(case.reference(x, *others).square().sum(), leaves)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_subclasses_and_modes_see_the_ops():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(3, 8)
    for _ in range(PREPARING + 1):
        kernels.rms_norm(x)
        seen.clear()
        assert type(kernels.rms_norm(x.as_subclass(Watched))) is Watched and torch.rsqrt in seen
    assert same_bits(torch.vmap(kernels.rms_norm)(x), llama_norm(x))
    assert kernels.rms_norm(x.to("meta")).is_meta


def test_threads_share_a_plan():
    case = CASES["scale_shift"]
    calls = [case.inputs() for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arguments: case(*arguments), calls))
        assert pool.submit(lambda: (case(*calls[0]), native_replays())).result()[1] > 0
    assert all(same_bits(result, case.reference(*call)) for result, call in zip(results, calls, strict=True))


def test_dispatch_keeps_no_tensor_alive():
    for _ in range(PREPARING + 1):
        tensors = [torch.randn(4, 8), torch.nn.Parameter(torch.randn(8))]
        tensors.append(kernels.rms_norm(*tensors))
        memory = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        gc.disable()
        del tensors
        freed = [reference.expired() for reference in memory]
        gc.enable()
        assert all(freed)
    assert native_replays() == 1


def test_shapes_that_keep_changing_stop_getting_plans():
    planned = []
    for width in range(1, 600):
        x = torch.ones(width)
        assert all(kernels.scale_shift(x, x)[0] == 2 for _ in range(PREPARING + 1))
        planned.append(native_replays())
    assert planned[0] == 1 and 1 < sum(planned) <= 32


def test_take_empties_a_holder():
    holder = [x := torch.ones(2)]
    assert respool.take(holder) is x and holder == []


@pytest.mark.parametrize("holder", [[], [torch.ones(2)] * 2, (torch.ones(2),), {0: torch.ones(2)}, None])
@pytest.mark.parametrize("function", [respool.take, kernels.rms_norm, kernels.swiglu_])
def test_any_other_holder_is_an_error(function, holder):
    with pytest.raises(ValueError, match="a holder is a list of one element"):
        function(holder)


def test_a_holder_must_hold_a_tensor():
    with pytest.raises(ValueError, match="rms_norm: the holder has a str, not a tensor"):
        kernels.rms_norm(["x"])


@pytest.mark.parametrize("name", NAMES)
def test_a_held_tensor_is_overwritten_if_nothing_else_has_it(name):
    case = CASES[name]
    for _ in range(PREPARING + 1):
        x, *others = case.inputs()
        holder = [x.clone()]
        address = holder[0].data_ptr()
        result = case(holder, *others)
        assert holder == [] and result.data_ptr() == address and same_bits(result, case.reference(x, *others))
    assert native_replays() == 1


def held_result_of_a_linear():
    return [torch.nn.Linear(4, 8)(torch.randn(2, 3, 4))]


def base_of(x):
    return x if x._base is None else x._base  # newer versions of Linear return no view


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_held_view_of_a_whole_tensor_is_overwritten(mode):
    with mode():
        holder = held_result_of_a_linear()
        address = holder[0].data_ptr()
        assert kernels.rms_norm(holder).data_ptr() == address


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[0], base_of, torch.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage],
)
def test_a_held_tensor_stays_as_it_is_if_something_else_has_it(keep):
    holder = held_result_of_a_linear()
    kept, address = keep(holder[0]), holder[0].data_ptr()
    assert kernels.rms_norm(holder).data_ptr() != address and holder == []
    del kept


def test_a_held_tensor_is_freed_if_it_cannot_be_overwritten():
    holder = [torch.randn(2, 8)]
    reference = weakref.ref(holder[0])
    result = kernels.rms_norm(holder)
    assert reference() is None and result.shape == (2, 8)


def ones(*shape, **options):
    return torch.ones(shape, **options)


X = ones(4, 4, 8)
ERRORS = [
    (
        ValueError,
        r"rms_norm: weight has shape \(7,\), but x has shape \(4, 4, 8\)",
        lambda k: k("rms_norm")(X, ones(7)),
    ),
    (ValueError, "weight is on meta, but x is on cpu", lambda k: k("rms_norm")(X, ones(8, device="meta"))),
    (TypeError, "weight is torch.int64, but x is torch.float32", lambda k: k("rms_norm")(X, ones(8).long())),
    (TypeError, "up is torch.float16, but x is torch.bfloat16", lambda k: k("swiglu")(X.bfloat16(), X.half())),
    (TypeError, "x is torch.int32, but must be float16", lambda k: k("rms_norm")(X.int())),
    (TypeError, "eps is a Tensor, but must be float", lambda k: k("rms_norm")(X, None, ones(1))),
    (TypeError, "scale is a NoneType, but must be a tensor", lambda k: k("scale_shift")(X, None)),
    (ValueError, r"scale has shape \(4, 8\), but x has shape \(4, 4, 8\)", lambda k: k("scale_shift")(X, ones(4, 8))),
    (ValueError, r"shift has shape \(4, 2, 8\)", lambda k: k("layer_norm_modulate")(X, X, ones(4, 2, 8))),
    (ValueError, r"segments is \(1, 2\), but x has", lambda k: k("scale_shift")(X, ones(4, 2, 8), segments=[1, 2])),
    (ValueError, r"segments is \(5, -1\)", lambda k: k("scale_shift")(X, ones(4, 2, 8), segments=[5, -1])),
    (ValueError, "a row for each of its 2 segments", lambda k: k("rms_norm_modulate")(X, ones(4, 1, 8), segments=2)),
    (ValueError, r"update has shape \(4, 1, 8\)", lambda k: k("gated_residual")(X, ones(4, 1, 8), ones(8))),
    (ValueError, r"\(4, 7\), but without `up` its last dimension must be even", lambda k: k("geglu")(ones(4, 7))),
    (ValueError, "approximate is 'fast'", lambda k: k("geglu")(X, approximate="fast")),
    (ValueError, r"cos has shape \(6,\), but x has", lambda k: k("rope")(X, ones(6), ones(6), interleaved=True)),
    (ValueError, r"sin has shape \(4,\), but cos has", lambda k: k("rope")(X, ones(8), ones(4), interleaved=True)),
    (ValueError, "sin is missing", lambda k: k("rms_norm_rope")(X, None, ones(8), interleaved=True)),
    (ValueError, "interleaved is False", lambda k: k("rope")(X, ones(4).cfloat(), interleaved=False)),
    (ValueError, r"groups is 3, but x has shape \(4, 4, 8\)", lambda k: k("group_norm_silu")(X, 3)),
]


@pytest.mark.parametrize(("error", "message", "call"), ERRORS, ids=[message for _, message, _ in ERRORS])
def test_errors_name_both_sides(error, message, call):
    for suffix in ["", "_"] * (PREPARING + 1):
        with pytest.raises(error, match=message):
            call(lambda name, suffix=suffix: getattr(kernels, name + suffix))
    assert X.eq(1).all()


@pytest.mark.gpu
def test_a_warm_kernel_can_be_captured():
    case = CASES["gated_residual"]
    x, *others = case.inputs("cuda", torch.bfloat16)
    for _ in range(PREPARING):
        case(x, *others)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = case(x, *others)
    x.normal_()
    graph.replay()
    assert same_bits(result, case.reference(x, *others)) and native_replays() == 1
