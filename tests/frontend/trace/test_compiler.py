"""respool is bypassed under torch.compile, and only on the thread and for the time that that runs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary


def noise():
    return (torch.randn(4),)


def test_a_failed_compile_does_not_end_replay():
    def refuse(graph, inputs):
        raise KeyError

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(lambda x: x + 1, backend=refuse)(*noise())
    Twins(lambda x: x * 2 + 1).settle(noise)


def test_another_threads_compiled_call_does_not_end_replay():
    inside, done = threading.Event(), threading.Event()

    @torch.compile(backend=lambda graph, inputs: lambda *args: (inside.set(), done.wait(120), graph(*args))[-1])
    def slow(x):
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(slow, torch.ones(1))
        try:
            assert inside.wait(120)
            Twins(lambda x: x * 2 + 1).settle(noise)
        finally:
            done.set()
        assert result.result() == 2


def test_a_call_of_compiled_code_is_never_replayed():
    graphs = []
    inner = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    inner(*noise())
    fast = respool.accelerate(lambda x: inner(x) * 2)
    for _ in range(WARM_UP + 2):
        (x,) = noise()
        assert_same(fast(x), (x.sin() + 1) * 2)
    told = respool.explain(fast)
    assert told.to_dict()["replayed_calls"] == 0 and "runs eager" in str(told)
    assert len(graphs) == 1  # a recording is no cause to compile again


def choose(x):
    return x.sum() > 0, lambda x: x * 2, lambda x: x * 3, (x,)


HIGHER_ORDER = {
    "cond": lambda x: torch.cond(*choose(x)),
    "cond's operator": lambda x: torch.ops.higher_order.cond(*choose(x)),
    "while_loop": lambda x: torch.while_loop(lambda x: x.abs().sum() < 999, lambda x: (x * 2,), (x,))[0],
    "flex_attention": lambda x: flex_attention(*[x[None, None]] * 3)[0, 0],
}


class Between(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.first, self.last = (nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(2))

    def forward(self, x, refused_already):
        if refused_already:
            time.time()
        return self.last(self.step(self.first(x)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("refused_already", [False, True])
@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_a_higher_order_operator_runs_eager_between_parts_that_replay(name, refused_already):
    twins = Twins(Between(HIGHER_ORDER[name]))
    for _ in range(12):
        twins(torch.randn(16, 16), refused_already)
    told = summary(twins.fast)
    assert {each["module"]: each["mode"] for each in told["regions"]} == {
        "": "eager",
        "first": "steps",
        "last": "steps",
    }
    assert told["replayed_op_share"] > 0


def test_builtins_keep_their_hashes_by_which_the_compiler_knows_them():
    def hashes():
        return [hash(function) for function in (getattr, hasattr, setattr, delattr, torch.Tensor.data_ptr)]

    before, seen = hashes(), []
    respool.accelerate(lambda x: seen.append(hashes()) or x + 1)(*noise())
    model = respool.accelerate(torch.nn.Linear(4, 4), budget="1MB", device="cpu")
    assert seen == [before] and hashes() == before
    respool.restore(model)


def test_a_computed_name_is_guarded_once_the_interpreter_has_specialised_its_call():
    class Settings:
        scale = 2.0

    def function(x):
        return x * getattr(Settings, "".join(["sca", "le"])) + 1

    for _ in range(200):
        function(*noise())
    twins = Twins(function)
    twins.settle(noise)
    Settings.scale = 3.0
    twins.settle(noise)
