"""respool.profile takes its calls back wholly, or else not at all."""

import collections
import contextlib
import contextvars
import copy
import ctypes
import functools
import io
import itertools
import operator
import os
import queue
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import respool
from respool._model import saved_state
from tests.support.reports import modules, sections


class SetsUp(nn.Linear):
    """Scales its weight once. `is_first` is given the module, and keeps the mark."""

    def __init__(self, is_first):
        super().__init__(8, 8)
        self.is_first = is_first
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if self.is_first(self):
            self.weight.mul_(0.5)
        self.steps += 1
        return super().forward(x) + self.steps


def first_time(table, key):
    was_there = key in table
    table[key] = True
    return not was_there


def on_class(module):
    was_set = "is_ready" in vars(type(module))
    type(module).is_ready = True
    return not was_set


def on_tensor(module):
    return first_time(vars(module.bias), "is_ready")


IS_READY, READY = False, set()
SETTINGS = types.ModuleType("settings")


def in_global(module):
    global IS_READY
    was_set, IS_READY = IS_READY, True
    return not was_set


def in_global_set(module):
    was_there = id(module) in READY
    READY.add(id(module))
    return not was_there


def in_python_module(module):
    was_set = hasattr(SETTINGS, "is_ready")
    SETTINGS.is_ready = True
    return not was_set


def in_default_argument(module, marks={}):  # noqa: B006
    return first_time(marks, id(module))


def on_function(module):
    return first_time(vars(on_function), "is_ready")


def in_array(module, mark=np.zeros(1)):  # noqa: B008
    mark += 1
    return mark[0] == 1


def in_thread_local(module, local=threading.local()):  # noqa: B008
    return first_time(vars(local), "is_ready")


def in_requires_grad(module):
    was_set = module.bias.requires_grad
    module.bias.requires_grad_(False)
    return was_set


def by_class_change(module):
    was_first = type(module).__name__ == "Own"
    module.__class__ = SetsUp
    return was_first


def assert_next_calls_are_right(model, weight, x, steps=0):
    for step in (steps + 1, steps + 2):
        assert torch.equal(model(x), nn.functional.linear(x, weight * 0.5, model.bias) + step)


@pytest.mark.parametrize(
    "is_first",
    [
        on_class,
        on_tensor,
        in_global,
        in_global_set,
        in_python_module,
        in_default_argument,
        on_function,
        in_array,
        in_thread_local,
        in_requires_grad,
        by_class_change,
    ],
)
def test_a_set_up_goes_with_its_mark(device, is_first, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "IS_READY", False)
    model, x = type("Own", (SetsUp,), {})(is_first).to(device), torch.randn(2, 8, device=device)
    weight = model.weight.clone()
    report = respool.profile(model, x)
    assert torch.equal(model.weight, weight) and report.to_dict()["warnings"] == []
    assert_next_calls_are_right(model, weight, x)
    for marks in (vars(SETTINGS), vars(on_function), *(is_first.__defaults__ or ())):
        marks.fill(0) if isinstance(marks, np.ndarray) else getattr(marks, "__dict__", marks).pop("is_ready", None)


def in_file(folder):
    def is_first(module):
        if (folder / "ready").exists():
            return False
        (folder / "ready").touch()
        return True

    return is_first


def in_cache(folder):
    @functools.lru_cache(maxsize=4)
    def prepare(module):
        module.weight.mul_(0.5)

    return prepare


def in_environment(folder):
    return lambda module: first_time(Environment(), f"RESPOOL_TEST_{abs(hash(folder))}")


class Environment:
    def __contains__(self, key):
        return key in os.environ

    def __setitem__(self, key, value):
        os.environ[key] = str(value)


@pytest.mark.parametrize("marking", [in_file, in_cache, in_environment])
@pytest.mark.parametrize("fails", [False, True])
def test_a_set_up_stays_if_its_mark_does(device, marking, fails, tmp_path):
    model, x = SetsUp(marking(tmp_path)).to(device), torch.randn(2, 8, device=device)
    weight = model.weight.clone()
    if fails:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            respool.profile(model, x[:, :3])
    else:
        assert "`weight` stays" in respool.profile(model, x).to_dict()["warnings"][0]
    assert_next_calls_are_right(model, weight, x)


def test_a_set_up_in_the_second_call_stays_if_its_mark_does(tmp_path):
    has_file = in_file(tmp_path)
    model, x = SetsUp(lambda module: bool(module.steps == 1) and has_file(module)), torch.randn(2, 8)
    weight = model.weight.clone()
    respool.profile(model, x)
    assert_next_calls_are_right(model, weight, x)


def test_a_set_up_that_cannot_be_told_from_the_rest_leaves_one_whole_call(tmp_path):
    model, x = SetsUp(in_file(tmp_path)), torch.randn(2, 8)
    model.register_forward_hook(lambda module, *_: module.weight.neg_().abs().sum() * 0 or None)
    weight = model.weight.clone()
    with pytest.raises(RuntimeError, match="changes `weight` in a way that it does not repeat"):
        respool.profile(model, x)
    assert torch.equal(model.weight, weight * -0.5) and model.steps == 1


@pytest.mark.parametrize("inference", [False, True])
def test_lazy_modules_are_lazy_again(device, inference):
    def build():
        return nn.Sequential(nn.LazyConv1d(4, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(3)).to(device)

    model, twin, x = build(), build(), torch.randn(2, 5, 6, device=device)
    torch.manual_seed(1)
    with torch.inference_mode(inference):
        report = respool.profile(model, x)
    assert modules(sections(report)["replay"])["2"]["flops"] > 0 and report.to_dict()["warnings"] == []
    assert [type(layer) for layer in model] == [type(layer) for layer in twin]
    assert all(layer.has_uninitialized_params() for layer in model)
    result = model(x)
    torch.manual_seed(1)
    assert torch.equal(result, twin(x)) and torch.equal(model[1].running_var, twin[1].running_var)
    assert type(model[2]) is nn.Linear and not model[2]._forward_pre_hooks


def test_an_object_that_a_cache_made_and_each_call_changes_is_refused():
    @functools.cache
    def history():
        return []

    with pytest.raises(RuntimeError, match="changes `history`"):
        respool.profile(lambda x: history().append(1) or x + len(history()), torch.ones(2))
    assert history() == [1]


VARIABLE = contextvars.ContextVar("steps")
HOLDERS = {
    "NumPy generator": (lambda: np.random.default_rng(0), lambda held: held.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda held: held.randn()),
    "Random": (lambda: random.Random(0), lambda held: held.gauss()),
    "bound draw": (lambda: random.Random(0).random, lambda held: held()),
    "array": (lambda: np.zeros(3), lambda held: np.add(held, 1, out=held)[0]),
    "bytearray": (bytearray, lambda held: held.append(1) or len(held)),
    "C data": (lambda: (ctypes.c_int * 2)(), lambda held: held.__setitem__(0, held[0] + 1) or held[0]),
    "order": (
        lambda: collections.OrderedDict.fromkeys(range(50)),
        lambda held: held.move_to_end(next(iter(held))) or next(iter(held)),
    ),
    "UserList": (collections.UserList, lambda held: held.append(1) or len(held)),
    "context variable": (lambda: VARIABLE.set(0) and VARIABLE, lambda held: held.set(held.get() + 1).old_value),
    "file": (lambda: io.BufferedReader(io.BytesIO(bytes(range(200)))), lambda held: held.read(1)[0]),
    "bytes in memory": (lambda: io.BytesIO(bytes(range(200))), lambda held: held.read(1)[0]),
    "text in memory": (io.StringIO, lambda held: held.write("row") + len(held.getvalue())),
    "raw pointer": (
        lambda: torch.zeros(2, dtype=torch.uint8),
        lambda held: ctypes.memset(held.data_ptr(), int(held[0]) + 1, 1) and int(held[0]),
    ),
    "tensor through NumPy": (lambda: torch.zeros(2), lambda held: np.add(held.numpy(), 1, out=held.numpy())[0]),
    "growing tensor": (lambda: torch.ones(2), lambda held: len(held.resize_(2 + len(held)).fill_(3))),
    "tensor's data": (lambda: torch.ones(2), lambda held: setattr(held, "data", held.long() + 1) or int(held[0])),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_state_that_is_kept_in_c_is_put_back(kind):
    make, use = HOLDERS[kind]
    held = make()
    expected = [use(held), use(held)]
    held = make()
    respool.profile(lambda x: x + float(use(held)), torch.ones(2))
    assert [use(held), use(held)] == expected and expected[0] != expected[1]


class Adapting(nn.Linear):
    """Learns from each call, as in test-time adaptation."""

    optimizer = None

    @torch.enable_grad()
    def forward(self, x):
        if self.optimizer is None:
            self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
            self.weight.register_hook(lambda grad: grad * 2)
        super().forward(x).square().mean().backward()
        self.optimizer.step()
        return super().forward(x).detach()


@pytest.mark.parametrize("has_grad", [False, True])
def test_gradients_and_their_hooks_are_put_back(device, has_grad):
    model, x = Adapting(8, 8).to(device), torch.randn(2, 8, device=device)
    twin = copy.deepcopy(model)
    for each in (model, twin) if has_grad else ():
        each.bias.grad = torch.ones_like(each.bias)
    respool.profile(model, x)
    assert model.weight.grad is None and model.optimizer is None
    for _ in range(2):
        assert torch.equal(model(x), twin(x))


def test_no_temporary_is_kept_alive():
    layer, alive = nn.Linear(8, 8), queue.SimpleQueue()

    def forward(x):
        storages = [weakref.ref(layer(x).add_(torch.tensor([1.0]).mul_(2)).untyped_storage()) for _ in range(20)]
        alive.put(sum(storage() is not None for storage in storages))

    respool.Profiler(replays=0).run(forward, torch.ones(2, 8))
    assert max(alive.get() for _ in range(alive.qsize())) <= 1


class Streaming(nn.Module):
    chunks: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.position, self.scale, self.chunks = 0, float("nan"), []
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        self.position += 1
        self.chunks.append(x + self.last)
        self.last = self.last + x
        return torch.cat(self.chunks) * self.position


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_attributes_of_a_scripted_module_are_put_back():
    model, twin, x = torch.jit.script(nn.Sequential(Streaming())), Streaming(), torch.ones(2)
    assert respool.profile(model, x).to_dict()["warnings"] == []
    for _ in range(2):
        assert torch.equal(model(x), twin(x))


def test_a_hook_for_all_modules_goes_with_its_mark():
    layer, handles = nn.Identity(), []

    def forward(x):
        if not handles:
            handles.append(nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1))
        return layer(x)

    respool.profile(forward, torch.zeros(()))
    assert handles == [] and layer(torch.zeros(())) == 0


def test_shared_memory_is_put_back_only_if_it_is_a_whole_argument():
    batch, slots = torch.ones(2, 8).share_memory_(), torch.zeros(2, 8).share_memory_()
    respool.profile(lambda x: x.div_(255) + slots, batch)
    assert batch.eq(1).all()
    with pytest.raises(RuntimeError, match="writes to the shared memory of `slots`"):
        respool.profile(lambda x: slots[0].add_(x[0]), batch)
    with pytest.raises(RuntimeError, match="writes to the shared memory"):
        respool.profile(lambda x: x.add_(1), slots[1])
    assert slots.eq(1).all()


def torch_settings():
    backends = torch.backends
    precisions = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32, backends.cuda.matmul.fp32_precision
    switches = backends.cudnn.benchmark, backends.cuda.flash_sdp_enabled(), torch.get_deterministic_debug_mode()
    return precisions, switches, torch.get_default_dtype(), torch.get_num_threads(), sys.float_info.min / 2


SWITCHES = {
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "threads": lambda: torch.set_num_threads(3),
    "denormals": lambda: torch.set_flush_denormal(True),
    "determinism": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
    "matmul": lambda: torch.set_float32_matmul_precision("medium"),
    "older tf32": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "newer tf32": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "benchmark": lambda: setattr(torch.backends.cudnn, "benchmark", True),
    "attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
}


@pytest.mark.parametrize("kind", SWITCHES)
def test_a_setting_that_the_call_switches_is_put_back(kind):
    before = torch_settings()
    report = respool.profile(lambda x: [SWITCHES[kind](), x + 1], torch.ones(2))
    assert torch_settings() == before and report.to_dict()["warnings"] == []


def counting():
    yield from range(100)


@pytest.mark.parametrize("make", [counting, itertools.count, lambda: enumerate(range(100))])
def test_an_iterator_is_refused_before_it_loses_an_item(make):
    class Scheduled(nn.Module):
        calls = 0

        def forward(self, x, uses_it):
            self.calls += 1
            if uses_it:
                next(self.schedule)
            return x + 1

    model = Scheduled()
    model.schedule = make()
    respool.profile(model, torch.ones(2), False)
    with pytest.raises(RuntimeError, match="advances the .* `schedule`, which cannot be put back"):
        respool.profile(model, torch.ones(2), True)
    assert (next(model.schedule), model.calls) == (next(make()), 0)


def test_what_is_noticed_too_late_leaves_one_whole_call(monkeypatch):
    monkeypatch.setattr(saved_state, "_MAX_COPIED_WEIGHTS", 0)
    jobs, draw, weight = queue.SimpleQueue(), itertools.count().__next__, nn.Parameter(torch.arange(4096.0))
    for job in range(50):
        jobs.put(job)

    def rotate():
        values = weight.detach().numpy()
        values[:] = np.roll(values, 2)

    for effect, message in ((jobs.get, "SimpleQueue"), (draw, "advances the count"), (rotate, "tensor `weight`")):
        calls = []
        with pytest.raises(RuntimeError, match=f"{message}.*the model is as a call leaves it"):
            respool.profile(lambda effect, calls: calls.append(effect()), effect, calls)
        assert len(calls) == 1
    assert (jobs.get(), draw(), weight[2]) == (1, 1, 0)


def test_a_large_weight_that_an_op_writes_is_put_back(device, monkeypatch):
    monkeypatch.setattr(saved_state, "_MAX_COPIED_WEIGHTS", 0)
    model, x = SetsUp(on_tensor).to(device), torch.randn(2, 8, device=device)
    weight = model.weight.clone()
    respool.profile(model, x)
    assert torch.equal(model.weight, weight)


def test_an_interrupt_waits_until_all_is_put_back(monkeypatch):
    model, x = SetsUp(on_tensor), torch.randn(2, 8)
    before, moves, move = copy.deepcopy(model.state_dict()), itertools.count(), saved_state.move

    def interrupted(current, target):
        if next(moves) in (5, 6):
            move(dict(itertools.islice(current.items(), 1)), {})
            raise KeyboardInterrupt
        move(current, target)

    monkeypatch.setattr(saved_state, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        respool.profile(model, x)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert not vars(model.bias) and not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("fatal_call", range(5))
@pytest.mark.parametrize("marking", [in_file, lambda folder: on_tensor])
def test_an_interrupt_in_any_call_leaves_no_half_of_a_set_up(marking, fatal_call, tmp_path):
    model, x, calls = SetsUp(marking(tmp_path)), torch.randn(2, 8), queue.SimpleQueue()
    weight = model.weight.clone()

    def interrupt(*_):
        calls.put(None)
        if calls.qsize() == fatal_call + 1:
            raise KeyboardInterrupt

    with model.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        respool.profile(model, x)
    assert model.steps <= 2
    assert_next_calls_are_right(model, weight, x, int(model.steps))


class Worker:
    """Another thread, which does a job each time that the model is called."""

    def __init__(self, model, job):
        self.jobs_done, self._requests, self._replies = 0, queue.SimpleQueue(), queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(job,))
        model.register_forward_hook(functools.partial(self._ask, self._requests.put, self._replies.get))

    @staticmethod
    def _ask(request, wait, *_):
        request(True)
        wait()

    def _work(self, job):
        while self._requests.get():
            with contextlib.suppress(Exception):  # which the count shows, where a dead thread would hang the test
                job()
                self.jobs_done += 1
            self._replies.put(None)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._requests.put(False)
        self._thread.join()


REQUESTS = 0


def test_what_another_thread_writes_stays():
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    model.log, model.version, bias = [], 0, model.bias.detach().zero_()
    start = REQUESTS

    def job():
        global REQUESTS
        REQUESTS += 1
        model.log.append(1)
        model.version += 1
        bias.add_(1)

    with Worker(model, job) as worker:
        respool.profile(lambda x: model(x) + 0 * REQUESTS, x)
    assert len(model.log) == model.version == bias[0] == REQUESTS - start == worker.jobs_done > 5


@pytest.mark.parametrize("alias", [lambda slots: slots[1], lambda slots: slots.numpy()[1]])
def test_what_another_thread_writes_through_an_alias_stays(alias):
    model, slots = nn.Linear(8, 8), torch.zeros(2, 8)
    with Worker(model, functools.partial(operator.iadd, alias(slots), 1)) as worker:
        respool.profile(model, slots[0])
    assert slots[1, 0] == worker.jobs_done > 5


@pytest.mark.parametrize("model_draws", [False, True])
def test_another_thread_never_draws_a_number_twice(model_draws):
    model, drawn = nn.Dropout(0.5 * model_draws), []
    model.generator = own = torch.Generator()

    def job():
        drawn.extend((random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()))
        drawn.append(torch.rand((), generator=own, dtype=torch.float64).item() + 1)

    with Worker(model, job):
        report = respool.profile(model, torch.ones(4))
    assert len(set(drawn)) == len(drawn) > 20
    assert "was not rewound" in report.to_dict()["warnings"][0]


def test_state_that_both_threads_change_is_refused_with_nothing_lost():
    class Logging(nn.Module):
        def forward(self, x):
            self.log.append("model")
            return x + 1

    model = Logging()
    model.log = []
    with Worker(model, lambda: model.log.append("thread")), pytest.raises(RuntimeError, match="`log`, which another"):
        respool.profile(model, torch.ones(4))
    assert model.log == ["model", "thread"]


def test_a_thread_with_other_business_does_not_keep_state_from_being_put_back():
    model, x, others = SetsUp(on_tensor), torch.randn(2, 8), []
    weight = model.weight.clone()
    with Worker(model, lambda: others.append(1)):
        respool.profile(model, x)
        assert_next_calls_are_right(model, weight, x)


def test_a_debugger_gets_its_hook_back():
    def debugger(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        respool.Profiler(replays=0).run(nn.ReLU(), torch.ones(2))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
