"""One recording serves other sizes and numbers, and whatever Python would do otherwise at one of them still happens."""

import collections
import contextlib
import functools
import gc
import math
import sys
import uuid
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import respool
from respool._model.entries import entry_of
from tests.support.budgets import assert_streams, minimum_of, rows, stack
from tests.support.reports import sections
from tests.support.scripts import SCRIPT_WARM_UP, warmed
from tests.support.twins import Twins, assert_same, plan_replays, summary


def assert_replays(twins, *args, **kwargs):
    before = twins.replayed
    result = twins(*args, **kwargs)
    assert twins.replayed == before + 1, str(respool.explain(twins.fast))
    return result


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.norm(x + self.project(x).relu() * 2)


USES_OF_SIZES = {
    "view": lambda x: x.view(x.shape[0] * 2, -1) / x.size(0),
    "len": lambda x: torch.arange(len(x), device=x.device) * x[:, 0],
    "math": lambda x: x / math.sqrt(x.shape[0]) + math.ceil(x.numel() / 3),
    "numpy": lambda x: x / np.sqrt(x.shape[1]) + torch.tensor([len(x), 2.0], device=x.device).sum(),
    "slice": lambda x: x[: max(x.shape[0] // 2, 1), -1:],
    "size": lambda x: x.new_ones(x.shape[:1] + x.shape[-1:]) * x.shape[:1].numel(),
    "pad": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4 + 1)),
    "type test": lambda x: x * (2 if type(len(x)) is int and isinstance(x.shape[0], int) else 3),
    "result": lambda x: {"rows": x.shape[0], "shape": x.shape, "half": [x.shape[0] / 2], "x": x + 1},
    "item": lambda x: x[: int((x[:, 0] > 0).sum()) + 1] / x.abs().max().item(),
    "mask": lambda x: x[x > 0].sum() + x,
    "tolist": lambda x: x * sum(x[0, :3].tolist()),
}


@pytest.mark.parametrize("use", USES_OF_SIZES)
def test_sizes_that_never_repeat_replay(use, device):
    twins = warmed(USES_OF_SIZES[use], device)
    for size in (9, 40, 13, 300):
        assert_replays(twins, torch.randn(size, 8, device=device))
    assert summary(twins.fast)["varies"] == ["argument 1.shape[0]"]


def test_numbers_among_the_arguments_replay(device):
    twins = Twins(lambda x, step, options: x * options["scales"][1] + x.roll(step, 0) * (1 - options["scales"][0]))
    for step in range(10):
        twins(torch.randn(4, 8, device=device), step, options={"scales": (step / 7, 0.5 + step)})
    assert twins.replayed == 10 - SCRIPT_WARM_UP
    assert summary(twins.fast)["varies"] == ["argument 2", "options"]


def test_ids_that_the_code_does_not_read_share_one_plan():
    twins = Twins(lambda x, options: (x * 2).relu() + 1)
    for _ in range(12):
        twins(torch.randn(4, 8), {"jobs": [uuid.uuid4()]})
    assert twins.replayed == 12 - SCRIPT_WARM_UP
    assert summary(twins.fast)["plans"] == 1
    assert plan_replays(twins.fast) > 0


WIDE_INTS = [-(2**63), 2**63, -(2**63) - 1, 2**64, 2**127, -(2**127), 2**128 - 1, 1 - 2**128, 2**127 + 2**64, 0]


def test_wide_ints_are_told_apart():
    """Some share their low words, and some their hashes."""
    twins = Twins(lambda x, n: (x.double() * (n / 2**100)).sin() + n % 1009)
    for n in WIDE_INTS + [n + sys.hash_info.modulus for n in WIDE_INTS[:4]]:
        for _ in range(SCRIPT_WARM_UP + 5):
            twins(torch.randn(4, 8), n)
    assert plan_replays(twins.fast) > 3 * len(WIDE_INTS)
    for n in WIDE_INTS:
        assert_replays(twins, torch.randn(4, 8), n)
    twins(torch.randn(4, 8), 2**128)


def test_wide_ints_that_a_call_keeps_are_plain_ones():
    twins = Twins(lambda x, n: (x + 1, [n, -n, n >> 1, n << 1]))
    for n in (2**127 + 5, 2**126 + 9, 2**100, 2**90 + 1, 2**64):
        twins(torch.randn(4), n)
    assert_replays(twins, torch.randn(4), 2**120 + 3)


@pytest.mark.parametrize("use", ["equal", "key", "text"])
def test_ids_that_the_code_reads_are_followed(use):
    ids = [uuid.UUID(int=2**127 + (index << 64)) for index in range(3)]
    table = {ids[0]: 2.0, ids[1]: 3.0}
    read = {"equal": lambda job: job == ids[1], "key": lambda job: table.get(job, 5.0), "text": lambda job: job.hex}
    twins = Twins(lambda x, job: (x.relu() + 1, read[use](job)))
    for job in ids * 8:
        twins(torch.randn(4), uuid.UUID(int=job.int))
    for job in ids:
        assert_replays(twins, torch.randn(4), uuid.UUID(int=job.int))


def test_a_pinned_size_is_not_warmed_up_again_for_each_id():
    """As under einops, whose cache both pins a size and keeps its first call from getting a script."""
    half_of = functools.lru_cache(lambda size: size // 2)
    twins = Twins(lambda x, job: x[: half_of(len(x))].relu() + 1)
    for size in range(4, 16):
        job = uuid.uuid4()
        for _ in range(8):
            twins.fast(torch.randn(size, 8), job)
    for _ in range(2):
        twins(torch.randn(5, 8), uuid.uuid4())
    for size in range(5, 16):
        twins(torch.randn(size, 8), uuid.uuid4())  # the first other id is compared with the Python
        assert_replays(twins, torch.randn(size, 8), uuid.uuid4())


def test_each_side_of_a_threshold_gets_a_script(device):
    twins = warmed(lambda x: x.flip(0) if x.shape[0] > 20 else x * 2, device)
    for size in range(9, 40):
        twins(torch.randn(size, 8, device=device))
    assert summary(twins.fast)["scripts"] == 2
    for size in (3, 99):
        assert_replays(twins, torch.randn(size, 8, device=device))


def test_a_result_that_is_its_argument_only_at_some_sizes():
    def forward(x):
        y = x.t().contiguous().t()
        z = y.contiguous()
        return z + (z is y)

    twins = warmed(forward)
    for size in (1, 1, 9, 1, 1, 1, 10):
        twins(torch.randn(size, 8))
    assert twins.replayed >= 3


def test_the_line_that_pins_a_size_is_named():
    def forward(x):
        for _ in range(x.shape[0]):
            x = x * 2
        return x

    twins = warmed(forward, sizes=range(2, 12))
    assert twins.replayed == 0
    assert f"as by range() or a dict (test_scripts.py:{forward.__code__.co_firstlineno + 1})" in str(
        respool.explain(twins.fast)
    )


def test_is_with_a_number_gets_no_script():
    scope = {}
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        exec("def forward(x): return x + (x.shape[0] is 1)", scope)
    twins = warmed(scope["forward"])
    twins(torch.randn(1, 8))
    assert "compares a number with `is`" in str(respool.explain(twins.fast))


@pytest.mark.parametrize(
    ("forward", "error"),
    [
        (lambda x: x[:12].view(x.shape[0], 8) + 1, RuntimeError),
        (lambda x: (1 / (13 - len(x)), x * 2)[1], ZeroDivisionError),
    ],
)
def test_a_size_at_which_the_model_raises_gives_its_own_error(forward, error, device):
    twins = warmed(forward, device)
    with pytest.raises(error) as expected:
        forward(torch.randn(13, 8, device=device))
    with pytest.raises(error) as caught:
        twins.fast(torch.randn(13, 8, device=device))
    assert str(caught.value) == str(expected.value)
    assert caught.traceback[-1].frame.code.raw is forward.__code__
    assert_replays(twins, torch.randn(11, 8, device=device))


def test_a_guard_that_fails_late_undoes_writes_and_draws(device):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(64, 8))

        def forward(self, x):
            self.total[: len(x)] += torch.rand_like(x)
            self.total.index_add_(0, torch.arange(len(x), device=x.device), x)
            y = x.mul_(2).repeat(2, 1)
            return y.sum(0) if y.shape[0] > 30 else y

    twins = Twins(Writer().to(device))
    for size in [*range(4, 20), 5]:
        results = []
        for model in (twins.fast, twins.plain):
            torch.manual_seed(size)
            x = torch.randn(size, 8, device=device)
            results.append((model(x), x, model.total, torch.rand(2, device=device)))
        assert_same(*results)
    assert twins.replayed >= 8


MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference": lambda device: torch.inference_mode(),
    "attention": lambda device: sdpa_kernel(SDPBackend.MATH),
    "default device": lambda device: torch.device(device),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_inside", [False, True])
def test_modes(mode, is_inside, device):
    class Attending(Block):
        def forward(self, x):
            with MODES[mode](device) if is_inside else contextlib.nullcontext():
                y = self.project(x)[None, None]
                y = F.scaled_dot_product_attention(y, y, y) + torch.ones(len(x), 1, device=x.device)
            return self.project(y.float().clone())

    with contextlib.nullcontext() if is_inside else MODES[mode](device):
        twins = warmed(Attending().to(device), device, sizes=range(5, 12))
    assert (twins.replayed > 0) == ((mode, is_inside) != ("default device", True))
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.is_autocast_enabled(device)


def test_the_fast_path_of_multi_head_attention_is_kept():
    twins = Twins(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval())
    for length in range(3, 10):
        twins(torch.randn(2, length, 8))
    assert twins.replayed == 7 - SCRIPT_WARM_UP


def test_a_workspace_that_out_resizes():
    def forward(x, space):
        torch.mul(x, 2, out=space)
        return space / space.shape[0]

    fast = respool.accelerate(forward)
    for size, room in [(5, 5), (6, 6), (7, 7), (8, 8), (9, 9), (10, 2)]:
        x = torch.randn(size)
        with warnings.catch_warnings(action="ignore"):
            assert_same(fast(x, torch.zeros(room)), forward(x, torch.zeros(room)))
    assert [summary(fast)[key] for key in ("scripts", "replayed_calls")] == [0, 0]


@pytest.mark.parametrize("idle_by", ["no rows", "no rate"])
def test_draws_that_the_recorded_call_did_not_make_are_undone_too(idle_by):
    def forward(x, first, rate):
        y = F.dropout(x[first:], rate) + torch.rand(1)
        return y * 2 if y.repeat(2).shape[0] < 100 else y

    fast = respool.accelerate(forward)
    idle = [
        (size, size if idle_by == "no rows" else size % 2, 0.5 + size / 99 if idle_by == "no rows" else 0.0)
        for size in range(3, 9)
    ]
    for size, first, rate in [*idle, (30, 1, 0.25), (31, 1, 0.3), (32, 0, 0.4), (33, 1, 0.2), (99, 1, 0.5)]:
        results = []
        for model in (fast, forward):
            torch.manual_seed(size)
            results.append(model(torch.ones(size), first, rate))
        assert_same(*results)
    assert summary(fast)["replayed_calls"] >= 3


@pytest.mark.parametrize("is_used", [False, True])
def test_an_attribute_of_an_argument_that_cannot_be_read(is_used):
    twins = Twins((lambda batch: batch["x"] * len(batch.notes)) if is_used else (lambda batch: batch["x"] * 2))
    for size in range(3, 11):
        batch = collections.UserDict(x=torch.randn(size))
        batch.notes = [iter(()) for _ in range(size)]
        twins(batch)
    assert twins.replayed == (0 if is_used else 8 - SCRIPT_WARM_UP)


def test_a_masked_write_that_fails_is_undone_and_caught():
    def forward(state, mask):
        state.add_(1)
        try:
            state.masked_fill_(mask, 0)
        except RuntimeError:
            state.mul_(2)
        return state

    fast = respool.accelerate(forward)
    for size, masked in [(3, 3), (4, 4), (5, 5), (6, 6), (7, 7), (8, 3)]:
        mask = torch.arange(masked) > 1
        assert_same(fast(torch.ones(size), mask), forward(torch.ones(size), mask))
    assert summary(fast)["replayed_calls"] >= 2


def test_new_sizes_run_fused(device):
    twins = warmed(nn.Sequential(*(Block() for _ in range(14))).to(device), device)
    count = lambda: entry_of(twins.fast).describe()["scripts"][0]["fused_runs"]  # noqa: E731
    before = count()
    for size in range(20, 30):
        assert_replays(twins, torch.randn(size, 8, device=device))
    assert count() - before >= 12 * 8  # two calls look for stretches that keep their sizes


def test_sizes_that_keep_coming_get_plans(device):
    twins = warmed(Block().to(device), device)
    sizes = range(10, 130)
    for size in sizes:
        for _ in range(14):
            twins.fast(torch.ones(size, 8, device=device))
    assert summary(twins.fast)["plans"] == len(sizes)
    assert summary(twins.fast)["calls"] - twins.replayed <= SCRIPT_WARM_UP + len(sizes)
    inputs = [torch.randn(size, 8, device=device) for size in sizes]
    assert_same([twins.fast(x) for x in inputs], [twins.plain(x) for x in inputs])


def test_sizes_that_come_twice_soon_get_no_plans():
    twins = warmed(Block(), sizes=[size for size in range(5, 105) for _ in range(2)])
    assert len(entry_of(twins.fast).describe()["plans"]) <= 4


def test_under_a_budget(slow_link, device):
    model = stack(device)
    twins = Twins(model, budget=2 * minimum_of(model, device, rows(device, 64)), device=device)
    for size in range(64, 50, -1):
        twins(rows(device, size))
        assert_streams(model)
    assert twins.replayed >= 14 - SCRIPT_WARM_UP


def test_a_profile_puts_a_scripts_ops_in_their_modules(device):
    model = respool.accelerate(nn.Sequential(Block(), Block()).to(device))

    def loop(x):
        for size in x.tolist():
            model(torch.ones(size, 8, device=device))

    replay = sections(respool.profile(loop, torch.arange(2, 60)))["replay"]
    matmuls = [op for op in replay["operators"] if op["module"].endswith("project")]
    assert {op["module"] for op in matmuls} == {"0.project", "1.project"}
    assert not any(op["fallback"] for op in matmuls)


def test_a_script_keeps_no_model_alive():
    twins = warmed(Block())
    assert twins.replayed > 0
    weight = weakref.ref(twins.fast.project.weight)
    gc.disable()
    try:
        del twins
        assert weight() is None
    finally:
        gc.enable()
