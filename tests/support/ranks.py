"""What each rank does in test_distributed.py. torchrun starts it with a device type and a folder for reports."""

import contextlib
import copy
import datetime
import os
import sys
import time

import pytest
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
TOLD = []


class Mixed(nn.Module):
    """A collective between two parts."""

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


def of_a_constant(x):
    return x + functional(torch.ones(WIDTH, device=x.device)) + functional(torch.ones(WIDTH, device=x.device))


def scattered(x):
    whole, ranks = x.new_empty(dist.get_world_size() * len(x), WIDTH), dist.get_world_size()
    dist.all_gather_into_tensor(whole, x)
    dist.broadcast(whole, ranks - 1)
    mixed, part = torch.empty_like(whole), torch.empty_like(x)
    dist.all_to_all_single(mixed, whole * (1 + dist.get_rank()))
    dist.reduce_scatter_tensor(part, mixed, dist.ReduceOp.MAX)
    return part


def then_read(x):
    return x * 2 if in_place(x).sum() > 0 else x


def then_caught(x):
    try:
        return x + torch.multinomial(in_place(x).softmax(-1), 1).sum() * 0
    except RuntimeError:
        return x


def in_a_try(x):
    try:
        return sum([in_place(part) for part in (x,)])
    except torch.OutOfMemoryError:
        return x


def before_a_finally(x):
    in_place(x)
    try:
        return x * 2
    finally:
        x.zero_()


def under_a_finally_that_can_tell(x):
    failed = True
    try:
        in_place(x)
        failed = False
    finally:
        if failed:
            TOLD.clear()
    return x


def under_a_blind_finally(x, restores=False):
    try:
        return in_place(x)
    finally:
        if restores:
            TOLD.clear()


def in_a_with(x):
    with contextlib.suppress(RuntimeError):
        return in_place(x)


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(RuntimeError):
        yield


@forgiving()
def under_a_decorator(x):
    return in_place(x)


def after_a_try(x):
    try:
        x = x * 2
    except torch.OutOfMemoryError:
        x = x + 1
    return sum([in_place(part) for part in (x,)])


def through_its_future(x):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    work = dist.group.WORLD.allreduce([x], options)
    return work.get_future().wait()[0] if work else x * x.sum().item()


def counted_in_the_store(x):
    dist.group.WORLD.get_group_store().add(f"calls of {dist.get_rank()}", 1)
    return x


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
    assert compare(plain, fast) == {""}


def sharded_llama(mesh):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=99
    )
    model = LlamaForCausalLM(config).to(device).eval()
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def raise_if_told(module, args, result):
    if TOLD:
        raise ValueError("told to")


def tensor_parallel_llama():
    """The last rank first replays too, then raises at the end of a call, and then runs eager."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    plain, fast = sharded_llama(mesh), respool.accelerate(sharded_llama(mesh))
    is_last = rank == dist.get_world_size() - 1
    fast.lm_head.register_forward_hook(raise_if_told)
    for call in range(3 * CALLS):
        if is_last and call == 2 * CALLS:
            fast.model.layers[1].mlp.register_forward_hook(lambda *_: time.sleep(0))
        TOLD[:] = [True] * (is_last and call == CALLS)
        ids, start = torch.randint(99, (1, 6), device=device), collectives_so_far()
        expected, middle = plain(ids).logits, collectives_so_far()
        with pytest.raises(ValueError, match="told to") if TOLD else contextlib.nullcontext():
            assert_same(fast(ids).logits, expected)
        assert collectives_so_far() - middle == middle - start
        if call % CALLS == CALLS - 1:
            share = summary(fast)["replayed_op_share"]
            assert share < 1 if is_last and call > 2 * CALLS else share == 1, respool.explain(fast)


def collectives_are_steps():
    for collective in (in_place, functional, gathered, of_a_constant, scattered, after_a_try, under_a_blind_finally):
        plain, fast = twins_of(lambda: Mixed(collective))  # noqa: B023
        assert compare(plain, fast) == {""}, (collective, respool.explain(fast))


def other_collectives_bound_regions():
    for collective in (
        in_background,
        then_read,
        through_its_future,
        counted_in_the_store,
        in_a_try,
        before_a_finally,
        under_a_finally_that_can_tell,
        in_a_with,
        under_a_decorator,
        *[then_caught] * (device == "cpu"),
    ):
        assert compare(*twins_of(lambda: Mixed(collective))) == {"before", "after"}, collective  # noqa: B023
    compare(*twins_of(lambda: Mixed(in_place)), rows=lambda call: 1 + call)


def a_hook_that_errors_call_too():
    for always_call in (False, True):
        plain, fast = twins_of(lambda: Mixed(in_place))
        fast.after.register_forward_hook(lambda *_: None, always_call=always_call)
        assert ("" in compare(plain, fast)) != always_call


def one_rank_falls_back():
    plain, fast = twins_of(lambda: Mixed(in_place))
    falls_back = rank == dist.get_world_size() - 1
    if falls_back:
        fast.before.register_forward_hook(lambda *_: time.sleep(0))
    assert ("" in compare(plain, fast)) != falls_back


def groups_in_different_orders():
    """Eager does not hang, since each rank starts both collectives before it waits for one."""
    groups = [dist.new_group(timeout=datetime.timedelta(seconds=20)) for _ in range(2)]
    first, second = groups if rank == 0 else groups[::-1]

    def both(x):
        started = all_reduce(x, "sum", first), all_reduce(x * 2, "sum", second)
        return started[0] + started[1]

    class Starts(nn.Module):
        def forward(self, x):
            return all_reduce(x * 2, "sum", first)

    assert compare(*twins_of(lambda: Mixed(both))) == {"before", "after"}
    starts = respool.accelerate(Starts())
    for _ in range(CALLS):
        x = torch.ones(4, device=device)
        started = starts(x), all_reduce(x * 2, "sum", second)
        assert_same(started[0] + started[1], x * 4 * dist.get_world_size())
    assert "it returns before it has waited for a collective" in str(respool.explain(starts))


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
        tensor_parallel_llama,
        collectives_are_steps,
        other_collectives_bound_regions,
        a_hook_that_errors_call_too,
        one_rank_falls_back,
        groups_in_different_orders,
        each_rank_writes_a_report,
    ):
        with torch.no_grad():
            part()
        print(f"rank {rank} passed {part.__name__}\n", end="", flush=True)
    dist.destroy_process_group()
    # After a DTensor, gloo's workers outlive the group. They need the GIL to drop the last collective's tensors, and
    # abort the process if Python is already shutting down.
    time.sleep(1)
