"""A forked worker loads weights, whatever its parent has done to torch's threads."""

import torch
from safetensors.torch import save_file
from torch import nn

import respool
from tests.support.processes import in_child


def layers():
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(64)))


def test_readers_that_convert_start_together_in_a_fork(tmp_path):
    path, stored = tmp_path / "model.safetensors", layers().bfloat16().state_dict()
    save_file(stored, path)

    def load():
        with respool.meta_init():
            model = layers()
        respool.load_weights(model, path, "cpu", progress=False)
        assert all(torch.equal(weight, stored[name].float()) for name, weight in model.state_dict().items())

    def parent():
        torch.set_num_threads(32)
        for _ in range(8):
            in_child(load)

    in_child(parent)
