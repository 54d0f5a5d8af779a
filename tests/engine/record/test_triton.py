"""Direct launches of Triton kernels are steps, which write what the kernel's code may store to."""

import contextlib

import pytest
import torch
from packaging.version import Version
from torch import nn

import respool
from respool._accelerate.triton_writes import written_parameters
from tests.support.twins import WARM_UP, Twins, assert_same, summary

triton = pytest.importorskip("triton")
tl = triton.language

from tests.support.host_triton import host_driver, on_host  # noqa: E402


@pytest.fixture(autouse=True)
def triton_driver(device):
    with host_driver() if device == "cpu" else contextlib.nullcontext():
        yield


@on_host(lambda x, weight, out, gain, width, flips, block: out.copy_(x * weight * (-gain if flips else gain)))
@triton.jit
def scale_rows(x, weight, out, gain, width, flips: tl.constexpr = False, block: tl.constexpr = 16):
    x += tl.program_id(0) * width
    out += tl.program_id(0) * width
    for start in range(0, width, block):
        at = tl.arange(0, block)
        inside = start + at < width
        value = tl.load(x + at, inside) * tl.load(weight + start + at, inside) * gain
        tl.store(out + at, -value if flips else value, inside)
        x += block
        out += block


class Scaled(nn.Module):
    def __init__(self, kernel=scale_rows):
        super().__init__()
        self.linear, self.weight, self.kernel, self.options = (
            nn.Linear(24, 24),
            nn.Parameter(torch.rand(24)),
            kernel,
            {},
        )

    def __deepcopy__(self, memo):
        twin = Scaled(self.kernel).to(self.weight.device)
        twin.load_state_dict(self.state_dict())
        return twin

    def forward(self, x, gain=1.5):
        x = self.linear(x).relu() + 1
        out = torch.empty_like(x)
        self.kernel[lambda given: (len(given["x"]),)](x, self.weight, out, gain, x.shape[1], **self.options)
        return self.linear(out * 2)


def test_a_launch_replays_and_leaves_its_weight_unwritten(device):
    twins = Twins(Scaled().to(device))
    version = twins.fast.weight._version
    twins.settle(lambda: (torch.randn(5, 24, device=device),))
    assert twins.fast.weight._version == version
    assert summary(twins.fast)["regions"][0]["mode"] == ("graph" if device == "cuda" else "steps")
    assert triton.JITFunction.run.__module__.startswith("triton")
    for model in (twins.plain, twins.fast):
        model.weight.data.mul_(3)
        model.options["flips"] = True
    twins.settle(lambda: (torch.randn(5, 24, device=device),), calls=WARM_UP + 4)


def test_a_launch_replays_under_a_budget(device):
    plain = nn.Sequential(*(Scaled() for _ in range(3))).to(device)
    twins = Twins(plain, budget="1GB", device=device)
    twins.settle(lambda: (torch.randn(5, 24, device=device),), calls=WARM_UP + 4)


def test_new_sizes_and_numbers_replay(device):
    twins = Twins(Scaled().to(device))
    for rows in range(2, 14):
        twins(torch.randn(rows, 24, device=device), 1 / rows)
    assert twins.replayed >= 7, str(respool.explain(twins.fast))


def test_an_autotuned_kernel_with_heuristics_replays(device):
    guessed = triton.heuristics({"flips": lambda given: given["width"] > 8})(scale_rows)
    configs = [triton.Config({"block": block}) for block in (8, 32)]
    tuned = triton.autotune(configs, ["width"], do_bench=lambda run, quantiles: [1.0] * 3)(guessed)
    twins = Twins(Scaled(tuned).to(device))
    twins.settle(lambda: (torch.randn(5, 24, device=device),))


@on_host(lambda x, total, count: total.add_(x[0]) if count != 1 else x.add_(total))
@triton.jit
def count_or_add(x, total, count):
    at = tl.arange(0, 8)
    if count != 1:
        tl.atomic_add(total + at, tl.load(x + at))
    else:
        tl.store(x + at, tl.load(x + at) + tl.load(total + at))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(8))

    def forward(self, x):
        x = x * 2
        count_or_add[(1,)](x, self.total, len(x))
        return x[0] + self.total


def test_a_write_to_state_happens_once_a_call(device):
    twins = Twins(Counter().to(device))
    twins.settle(lambda: (torch.randn(3, 8, device=device),), calls=WARM_UP + 4)
    assert_same(twins.fast.total, twins.plain.total)


def test_code_for_another_number_may_write_other_arguments(device):
    def call(x, total, count):
        count_or_add[(1,)](x, total, count)
        return x + total

    twins = Twins(call)
    for count in (2, 3, 4, 5, 6, 1, 7, 1, 1, 8, 1):
        arguments = [torch.randn(1, 8, device=device), torch.randn(8, device=device)]
        copies = [each.clone() for each in arguments]
        assert_same(twins.fast(*arguments, count), call(*copies, count))
        assert_same(arguments, copies)
    assert twins.replayed >= 4, str(respool.explain(twins.fast))


@on_host(lambda table, x: None)
@triton.jit
def store_through_table(table, x):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(x))


def test_a_kernel_that_makes_pointers_of_numbers_runs_eager(device):
    hidden = torch.zeros(1, device=device)
    table = torch.tensor([hidden.data_ptr()], device=device)
    twins = Twins(lambda x: (store_through_table[(1,)](table, x), x + hidden)[1])
    for _ in range(WARM_UP + 3):
        twins(torch.randn(4, device=device))
    assert twins.replayed == 0


@triton.jit
def swapping(a, b, c, count):
    for _ in range(count):
        tl.store(b, tl.load(a) + tl.load(c))
        a, b = b, a


@triton.jit
def swapping_while(a, b, c, count):
    while tl.load(c) > count:
        tl.store(b, tl.load(a))
        a, b = b, a


@triton.jit
def returning_early(a, b, c, count):
    if count > 0:
        if count > 100:
            return
        b += tl.program_id(0)
    tl.store(b, tl.load(c))


@triton.jit
def choosing(a, b, c, count):
    if count > 2:
        tl.debug_barrier()
        target, source = a, c
    else:
        target, source = b + 1, c + 1
    tl.atomic_max(target, tl.load(source))


@triton.jit(noinline=True)
def store_one(target):
    tl.store(target, 1)


@triton.jit
def calling(a, b, c, count):
    store_one(a + tl.load(c))


@triton.jit
def through_blocks(a, b, c, count):
    source = tl.make_block_ptr(c, (count,), (1,), (0,), (8,), (0,))
    target = tl.make_block_ptr(b, (count,), (1,), (0,), (8,), (0,))
    for _ in range(count):
        tl.store(target, tl.load(source))
        source, target = tl.advance(source, (8,)), tl.advance(target, (8,))


WRITES = {swapping: "ab", swapping_while: "ab", returning_early: "b", choosing: "ab", calling: "a", through_blocks: "b"}


@pytest.mark.parametrize(("kernel", "names"), WRITES.items(), ids=[kernel.__name__ for kernel in WRITES])
def test_pointers_are_followed_to_their_stores(kernel, names, device):
    if kernel is through_blocks and Version(triton.__version__) >= Version("3.9"):
        pytest.skip("this Triton has no block pointers")
    compiled = kernel.run(*torch.zeros(3, 16, dtype=torch.int32, device=device), 5, grid=None, warmup=True)
    assert {"abc"[position] for position in written_parameters(compiled.asm["ttir"]) - {3}} == set(names)


@on_host(lambda start: start.as_strided((4,), (1,)).add_(1))
@triton.jit
def add_to_four(start):
    tl.store(start + tl.arange(0, 4), tl.load(start + tl.arange(0, 4)) + 1)


@pytest.mark.parametrize("sizes", [[1] * 9, range(1, 10)], ids=["plan", "script"])
def test_a_write_beyond_its_view_is_undone(sizes, device):
    def forward(x, state):
        add_to_four[(1,)](state[4:5])
        return x + 1 if x.sum() > 0 else x

    fast = respool.accelerate(forward)
    ours, theirs = torch.zeros(8, device=device), torch.zeros(8, device=device)
    for x in [*(torch.ones(size, device=device) for size in sizes), -torch.ones(1, device=device)]:
        assert_same(fast(x, ours), forward(x, theirs))
    assert_same(ours, theirs)
    assert summary(fast)["replayed_calls"] >= 4


def test_other_globals_of_its_module_may_change(device, monkeypatch):
    twins = Twins(Scaled().to(device))
    for call in range(WARM_UP + 3):
        monkeypatch.setitem(globals(), "unrelated", call)
        twins(torch.randn(5, 24, device=device))
    assert twins.replayed == 3
