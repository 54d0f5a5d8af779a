"""CUDA graphs: segments, inputs that are copied or read in place, and what cannot be captured."""

import pytest
import torch
from torch import nn

import respool
from respool._model.entries import entry_of
from tests.support.twins import Twins, assert_same, summary

pytestmark = pytest.mark.gpu


class Branches(nn.Module):
    """Small enough that a graph always pays. `middle` runs halfway."""

    def __init__(self, middle=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(24))
        self.middle = middle

    def forward(self, x, *extra):
        for i in range(0, len(self.layers), 3):
            a, b, c = (layer(x) for layer in self.layers[i : i + 3])
            x = (a * b + c).tanh()
            if self.middle and i == 12:
                x = self.middle(x, *extra)
        return x


class State:
    def __init__(self):
        self.total = torch.zeros(8, 64, device="cuda")


def noise():
    return torch.randn(8, 64, device="cuda")


def assert_graph(model):
    assert summary(model)["regions"][0]["mode"] == "graph", respool.explain(model)


@pytest.mark.parametrize(
    "middle",
    [
        None,
        lambda x: x * 2 if x.abs().max() <= 1 else x,
        lambda x: x + x.cpu().sum(0).cuda(),
        lambda x: x * torch.arange(64.0).cuda() * torch.tensor(0.5),
        lambda x: x + x[x.abs() < 2].sum(),
        lambda x: x + torch.linalg.inv(x[:, :8] + 9 * torch.eye(8, device="cuda")).sum(),
        lambda x: x + torch.linalg.matrix_exp(x[:, :8]).sum() + x.median() + x.kthvalue(3).values.sum(),
    ],
    ids=["plain", "host read", "cpu ops", "cpu constants", "mask", "solver", "others that wait"],
)
def test_a_graph_replays_around_what_it_cannot_hold(middle):
    twins = Twins(Branches(middle).cuda())
    twins.settle(lambda: (noise(),), calls=8)
    assert_graph(twins.fast)


def accumulate(x, state):
    return state.total.add_(x) * 0.5


@pytest.mark.parametrize("calls_per_state", [1, 6, 40])
def test_written_inputs_may_stay_or_move(calls_per_state):
    twins = Twins(Branches(accumulate).cuda())
    kept = []
    for call in range(90):
        if call % calls_per_state == 0:
            kept.append((State(), State()))
        ours, theirs = kept[-1]
        x = noise()
        assert_same(twins.fast(x, ours), twins.plain(x, theirs))
    for ours, theirs in kept:
        assert_same(ours, theirs)
    assert twins.replayed == 87
    assert_graph(twins.fast)


def test_graphs_survive_torch_freeing_its_cublas_workspaces():
    twins = Twins(Branches().cuda())
    twins.settle(lambda: (noise(),))
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(8 << 20, device="cuda") for _ in range(4)]
    twins.settle(lambda: (noise(),))
    assert_graph(twins.fast)
    assert all(bool((tensor == 1).all()) for tensor in bystanders)


def test_plans_that_share_scratch_take_turns_across_streams():
    twins = Twins(Branches().cuda())
    inputs = [torch.randn(8 + i % 2, 64, device="cuda") for i in range(60)]
    for x in inputs[:10]:
        twins(x)
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in range(3)]
    results = []
    for i, x in enumerate(inputs):
        with torch.cuda.stream(streams[i % 3]):
            results.append(twins.fast(x))
    torch.cuda.synchronize()
    assert_same(results, [twins.plain(x) for x in inputs])
    assert twins.replayed >= 64
    assert_graph(twins.fast)


class Many(nn.Module):
    """Enough weights for a speculative launch. `scales` is state that only the late guards see."""

    def __init__(self, first=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(800))
        self.scales = [1.0]
        self.first = first

    def forward(self, x, *extra):
        if self.first:
            x = self.first(x, *extra)
        for layer in self.layers[::100]:
            x = layer(x).tanh() * self.scales[0]
        return x


def speculative_launches(model):
    return sum(plan["speculative_launches"] for plan in entry_of(model).describe()["plans"])


def change_a_list(model):
    model.scales[0] = 2.0


def free_a_weight(model):
    model.layers[0].weight.data = torch.eye(64, device="cuda")
    torch.cuda.empty_cache()


def transpose_a_weight(model):
    model.layers[100].weight.data = model.layers[100].weight.data.t()


def replace_a_layer(model):
    model.layers[200] = nn.Identity()


@pytest.mark.parametrize("edit", [change_a_list, free_a_weight, transpose_a_weight, replace_a_layer])
def test_a_speculative_launch_returns_nothing_stale(edit):
    twins = Twins(Many().cuda())
    twins.settle(lambda: (noise(),), calls=7)
    assert speculative_launches(twins.fast) == 3
    twins.edit(edit)
    twins(noise())
    assert twins.replayed == 4
    twins.settle(lambda: (noise(),))


@pytest.mark.parametrize(
    ("first", "extra"),
    [
        (accumulate, lambda: State()),
        (lambda x, rows: x[rows], lambda: torch.randint(8, (8,), device="cuda")),
        (lambda x, _: x * 2 if x.abs().max() < 100 else x, lambda: None),
        (lambda x, _: x + torch.rand_like(x), lambda: None),
    ],
    ids=["write", "index", "host read", "random"],
)
def test_a_run_that_could_do_harm_gets_no_speculative_launch(first, extra):
    model = respool.accelerate(Many(first).cuda())
    for _ in range(7):
        model(noise(), extra())
    assert summary(model)["replayed_calls"] == 4
    assert speculative_launches(model) == 0


def test_a_graph_outlasts_the_unloading_of_idle_kernels():
    def widths(first):
        return lambda x: [x[:width] * 2 + 1 for width in range(first, first + 280)]

    kept = Twins(Branches().cuda())
    kept.settle(lambda: (noise(),))
    # The first plan's kernels lie idle when the second's are loaded, and are needed again for the third.
    for function in (widths(2), lambda x: x * 3 - x.abs(), widths(2)):
        passing = Twins(function)
        passing.settle(lambda: (torch.randn(512, device="cuda"),))
        assert summary(passing.fast)["kernels"]
        del passing
        kept.settle(lambda: (noise(),), calls=1)
    assert_graph(kept.fast)
