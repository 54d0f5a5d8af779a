"""Small models under a budget, beside twins without one."""

import copy

import torch
from torch import nn

import respool
from tests.support.twins import Twins, summary

# What the margin for CUDA's libraries takes of a budget. Tests add it, so that their shares are the same on the CPU.
MARGIN = {"cpu": 0, "cuda": 64 << 20}
WIDTH = {"cpu": 128, "cuda": 1024}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))) * 0.5)


class Stack(nn.Module):
    def __init__(self, width, depth=16):
        super().__init__()
        self.width = width
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x, order=None):
        for index in order or range(len(self.blocks)):
            x = self.blocks[index](x)
        return x


def stack(device, depth=16):
    return Stack(WIDTH[device], depth).to(device).eval()


def rows(device, count=4):
    return torch.randn(count, WIDTH[device], device=device)


def weight_bytes(*models):
    storages = {t.untyped_storage() for model in models for t in (*model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for storage in storages)


def share_of(model, share, device):
    return int(weight_bytes(model) * share) + MARGIN[device]


def memory(target):
    return summary(target)["memory"]


def budgeted(model, device, share=0.5, **options):
    return Twins(model, budget=share_of(model, share, device), device=device, **options)


def assert_streams(target):
    usage = memory(target)
    assert usage["uploaded_bytes"] > 0 and usage["streamed_bytes"] > 0, str(respool.explain(target))
    assert usage["device_peak_bytes"] <= usage["budget_bytes"], str(respool.explain(target))


def minimum_of(model, device, *args):
    """The budget that the errors state, starting from one byte."""
    budget = 1
    for _ in range(3):
        try:
            respool.accelerate(copy.deepcopy(model), budget=budget, device=device)(*args)
        except respool.BudgetError as error:
            assert error.minimum > budget
            budget = error.minimum
        else:
            return budget
    raise AssertionError("the stated minimum does not work")
