"""Under a host budget, what a file of any format holds verbatim stays there, and the rest is kept in memory."""

import copy
import os

import gguf
import pytest
import torch
from torch import nn

import respool
from tests.support.budgets import WIDTH, Stack, assert_streams, rows, share_of
from tests.support.checkpoints import needs_old_pickles, save
from tests.support.gguf_files import Type, save_gguf
from tests.support.twins import WARM_UP, assert_same


class PackedLinear(nn.Module):
    """Holds Q8_0."""

    def __init__(self, blocks):
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(blocks), requires_grad=False)

    def forward(self, x):
        blocks = self.weight.view(-1, 34)
        weight = blocks[:, :2].view(torch.float16).float() * blocks[:, 2:].view(torch.int8)
        return x @ weight.view(len(self.weight), -1).T


def as_gguf(plain, path, packed):
    tensors = {}
    for index, block in enumerate(plain.blocks):
        blocks = gguf.quants.quantize(block.up.weight.detach().numpy(), Type.Q8_0)
        block.up.weight.data = torch.from_numpy(gguf.quants.dequantize(blocks, Type.Q8_0)).clone()
        block.up = PackedLinear(blocks) if packed else block.up
        tensors[f"blocks.{index}.up.weight"] = (Type.Q8_0, blocks)
    save_gguf(path, {name: tensor.numpy() for name, tensor in plain.state_dict().items()} | tensors)


def as_scaled_fp8(plain, path):
    tensors = {}
    for index, block in enumerate(plain.blocks):
        weight, scale = (block.up.weight.data * 100).to(torch.float8_e4m3fn), torch.tensor(0.01)
        block.up.weight.data = weight.float() * scale
        tensors |= {f"blocks.{index}.up.weight": weight, f"blocks.{index}.up.weight_scale": scale}
    save(plain.state_dict() | tensors, path)


def as_pickle(plain, path, **options):
    state = plain.state_dict()
    state["blocks.0.up.weight"] = state["blocks.0.up.weight"].T.contiguous().T
    torch.save({"state_dict": state}, path, **options)


@pytest.mark.parametrize(
    ("write", "stays_in_the_file"),
    [
        pytest.param(lambda *args: as_gguf(*args, packed=True), True, id="packed"),
        pytest.param(lambda *args: as_gguf(*args, packed=False), False, id="unpacked"),
        pytest.param(as_scaled_fp8, False, id="scaled"),
        pytest.param(as_pickle, True, id="pickle"),
        pytest.param(
            lambda *args: as_pickle(*args, _use_new_zipfile_serialization=False),
            False,
            id="old pickle",
            marks=needs_old_pickles,
        ),
    ],
)
def test_each_format_streams(write, stays_in_the_file, device, tmp_path, slow_link):
    plain, path = Stack(WIDTH[device]).eval(), tmp_path / "weights"
    write(plain, path)
    model = respool.to_meta(copy.deepcopy(plain))
    respool.load_weights(model, path, device, share_of(plain.to(device), 0.4, device), host_budget=0)
    for _ in range(WARM_UP + 2):
        assert_same(model(x := rows(device)), plain(x))
    assert_streams(model)

    os.truncate(path, 0)
    weights = [block.up.weight for block in model.blocks]
    if stays_in_the_file:
        with pytest.raises(RuntimeError, match=r"up\.weight: the file was truncated"):
            [weight.clone() for weight in weights]
    else:
        assert_same([weight.clone() for weight in weights], [block.up.weight.clone() for block in plain.blocks])
