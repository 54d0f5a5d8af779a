"""What each rank does in test_distributed.py. torchrun starts it with a device type and a folder for reports."""

import copy
import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import respool
from tests.support.budgets import Block
from tests.support.twins import assert_same, summary

CALLS = 10
WIDTH = 32


class Mixed(nn.Module):
    """A collective between parts that replay."""

    def __init__(self, collective):
        super().__init__()
        self.before, self.after, self.collective = Block(WIDTH), Block(WIDTH), collective

    def forward(self, x):
        return self.after(self.collective(self.before(x) * 2) + 1)


def in_place(x):
    dist.all_reduce(x)
    return x


def in_background(x):
    dist.all_reduce(x, async_op=True).wait()
    return x


def functional(x):
    return all_reduce(x, "sum", dist.group.WORLD)


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.stack(parts).amax(0)


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def twins_of(build):
    torch.manual_seed(0)
    model = build().to(device).eval()
    torch.manual_seed(rank)
    return copy.deepcopy(model), model


def compare(plain, fast, rows=lambda call: 4):
    """Each call must give eager's bits, with as many collectives. Returns the paths of what replays."""
    respool.accelerate(fast)
    for call in range(CALLS):
        x = torch.randn(rows(call), WIDTH, device=device)
        start = collectives_so_far()
        expected = plain(x) + 0
        middle = collectives_so_far()
        assert_same(fast(x) + 0, expected)
        assert collectives_so_far() - middle == middle - start
    return {region["module"] for region in summary(fast)["regions"] if region["mode"] in ("steps", "graph")}


def data_parallel():
    with torch.enable_grad():
        models = twins_of(lambda: nn.Sequential(Block(WIDTH), nn.BatchNorm1d(WIDTH)))
        plain, fast = map(nn.parallel.DistributedDataParallel, models)
    assert compare(plain, fast, rows=lambda call: 2 + rank) == {"module"}


def tensor_parallel():
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    plan = {"1.up": ColwiseParallel(), "1.down": RowwiseParallel()}
    plain, fast = (
        parallelize_module(m, mesh, plan) for m in twins_of(lambda: nn.Sequential(Block(WIDTH), Block(WIDTH)))
    )
    torch.manual_seed(0)
    assert compare(plain, fast) >= {"0", "1.norm"}


def collectives_bound_regions():
    for collective in (in_place, in_background, functional, gathered):
        start = collectives_so_far()
        assert compare(*twins_of(lambda: Mixed(collective))) == {"before", "after"}  # noqa: B023
        assert collectives_so_far() - start == 2 * CALLS


def one_rank_falls_back():
    plain, fast = twins_of(lambda: Mixed(in_place))
    falls_back = rank == dist.get_world_size() - 1
    if falls_back:
        fast.before.register_forward_hook(lambda *_: time.sleep(0))
    assert ("before" in compare(plain, fast)) != falls_back


def dawdle(*_):
    torch.ones(600, 600).cumsum(0)
    time.sleep(0.04)


def each_rank_writes_a_report():
    """The ranks differ in their speed and in what replays, so they would choose other counts of calls."""
    _, model = twins_of(lambda: Mixed(in_place))
    if rank == 1:
        model.after.register_forward_hook(dawdle)
    respool.profile(model, torch.randn(4, WIDTH, device=device)).save(f"{folder}/rank{rank}.json")
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, collectives_so_far())
    assert len(set(counts)) == 1


if __name__ == "__main__":
    device, folder = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=datetime.timedelta(seconds=120))
    rank = dist.get_rank()
    for part in (
        data_parallel,
        tensor_parallel,
        collectives_bound_regions,
        one_rank_falls_back,
        each_rank_writes_a_report,
    ):
        with torch.no_grad():
            part()
        print(f"rank {rank} passed {part.__name__}\n", end="", flush=True)
    dist.destroy_process_group()
    # After a DTensor, gloo's workers outlive the group. They need the GIL to drop the last collective's tensors, and
    # abort the process if Python is already shutting down.
    time.sleep(1)
