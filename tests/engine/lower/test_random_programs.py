"""Seeded chains of views, pointwise ops, in-place ops, concatenations and norms replay with eager's bits."""

import os
import random

import pytest
import torch
from torch.nn import functional as F

from tests.support.twins import WARM_UP, Twins, assert_same, fused_ops

PROGRAMS = max(8, int(os.environ.get("RESPOOL_EXAMPLES", "0")))
SHAPES = [(2, 6, 32), (1, 1, 256), (3, 16, 48), (4, 96, 192), (2, 5, 1040)]


def view_of(x, choice):
    dim, half = choice % 3, max(x.shape[choice % 3] // 2, 1)
    views = [
        lambda: x.transpose(0, 1),
        lambda: x.transpose(1, 2),
        lambda: x.narrow(dim, 0, half),
        lambda: x.narrow(dim, -half, half),
        lambda: x[..., x.shape[2] > 1 and choice % 2 :: 2],
        lambda: x.reshape(x.shape[0], -1, 16) if x.shape[2] % 16 == 0 else x,
        lambda: x.reshape(1, x.shape[0], -1),
    ]
    return views[choice // 3 % 20]() if choice // 3 % 20 < len(views) else x


def fitted(y, x):
    """`y` cut or left to be broadcast to `x`."""
    for dim, size in enumerate(x.shape):
        y = y.narrow(dim, 0, size if y.shape[dim] >= size else 1)
    return y


def swap_halves(x, y):
    half = x.shape[2] // 2
    return torch.cat([-x[..., half:], x[..., :half]], 2) * y + x if half else x + y


def update(x, y):
    copy = x * 1.5
    copy[:, -1:] += F.layer_norm(copy[:, :1], copy.shape[2:])
    return copy.sub_(y)


OPS = [
    lambda x, y: x + y,
    lambda x, y: x * y.clamp(-2, 2),
    lambda x, y: x.add_(y * 0.5),
    lambda x, y: x.copy_(F.layer_norm(x + y, x.shape[2:])),
    lambda x, y: F.layer_norm(x, x.shape[2:]),
    lambda x, y: F.layer_norm(x, x.shape[1:]) + y,
    lambda x, y: F.rms_norm(x, x.shape[2:], eps=1e-3),
    lambda x, y: x - x.mean(-1, keepdim=True),
    lambda x, y: (x * y).sum(-1, keepdim=True).clamp(-3, 3),
    lambda x, y: x.softmax(-1),
    lambda x, y: torch.cat([x, x + y], 1),
    lambda x, y: torch.cat(x.chunk(2, 1), 1),
    lambda x, y: x.contiguous(),
    swap_halves,
    update,
]


def make_program(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(OPS), *(draw.randrange(600) for _ in range(4))) for _ in range(draw.randint(3, 9))]
    kept = draw.randrange(len(steps))

    def program(*inputs):
        values = list(inputs)
        for op, first, second, first_view, second_view in steps:
            x = view_of(values[-1 - first % 2], first_view)
            values.append(op(x, fitted(view_of(values[second % len(values)], second_view), x)))
        return values[-1], values[2 + kept]

    return program, draw.choice(SHAPES)


@pytest.mark.parametrize("first_seed", [0, 1])
def test_random_programs_replay_whole(device, first_seed):
    dtype = torch.bfloat16 if device == "cuda" and first_seed else torch.float32
    fused = set()
    for seed in range(first_seed, 2 * PROGRAMS, 2):
        program, shape = make_program(seed)
        twins = Twins(program)
        for _ in range(WARM_UP + 1):
            ours = [torch.randn(shape).to(device, dtype) for _ in range(2)]
            theirs = [x.clone() for x in ours]
            assert_same((twins.fast(*ours), ours), (program(*theirs), theirs), f"seed {seed}")
        assert twins.replayed == 1, f"seed {seed}"
        fused |= fused_ops(twins.fast)
    assert {"native_layer_norm", "cat"} <= fused
