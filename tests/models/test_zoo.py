"""The benchmark workloads, shrunk, replay whole with eager's bits."""

import pytest
import torch

import respool
from benchmarks import zoo
from tests.support.twins import WARM_UP, Twins, summary


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=lambda mode: mode.__name__)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_workload_replays_whole_on_unseen_inputs(name, mode, device):
    model, make_inputs = zoo.build(name, device, small=True)
    twins = Twins(model)
    with mode():
        twins.plain(**make_inputs(0))  # what the libraries set up on first use costs one more call of warm-up
        for seed in range(WARM_UP + 2):
            twins(**make_inputs(10 * seed))  # a workload also uses the few seeds after its own

    account = str(respool.explain(model))
    assert twins.replayed == 2, account
    assert summary(model)["kernels"], account
