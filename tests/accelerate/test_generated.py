"""Generated modules, called and edited in generated orders, give the bits of an untouched twin. An op can fail at any
place, and the calls come from other threads, from a forked child or with the garbage collector running all the time.

The default run is quick and always the same. For a longer one, with other examples for each seed:

    RESPOOL_EXAMPLES=5000 pytest tests/accelerate/test_generated.py --hypothesis-seed=1
"""

import contextlib
import gc
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.support.processes import in_child
from tests.support.twins import Twins, assert_same, summary

WIDTH = 8
QUICK_EXAMPLES = {"cpu": 80, "cuda": 6}
SPECIAL = [float("nan"), float("inf"), -0.0, 1e-40]


def other_half(a, b):
    a[:, : WIDTH // 2] = b[:, WIDTH // 2 :] * 2
    return a


def catching(m, a, b):
    try:
        return a * m.factor()
    except torch.linalg.LinAlgError:
        return -b


def cleaning_up(m, a):
    m.memory[0] += 1
    try:
        return a * m.factor()
    finally:
        m.memory[0] -= 1


# Each takes the module and two earlier values, and gives a value of the same shape and type.
OPS = {
    "add": lambda m, a, b: a + b,
    "sub alpha": lambda m, a, b: torch.sub(a, b, alpha=0.5),
    "mul": lambda m, a, b: a * b,
    "div": lambda m, a, b: a / (b.abs() + 1),
    "neg": lambda m, a, b: -a,
    "relu": lambda m, a, b: a.relu(),
    "tanh": lambda m, a, b: a.tanh(),
    "silu": lambda m, a, b: nn.functional.silu(a),
    "rsqrt": lambda m, a, b: (a.pow(2) + 1).rsqrt(),
    "where": lambda m, a, b: torch.where(a > b, a, 0.5 * b),
    "cast": lambda m, a, b: a.to(torch.bfloat16).mul(3).to(a.dtype),
    "constant": lambda m, a, b: a + torch.arange(WIDTH, device=a.device).to(a.dtype) / 4,
    "zeros": lambda m, a, b: torch.zeros_like(a),
    "mean": lambda m, a, b: a - b.mean(-1, keepdim=True),
    "softmax": lambda m, a, b: a.softmax(-1),
    "clone": lambda m, a, b: a.clone(),
    "view": lambda m, a, b: a[:],
    "transposed": lambda m, a, b: a.t().contiguous().t(),
    "shuffle": lambda m, a, b: a.unflatten(1, (2, -1)).transpose(1, 2).flatten(1),
    "broadcast": lambda m, a, b: a[:1] * b[:, 1:2],
    "cat": lambda m, a, b: torch.cat([-a[:, 3:], b[:, :3]], 1),
    "cat rows": lambda m, a, b: torch.cat([a, b])[1 : len(a) + 1],
    "stack": lambda m, a, b: torch.stack([a[:, ::2], b[:, 1::2]], -1).flatten(1),
    "add_": lambda m, a, b: a.add_(b * 1),
    "mul_": lambda m, a, b: a.mul_(0.5),
    "relu_": lambda m, a, b: a.relu_(),
    "copy_": lambda m, a, b: a.copy_(b.clone()),
    "out": lambda m, a, b: torch.mul(b.clone(), 2, out=a),
    "store": lambda m, a, b: other_half(a, b),
    "column": lambda m, a, b: (a[:, 2].fill_(1), a)[1],
    "read buffer": lambda m, a, b: a + m.memory[: len(a)],
    "view buffer": lambda m, a, b: m.memory[: len(a)],
    "write buffer": lambda m, a, b: (m.memory[-1].mul_(0.5).add_(a.sum(0)), b)[1],
    "linear": lambda m, a, b: m.linear(a),
    "child": lambda m, a, b: m.child(a),
    "matmul": lambda m, a, b: a @ (b.t() @ b).tanh(),
    "branch": lambda m, a, b: a + 1 if m.switch.item() else b * 2,
    "branch on data": lambda m, a, b: a + 1 if b.sum() > -3 else a - 1,
    "mask": lambda m, a, b: a + b[:, m.mask].sum(1, keepdim=True),
    "noise": lambda m, a, b: a + torch.randn_like(a),
    "dropout": lambda m, a, b: m.dropout(a),
    "attribute": lambda m, a, b: a * m.scale,
    "nested attribute": lambda m, a, b: a + m.options["shifts"][-1],
    "lazy attribute": lambda m, a, b: a + m.table(len(a)),
    "may fail": lambda m, a, b: a * m.factor(),
    "may fail and catch": lambda m, a, b: catching(m, a, b),
    "may fail and clean up": lambda m, a, b: cleaning_up(m, a),
}


class Generated(nn.Module):
    def __init__(self, steps, outputs, counts):
        super().__init__()
        self.steps, self.outputs, self.counts = steps, outputs, counts
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.child = nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU())
        self.dropout = nn.Dropout(0.25)
        self.register_buffer("memory", torch.randn(5, WIDTH))
        self.register_buffer("switch", torch.tensor(True))
        self.register_buffer("mask", torch.arange(WIDTH) < 3)
        self.register_buffer("square", torch.tensor([[4.0]]))
        self.scale, self.options, self.tables, self.calls = 2.0, {"shifts": [1]}, {}, 0

    def factor(self):
        """Raises while `square` is negative."""
        return torch.linalg.cholesky(self.square.float()).to(self.square.dtype)

    def table(self, rows):
        if rows not in self.tables:
            self.tables[rows] = self.memory.new_full((rows, WIDTH), len(self.tables))
        return self.tables[rows]

    def forward(self, x, y):
        self.calls += self.counts
        values = [x, y]
        for name, a, b in self.steps:
            values.append(OPS[name](self, values[-1 - a % len(values)], values[-1 - b % len(values)]))
        return [values[-1 - index % len(values)] for index in (0, *self.outputs)]


EDITS = {
    "nothing": lambda m: None,
    "weight in place": lambda m: m.linear.weight.data.mul_(0.5),
    "new weight": lambda m: setattr(m.linear, "weight", nn.Parameter(m.linear.weight.t() * 2)),
    "buffer in place": lambda m: m.memory.fill_(0.25),
    "new buffer": lambda m: setattr(m, "memory", m.memory + 1),
    "switch": lambda m: m.switch.logical_not_(),
    "mask": lambda m: m.mask.logical_not_(),
    "scale": lambda m: setattr(m, "scale", -m.scale),
    "shift": lambda m: m.options["shifts"].append(len(m.options["shifts"]) / 2),
    "tables": lambda m: m.tables.clear(),
    "mode": lambda m: m.train(not m.training),
    "hook": lambda m: m.linear.register_forward_hook(lambda _, args, result: result + 1),
    "child": lambda m: m.child.append(nn.Tanh()),
}

# How the two arguments are cut from one new tensor, which has at least twice their rows and twice their width.
LAYOUTS = {
    "apart": lambda base, rows: (base[:rows, :WIDTH].clone(), base[-rows:, WIDTH:].clone()),
    "same": lambda base, rows: (x := base[:rows, :WIDTH].clone(), x),
    "strided": lambda base, rows: (base[:rows, ::2], base[-rows:, 1::2]),
    "overlapping": lambda base, rows: (base[:rows, :WIDTH], base[:rows, 1 : WIDTH + 1]),
}


def on_another_thread(call):
    mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(mode()(call)).result()


def beside_another_model(call):
    """Another thread records, verifies and replays all the while."""

    @torch.no_grad()
    def work():
        while not done.is_set():
            Twins(lambda x: x.sin() * 2 + 1).settle(lambda: (torch.ones(4),))

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.ones, 1).result()  # no fork may come during a thread's first op
        other = pool.submit(work)
        try:
            return call()
        finally:
            done.set()
            other.result()


def while_collecting(call):
    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10, 1 << 30)
    try:
        return call()
    finally:
        gc.set_threshold(*thresholds)


SURROUNDINGS = {
    "plain": lambda call: call(),
    "thread": on_another_thread,
    "busy": beside_another_model,
    "collecting": while_collecting,
}

earlier = st.integers(0, 5)
programs = st.tuples(
    st.lists(st.tuples(st.sampled_from(list(OPS)), earlier, earlier), min_size=4, max_size=20),
    st.lists(earlier, max_size=3),
    st.sampled_from([0] * 9 + [1]),
)
# An edit, and then calls: their rows, their layout, how many, whether the last holds special values, which one has
# its ops fail, and in which surroundings they run.
stretches = st.tuples(
    st.sampled_from(list(EDITS)),
    st.sampled_from([3, 3, 1, 5]),
    st.sampled_from(["apart", "apart", *LAYOUTS]),
    st.sampled_from([6, 8, 7, 1, 2, 3]),
    st.booleans(),
    st.integers(0, 11),
    st.sampled_from(["plain"] * 3 + list(SURROUNDINGS)),
)


def run(model, script, dtype, device):
    """Each call's outputs and arguments as they are at the end, and the state after each call."""
    torch.manual_seed(1)
    history = []
    for edit, rows, layout, calls, special, failing, surroundings in script:
        EDITS[edit](model)
        for call in range(calls):
            base = torch.randn(10, 2 * WIDTH, device=device).to(dtype)
            if special and call == calls - 1:
                base[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
            arguments, outputs = LAYOUTS[layout](base, rows), []
            model.square.fill_(-4 if call == failing else 4)
            with contextlib.suppress(torch.linalg.LinAlgError):
                outputs = SURROUNDINGS[surroundings](lambda arguments=arguments: model(*arguments))
            tensors = [*outputs, *arguments, model.memory]
            storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
            sharing = [storages.index(storage) for storage in storages]
            state = model.memory.clone(), [table.clone() for table in model.tables.values()], model.calls
            history.append(dict(outputs=outputs, arguments=arguments, sharing=sharing, state=state))
    return [*map(with_one_nan, history), torch.rand(4, device=device)]


def with_one_nan(record):
    """Which NaN an op gives is not promised, only that it gives one."""

    def settle(tensor):
        return tensor.stride(), torch.where(
            tensor != tensor, torch.nan, tensor
        ) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, settle, record)


def compare(program, script, dtype, device, mode, forks=False):
    def compare_on(stretches):
        with mode():
            assert_same(run(twins.fast, stretches, dtype, device), run(twins.plain, stretches, dtype, device))

    torch.manual_seed(0)
    twins = Twins(Generated(*program).to(device, dtype))
    compare_on(script[:-1])
    if forks:
        beside_another_model(lambda: in_child(lambda: (torch.set_num_threads(1), compare_on(script[-1:]))))
    compare_on(script[-1:])
    return twins


def refusals(twins):
    """A plan that fails verification gives the right result too, and so would hide a fault."""
    reasons = [region["reason"] for region in summary(twins.fast)["regions"]]
    return [reason for reason in reasons if "other bits" in reason or "failed" in reason]


def test_generated_modules_equal_their_twins(device):
    totals = Counter()
    examples = int(os.environ.get("RESPOOL_EXAMPLES", 0))

    @settings(
        max_examples=examples or QUICK_EXAMPLES[device],
        derandomize=not examples,
        phases=[Phase.generate, Phase.shrink] if examples or device == "cpu" else [Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        programs,
        st.lists(stretches, min_size=2, max_size=4),
        st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
        st.sampled_from([torch.no_grad, torch.inference_mode]),
        st.sampled_from([False, False, False, device == "cpu"]),
    )
    def check(program, script, dtype, mode, forks):
        twins = compare(program, script, dtype, device, mode, forks)
        if refusals(twins):
            # Verification tells one NaN from another, so special values alone may fail it.
            ordinary = [(*stretch[:4], False, *stretch[5:]) for stretch in script]
            assert not refusals(compare(program, ordinary, dtype, device, mode))
        totals.update(calls=sum(stretch[3] for stretch in script), replayed=twins.replayed)

    check()
    assert totals["replayed"] >= totals["calls"] / 4, totals
