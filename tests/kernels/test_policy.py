"""The policy, registered implementations and the adapters for other libraries."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from benchmarks import kernels as benchmark
from respool import accelerate, kernels
from respool._accelerate.api import PRECISIONS
from respool._cli.main import main
from respool._loader.load import EngineUnavailable
from respool.kernels import _adapters, _dispatch
from tests.support.named_cases import PREPARING, Case, llama_norm, native_replays
from tests.support.twins import WARM_UP, Twins, assert_same, summary

_numbers = itertools.count()


class Family:
    """A new family with one rms_norm."""

    def __init__(self, function=llama_norm, precision="exact", supports=lambda *_: True, **contract):
        self.name, self.calls, self.function = f"family{next(_numbers)}", 0, function
        kernels.register("rms_norm", self, family=self.name, precision=precision, supports=supports, **contract)

    def __call__(self, *arguments):
        self.calls += 1
        return self.function(*arguments)

    def takes(self, x, precision=None):
        """Whether it serves a call once it has had its trial."""
        with kernels.policy(precision, [self.name]):
            kernels.rms_norm(x)
            before = self.calls
            kernels.rms_norm(x)
        return self.calls > before


def rounds_once(x, weight, eps):
    return F.rms_norm(x.double(), x.shape[-1:], None, eps).to(x.dtype)


def a_little_off(x, weight, eps):
    return llama_norm(x, weight, eps) * (1 + 2e-6)


@pytest.fixture
def x():
    return torch.randn(16, 64)


def test_native_comes_first_and_pytorch_can_be_asked_for(x):
    family = Family()
    for families, replays in [(["pytorch", "native"], 0), (None, 1), (["kitchen", "triton", "native"], 1)]:
        with kernels.policy(families=families):
            for _ in range(PREPARING + 1):
                assert_same(kernels.rms_norm(x), llama_norm(x))
        assert native_replays() == replays
    assert family.calls == 0


@pytest.mark.parametrize(
    ("function", "claim", "served"),
    [
        (llama_norm, "exact", ["exact", "strict", "fast"]),
        (llama_norm, "strict", ["strict", "fast"]),
        (llama_norm, "fast", ["fast"]),
        (rounds_once, "exact", ["strict", "fast"]),
        (a_little_off, "exact", ["fast"]),
        (lambda x, weight, eps: x * 1, "exact", []),
        (lambda x, weight, eps: x * torch.nan, "fast", []),
    ],
)
def test_a_class_is_claimed_and_checked(x, function, claim, served):
    family = Family(function, claim)
    assert [precision for precision in ("exact", "strict", "fast") if family.takes(x, precision)] == served


def test_a_kernel_that_misses_its_class_never_shows_its_result(x, caplog):
    family = Family(a_little_off)
    with kernels.policy(families=[family.name]):
        assert_same(kernels.rms_norm(x), llama_norm(x))
        assert_same(kernels.rms_norm_(x[:3].clone()), llama_norm(x[:3]))
    assert family.calls == 1 and f"rms_norm of the {family.name} family is not exact on cpu" in caplog.text


def test_a_contract_limits_the_calls(x):
    family = Family(dtypes=[torch.bfloat16], supports=lambda x, weight, eps: x.is_contiguous())
    assert family.takes(x.bfloat16()) and not family.takes(x) and not family.takes(x.bfloat16().T)
    with torch.enable_grad():
        assert not family.takes(x.bfloat16().requires_grad_())
    assert not family.takes(x.bfloat16().as_subclass(type("Subclass", (torch.Tensor,), {})))
    assert not Family(capability=(8, 0)).takes(x)


@pytest.mark.gpu
def test_a_contract_is_held_against_the_real_gpu(x):
    major, minor = torch.cuda.get_device_capability()
    assert Family(capability=(major, minor)).takes(x.cuda())
    assert not Family(capability=(major + 1, 0)).takes(x.cuda())
    assert not Family(approximate_on=[(major, minor)]).takes(x.cuda())


def test_a_registered_kernel_serves_the_in_place_form_too(x):
    family = Family(rounds_once, "strict")
    expected = rounds_once(x, None, 1e-6)
    with kernels.policy("strict", [family.name]):
        assert kernels.rms_norm_(x) is x
    assert_same(x, expected)


def test_a_result_of_another_form_is_an_error(x):
    with pytest.raises(
        RuntimeError, match=r"returned \(\(16, 64\), torch.float64.*but x is \(\(16, 64\), torch.float32"
    ):
        Family(lambda x, weight, eps: x.double()).takes(x)


def test_a_model_has_its_own_precision(x):
    kernels.register("rms_norm", rounds_once, family="by model", precision="strict")

    class Norm(torch.nn.Module):
        def forward(self, x):
            return kernels.rms_norm(x) * 2

    loose, plain = accelerate(Norm(), "strict", fallback="error"), accelerate(Norm())
    with kernels.policy(families=["by model"]):
        for _ in range(WARM_UP + 1):
            assert_same(loose(x), rounds_once(x, None, 1e-6) * 2)
            assert_same(plain(x), llama_norm(x) * 2)
        with pytest.raises(TypeError):
            loose(x.long())
        assert_same(kernels.rms_norm(x), llama_norm(x))
    assert summary(loose)["replayed_calls"] > 0 and summary(plain)["replayed_calls"] > 0


def test_a_policy_inside_a_model_holds_in_its_submodules(x):
    seen = []

    class Leaf(torch.nn.Module):
        def forward(self, x):
            seen.append(_dispatch.engine().get_policy()[0])
            return x

    class Model(torch.nn.Sequential):
        def forward(self, x):
            with kernels.policy("exact"):
                self[0](x)
            return self[0](x)

    model = accelerate(Model(Leaf()), "fast")
    model(x), model[0](x)
    assert [PRECISIONS[number] for number in seen] == ["exact", "fast", "fast"]


def test_policies_nest_end_and_stay_on_their_thread(x):
    family = Family(a_little_off, "fast")

    def is_approximate():
        return not torch.equal(kernels.rms_norm(x), llama_norm(x))

    with kernels.policy(families=[family.name]):
        assert not is_approximate()
        with pytest.raises(KeyError), kernels.policy("fast"), ThreadPoolExecutor(1) as pool:
            assert is_approximate() and not pool.submit(is_approximate).result()
            raise KeyError
        assert not is_approximate()


def test_each_choice_is_logged_once(x, caplog):
    family = Family()
    with caplog.at_level(logging.INFO, "respool.kernels"):
        for precision, rows in itertools.product(["exact", "fast"], [1, 2, 2]):
            with kernels.policy(precision, [family.name]):
                kernels.rms_norm(x[:rows])
    assert caplog.messages == [f"rms_norm runs on the {family.name} family ({name})" for name in ("exact", "fast")]


def test_the_policy_and_the_registry_are_in_the_key_of_a_plan(x):
    name = f"family{next(_numbers)}"
    kernels.register("rms_norm", a_little_off, family=name, precision="fast")
    twins = Twins(lambda x: kernels.rms_norm(x + 1))
    results = [twins.settle(lambda: (x,))]
    with kernels.policy("fast", [name]):
        results.append(twins.settle(lambda: (x,)))
        kernels.register("rms_norm", rounds_once, family=name, precision="fast")
        results.append(twins.settle(lambda: (x,)))
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(results, 2))


def test_a_model_can_set_the_policy_and_its_guards_reach_a_registered_kernel(x):
    name, factor = f"family{next(_numbers)}", [1.0]
    kernels.register("rms_norm", lambda *a: llama_norm(*a) * factor[0], family=name, precision="fast")

    def model(x):
        with kernels.policy("fast", [name]):
            return kernels.rms_norm(x)

    twins = Twins(model)
    twins.settle(lambda: (x,))
    factor[0] += 2e-6
    assert not torch.equal(twins(x), llama_norm(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.policy("sloppy").__enter__(), "precision must be one of 'exact', 'strict', 'fast'"),
        (lambda: kernels.policy(families=["tritton"]).__enter__(), "must be one of 'native', .* not 'tritton'"),
        (lambda: kernels.policy(families="native").__enter__(), "a list of one or more names"),
        (lambda: kernels.register("rmsnorm", abs, family="a", precision="fast"), "'rms_norm', .* not 'rmsnorm'"),
        (lambda: kernels.register("rope", abs, family="native", precision="fast"), "other than 'native'"),
        (lambda: kernels.register("rope", abs, family="a", precision="fast", dtypes=[torch.int8]), "torch.int8"),
        (lambda: kernels.register("rope", abs, family="a", precision="fast", capability=8.0), r"such as \(8, 0\)"),
    ],
)
def test_bad_options_are_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_doctor_lists_the_families(capsys):
    main(["doctor"])
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("families"))
    assert line.split()[1] == "native," and all(name in line for name in ("pytorch", "kitchen", "triton"))


def test_kernels_work_without_the_engine(x, monkeypatch):
    def unavailable():
        raise EngineUnavailable("no compiler")

    monkeypatch.setattr(_dispatch, "_engine", None)
    monkeypatch.setattr("respool._loader.load.engine", unavailable)
    with pytest.warns(RuntimeWarning, match="named kernels run as plain PyTorch: no compiler"):
        assert_same(kernels.rms_norm([x.clone()]), llama_norm(x))
    assert not Family().takes(x)


def test_the_benchmark_runs(capsys):
    options = ["--device", "cpu", "--shapes", "3x128", "--peers", "aten", "liger", "--kernels", *benchmark.CASES]
    assert benchmark.main(options) == 0
    table = capsys.readouterr().out
    assert table.count("| equal |") == len(benchmark.CASES) and "no plan" not in table and "fails" not in table


@pytest.mark.parametrize(
    ("shape", "fits"), [((8,), True), ((2, 1, 8), True), ((2, 2, 8), True), ((1, 1, 8), True), ((1, 2, 8), False)]
)
def test_liger_gets_only_rows_that_serve_consecutive_tokens(shape, fits):
    assert _adapters._fits_liger_modulation(torch.ones(2, 2, 8), torch.ones(shape), None, None, 1e-6, None) == fits


@pytest.mark.parametrize("columns", [4, 8])
@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_become_the_matrices_of_the_same_rotation(interleaved, columns):
    x, cos, sin = torch.randn(3, 8), torch.randn(3, columns), torch.randn(3, columns)

    def pairs(tensor):
        return tensor.view(3, 4, 2, 1) if interleaved else tensor.view(3, 2, 4, 1).transpose(1, 2)

    rotated = _adapters.rotation_matrices(x, cos, sin, interleaved) @ pairs(x)
    torch.testing.assert_close(rotated, pairs(kernels.rope(x, cos, sin, interleaved=interleaved)))


X, ROW, HEADS, TABLE = (2, 16, 256), (2, 1, 256), (2, 16, 4, 128), (1, 16, 1, 128, torch.float32)
ADAPTED = [
    ("triton", Case("rms_norm", [X, (256,)], None)),
    ("triton", Case("rms_norm_modulate", [X, ROW, ROW], None)),
    ("triton", Case("swiglu", [X, X], None)),
    ("triton", Case("geglu", [X, X], None, dict(approximate="tanh"))),
    ("kitchen", Case("layer_norm_modulate", [X, ROW, ROW], None)),
    ("kitchen", Case("rms_norm_modulate", [X, ROW, ROW], None)),
    *[("kitchen", Case("rope", [HEADS, TABLE, TABLE], None, dict(interleaved=i))) for i in (False, True)],
    *[
        ("kitchen", Case("rms_norm_rope", [HEADS, (128,), TABLE, TABLE], None, dict(interleaved=i)))
        for i in (False, True)
    ],
]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "case"), ADAPTED, ids=[f"{family}-{case.kernel}" for family, case in ADAPTED])
def test_adapters_are_close_to_the_definition(family, case, monkeypatch):
    pytest.importorskip(_adapters.PACKAGES[family])
    used, run = [], _adapters.Implementation.run
    monkeypatch.setattr(_adapters.Implementation, "run", lambda self, a: used.append(self.family) or run(self, a))
    arguments = case.inputs("cuda", torch.bfloat16)
    with kernels.policy("strict", [family]):
        expected = case(*arguments)
    assert used == []
    with kernels.policy("fast", [family]):
        result = case(*arguments)
    assert used == [family, family]  # the trial, and the call
    torch.testing.assert_close(result, expected, rtol=0.05, atol=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "case"), ADAPTED, ids=[f"{family}-{case.kernel}" for family, case in ADAPTED])
def test_adapters_replay(family, case):
    pytest.importorskip(_adapters.PACKAGES[family])
    with kernels.policy("fast", [family]):
        Twins(lambda x, *others: case(x * 2, *others) + 1).settle(lambda: case.inputs("cuda", torch.bfloat16))


def test_a_function_of_comfy_kitchens_is_a_step():
    pytest.importorskip("comfy_kitchen")
    modulate, rotate = (_adapters.function_at(f"comfy_kitchen.{name}") for name in ("adaln", "apply_rope1"))
    twins = Twins(lambda x, scale, matrices: rotate(modulate(x * 2, scale, -scale, 1e-5), matrices) + 1)
    twins.settle(lambda: (torch.randn(1, 2, 3, 8), torch.randn(1, 1, 1, 8), torch.randn(1, 1, 3, 4, 2, 2)))
