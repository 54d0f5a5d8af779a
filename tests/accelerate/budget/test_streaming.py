"""The order of use, the layout of the arena and its limits."""

import copy
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import respool
from respool._accelerate import budget
from tests.support.budgets import (
    MARGIN,
    assert_streams,
    budgeted,
    memory,
    minimum_of,
    rows,
    share_of,
    stack,
    weight_bytes,
)
from tests.support.twins import WARM_UP, Twins, assert_same, fused_ops, summary

# The third replay is measured, and the fourth may move weights into what it left. The fifth finds them in place.
SETTLED = WARM_UP + 5


@pytest.mark.parametrize("share", [0.3, 0.5, 0.75])
def test_the_budget_is_kept_and_used(device, share):
    model = stack(device, 32)
    twins = budgeted(model, device, share)
    twins(rows(device))
    assert_streams(model)  # from the first call
    twins.settle(lambda: (rows(device),), calls=SETTLED - 1)
    assert_streams(model)
    assert "relu" in fused_ops(model)
    usage = memory(model)
    assert usage["resident_bytes"] + usage["streamed_bytes"] == pytest.approx(weight_bytes(twins.plain), rel=0.01)
    assert usage["uploaded_bytes"] == usage["streamed_bytes"]  # each once
    assert usage["spilled_bytes"] == 0
    in_use = sum(usage[f"{part}_bytes"] for part in ("resident", "staging", "activation", "library"))
    assert in_use >= 0.9 * (usage["budget_bytes"] - MARGIN[device])


def test_what_a_replay_saves_of_its_state_counts_against_the_budget():
    class Decaying(nn.Sequential):
        def forward(self, x, state):
            return super().forward(x + state.mul_(0.5)[0])

    model = Decaying(*[nn.Linear(256, 256) for _ in range(24)])
    twins = Twins(model, budget=share_of(model, 0.8, "cpu"))
    ours, theirs = torch.ones(1024, 256), torch.ones(1024, 256)
    for x in torch.randn(12, 4, 256).unbind():
        assert_same(twins.fast(x.clone(), ours), twins.plain(x, theirs))
    assert twins.replayed >= 6
    assert_streams(twins.fast)


def test_weights_move_once_into_what_replays_do_not_need():
    model = stack("cpu", 32)
    twins = budgeted(model, "cpu", 0.3)
    twins.settle(lambda: (rows("cpu", 200),), calls=SETTLED - 2)
    before = memory(model)
    twins(rows("cpu", 200))
    moved = memory(model)
    assert moved["activation_bytes"] < before["activation_bytes"]
    assert moved["resident_bytes"] > before["resident_bytes"]
    for _ in range(5):
        twins.settle(lambda: (rows("cpu", 200),), calls=1)
        assert memory(model)["uploaded_bytes"] == moved["streamed_bytes"]
    assert_streams(model)


def test_a_model_that_fits_streams_only_in_its_first_call(device):
    model = stack(device)
    twins = budgeted(model, device, 2)
    twins.settle(lambda: (rows(device),))
    usage = memory(model)
    assert (usage["streamed_bytes"], usage["uploaded_bytes"], usage["staging_bytes"] < 8 << 20) == (0, 0, True)


def test_weights_give_way_to_a_larger_call_and_come_back(device):
    model = stack(device, 32)
    twins = budgeted(model, device, 0.7)
    twins.settle(lambda: (rows(device),))
    resident = memory(model)["resident_bytes"]
    for _ in range(2):
        twins(rows(device, 600 if device == "cpu" else 4096))
    assert memory(model)["resident_bytes"] < 0.9 * resident
    twins.settle(lambda: (rows(device),), calls=3)
    assert memory(model)["resident_bytes"] > 0.9 * resident
    assert_streams(model)


class Growing(nn.Module):
    """Its activations go by a number, which the budget cannot foresee."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, repeats):
        return self.inner(x.repeat(repeats, 1))[:4].clone()


def test_weights_give_way_within_a_call(device):
    model = Growing(stack(device, 32))
    twins = budgeted(model, device, 0.7)
    twins.settle(lambda: (rows(device), 1))
    resident = memory(model)["resident_bytes"]
    twins(rows(device), 150 if device == "cpu" else 2048)
    assert memory(model)["resident_bytes"] < 0.9 * resident


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["compute", "uploads"])
def test_either_side_may_be_late(slow):
    model = stack("cuda")
    twins = budgeted(model, "cuda", 0.4)
    twins.settle(lambda: (rows("cuda"),))
    traffic, side = torch.empty(1 << 28, dtype=torch.uint8).pin_memory(), torch.cuda.Stream()
    inputs = [rows("cuda") for _ in range(6)]
    outputs = []
    for x in inputs:
        if slow == "compute":
            torch.cuda._sleep(30_000_000)
        else:
            with torch.cuda.stream(side):
                traffic.to("cuda", non_blocking=True)
        outputs.append(model(x))
    assert_same(outputs, [twins.plain(x) for x in inputs])
    assert memory(model)["streamed_bytes"] > 0


@pytest.mark.gpu
def test_calls_on_several_streams():
    model = stack("cuda")
    twins = budgeted(model, "cuda", 0.4)
    inputs, streams, outputs = [rows("cuda") for _ in range(12)], [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 3]):
            torch.cuda._sleep(10_000_000 * (index % 2))
            outputs.append(model(x))
    torch.cuda.synchronize()
    assert_same(outputs, [twins.plain(x) for x in inputs])
    assert twins.replayed > 0


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [False, True])
def test_a_graph_holds_the_steps_whose_weights_are_resident(streams):
    model = nn.Sequential(*(module for _ in range(400) for module in (nn.Linear(512, 512), nn.Tanh()))).cuda()
    twins = Twins(model, budget=weight_bytes(model) + ((80 << 20) if streams else (1 << 30)))
    twins.settle(lambda: (torch.randn(4, 512, device="cuda"),), calls=WARM_UP + 4)
    assert summary(model)["regions"][0]["mode"] == "graph", str(respool.explain(model))
    assert (memory(model)["uploaded_bytes"] > 0) == streams
    twins.edit(lambda m: [layer.weight.data.mul_(0.5) for layer in m[::2]])
    twins(torch.randn(8192, 512, device="cuda"))  # which moves the weights
    twins.settle(lambda: (torch.randn(4, 512, device="cuda"),))


def test_blocks_are_skipped_repeated_and_reordered(device):
    model = stack(device)
    twins = budgeted(model, device, 0.4)
    twins.settle(lambda: (rows(device),))
    for order in ([0, 5, 15], [3, 3, 3, 4, 3], list(range(15, -1, -1)), [1, 2] * 5 + [9]):
        twins.settle(lambda: (rows(device), order))  # noqa: B023
    for _ in range(20):
        twins(rows(device), torch.randint(16, (12,)).tolist())
    assert_streams(model)


class Effectful(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, ""

    def forward(self, x):
        self.calls += "I"
        return self.inner(x)


def test_regions_replay_under_a_budget(device):
    model = Effectful(stack(device))
    twins = budgeted(model, device)
    for _ in range(12):
        twins(rows(device))
    assert summary(model)["replayed_op_share"] == 1 and twins.replayed == 0
    assert_streams(model)


def test_a_forward_that_is_called_directly_keeps_its_layout(device):
    model = stack(device)
    twins = budgeted(model, device)
    for _ in range(8):
        x = rows(device)
        assert_same(model.forward(x), twins.plain.forward(x))
    usage = memory(model)
    assert usage["resident_bytes"] > 0.25 * weight_bytes(twins.plain) and usage["streamed_bytes"] > 0
    assert usage["device_peak_bytes"] <= usage["budget_bytes"]


def test_pinned_memory_is_not_rounded_up(device):
    width = 257 if device == "cpu" else 1025  # each weight is just over a power of two
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(32))).to(device)
    twins = budgeted(model, device)
    twins(torch.randn(4, width, device=device))
    ring = memory(model)["pinned_bytes"]
    assert 0 < ring <= 32 << 20
    twins.settle(lambda: (torch.randn(4, width, device=device),))
    usage = memory(model)
    assert usage["streamed_bytes"] <= usage["pinned_bytes"] - ring <= 1.05 * usage["streamed_bytes"]
    native = budget.kept_budget(model)
    respool.restore(model)
    assert native.describe()["pinned_bytes"] == 0


@pytest.mark.parametrize("limit", [0, 1 << 20, 3 << 20])
def test_a_host_budget_bounds_pinned_memory(device, limit):
    model = stack(device, 32)
    twins = budgeted(model, device, 0.3, host_budget=limit)
    twins.settle(lambda: (rows(device),))
    assert memory(model)["pinned_bytes"] <= limit
    assert_streams(model)


@pytest.mark.parametrize("limit", [0, 9 << 20])
def test_pinning_fails(monkeypatch, limit):
    monkeypatch.setattr(budget.testing, "pin_failure", limit)
    model = stack("cpu", 64)
    budgeted(model, "cpu", 0.2).settle(lambda: (rows("cpu"),))
    assert memory(model)["pinned_bytes"] <= limit < memory(model)["streamed_bytes"]
    assert_streams(model)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_call_leaves_the_model_whole(device, error):
    model = stack(device)
    twins = budgeted(model, device)

    def interrupt(*_):
        raise error("in a middle block")

    for attempt in range(10):
        with model.blocks[3 + attempt].down.register_forward_pre_hook(interrupt), pytest.raises(error, match="middle"):
            model(rows(device))
        twins(rows(device))
    for _ in range(40):
        twins(rows(device))
    assert summary(model)["replayed_op_share"] > 0.9
    assert_streams(model)


def test_a_budget_below_the_weights_fails_at_once(device):
    model = stack(device)
    plain, addresses = copy.deepcopy(model), [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(respool.BudgetError, match=r"budget 10.0 kB is too small: Stack needs a minimum of .* weights"):
        respool.accelerate(model, budget="10kB")
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    x = rows(device)
    assert_same(model(x), plain(x))


def test_a_budget_below_the_activations_states_the_minimum(device):
    model = stack(device)
    twins = budgeted(model, device, 0.3)
    large = rows(device, 2000 if device == "cpu" else 16384)
    calls = []
    model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        with pytest.raises(respool.BudgetError, match="for activations") as caught:
            model(large)
    assert len(calls) == 1  # the second time it is known beforehand
    twins(rows(device))
    respool.accelerate(model, budget=caught.value.minimum)
    twins(large)
    assert_streams(model)


def test_the_smallest_budget_works(device):
    model, x = stack(device), rows(device, 64)
    twins = Twins(model, budget=minimum_of(model, device, x), device=device)
    for _ in range(WARM_UP + 3):
        twins(x)
        assert_streams(model)


def test_calls_from_four_threads_take_turns(device):
    model = stack(device)
    twins = budgeted(model, device)
    inputs = [rows(device) for _ in range(24)]
    stop = threading.Event()

    def read_weights():
        while not stop.is_set():
            assert_same(model.blocks[7].up.weight.sum(), twins.plain.blocks[7].up.weight.sum())

    with ThreadPoolExecutor(5) as pool:
        reader = pool.submit(torch.no_grad()(read_weights))
        try:
            outputs = list(pool.map(torch.no_grad()(model), inputs))
        finally:
            stop.set()
        reader.result()
    assert_same(outputs, [twins.plain(x) for x in inputs])
    assert twins.replayed > 0


class Forking(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(torch.no_grad()(lambda block: block(x)), self.inner.blocks))


def test_a_model_may_run_its_parts_on_threads(device):
    model = Forking(stack(device))
    twins = budgeted(model, device)
    for _ in range(6):
        twins(rows(device))
    assert memory(model)["uploaded_bytes"] > 0


def test_a_deleted_model_frees_its_budget(device):
    model = stack(device)
    respool.accelerate(model, budget=share_of(model, 0.5, device))
    for _ in range(WARM_UP + 2):
        model(rows(device))
    front, storage = weakref.ref(budget.kept_budget(model).front), weakref.ref(model.blocks[0].up.weight)
    del model
    assert front() is None and storage() is None


@pytest.mark.gpu
def test_a_bare_cuda_is_the_current_device():
    last = torch.cuda.device_count() - 1
    model = stack("cpu")
    plain = copy.deepcopy(model).to(last)
    with torch.cuda.device(last):
        respool.accelerate(model, budget="1GB", device="cuda")
    assert {weight.device for weight in model.parameters()} == {torch.device("cuda", last)}
    x = rows("cpu").to(last)
    assert_same(model(x), plain(x))
    assert torch.cuda.current_device() == 0
    respool.restore(model)
    assert_same(model.state_dict(), plain.cpu().state_dict())


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="there is no device 'cuda:99'"):
        respool.accelerate(stack("cpu"), budget="1GB", device="cuda:99")


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("host_budget", [None, 1])
def test_a_forked_child_goes_on_streaming(host_budget):
    twins = budgeted(stack("cpu"), "cpu", 0.3, host_budget=host_budget)

    def work():
        twins.settle(lambda: (rows("cpu"),))
        assert_streams(twins.fast)
        respool.restore(twins.fast)

    def in_child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        work()

    twins.settle(lambda: (rows("cpu"),))
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    work()
