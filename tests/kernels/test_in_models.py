"""Named kernels under respool.accelerate, as torch operators, and under torch.compile."""

import pytest
import torch
from torch import nn

from respool import kernels
from tests.support.named_cases import CASES, NAMES, PREPARING, native_replays
from tests.support.twins import WARM_UP, Twins, assert_same, fused_ops


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))
        self.modulation = nn.Parameter(torch.randn(3, 1, 2, 16))
        self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 16)

    def forward(self, x):
        scale, shift, gate = self.modulation
        hidden = kernels.rms_norm_modulate(x, scale, shift, weight=self.weight, segments=3)
        hidden = kernels.scale_shift([self.down(kernels.swiglu([self.up(hidden)]))], self.weight)
        return kernels.gated_residual_(x.relu(), hidden, gate, segments=[2, 4]).abs()


def test_a_model_replays_whole_and_fuses_kernels_with_their_neighbours(device):
    twins = Twins(Block().to(device), fallback="error")
    twins.settle(lambda: (torch.randn(2, 6, 16, device=device),))
    assert {"mul", "add", "abs"} <= fused_ops(twins.fast)


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", [*NAMES, "rope complex"])
def test_every_kernel_replays(name, suffix):
    case = CASES[name]
    function, options = getattr(kernels, case.kernel + suffix), case.options
    twins = Twins(lambda x, *others: function(x * 2, *others, **options), fallback="error")
    twins.settle(lambda: tuple(case.inputs()), calls=WARM_UP + 1)


def test_operators_run_the_plan_and_replay_in_a_model():
    def model(x, scale):
        hidden = torch.ops.respool.scale_shift(x, scale, None, [3])
        torch.ops.respool.rms_norm_(hidden, None, 1e-6)
        return hidden

    x, scale = torch.randn(6, 8), torch.randn(2, 8)
    expected = kernels.rms_norm(kernels.scale_shift(x, scale, segments=3))
    for _ in range(PREPARING + 1):
        assert_same(model(x, scale), expected)
    assert native_replays() == 1
    Twins(model, fallback="error").settle(lambda: (torch.randn(6, 8), scale))


def test_operators_pass_the_checks_of_torch():
    x, scale = torch.randn(2, 6, 8).transpose(0, 1), torch.randn(6, 2, 8)
    torch.library.opcheck(torch.ops.respool.scale_shift_, (x, scale, None, [1, 1]))
    with torch.enable_grad():
        torch.library.opcheck(torch.ops.respool.rms_norm, (x.requires_grad_(), torch.randn(8), 1e-6))


def test_a_compiled_model_keeps_the_operators_and_their_bits():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph) or graph)
    calls = [(getattr(kernels, name), CASES[name].options, CASES[name].inputs()) for name in NAMES]
    block, x = Block(), torch.randn(2, 6, 16)

    def model(x):
        return block(x), [function(*arguments, **options) for function, options, arguments in calls]

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(PREPARING + 2):  # torch watches the first through a dispatch mode
        result = compiled(x)
    assert native_replays() > 0
    assert_same(result, model(x))
    assert len(graphs) == 1 and all(f"respool.{name}" in graphs[0].code for name in NAMES)


def test_a_compiled_model_has_gradients_and_dynamic_shapes():
    block = Block()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with torch.enable_grad():
        for batch in (2, 3):
            x = torch.randn(batch, 6, 16)
            torch._dynamo.mark_dynamic(x, 0)
            ours, theirs = (torch.autograd.grad(model(x).sum(), block.weight) for model in (compiled, block))
            torch.testing.assert_close(ours, theirs)
