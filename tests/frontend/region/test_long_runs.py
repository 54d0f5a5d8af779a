"""A long-lived process: endless shapes, threads and the life of memory."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import respool
from respool._model.entries import entry_of
from tests.support.twins import WARM_UP, Twins, assert_same, summary

MOST_PLANS = 8


def layers(width=16, depth=8):
    return nn.Sequential(*[part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())])


def device_bytes(device):
    gc.collect()
    if device == "cpu":
        return 0, 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.parametrize("repeats", [1, 5])
def test_two_hundred_shapes(repeats, device):
    twins = Twins(nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(device))
    for rows in range(1, 201):
        for _ in range(repeats):
            twins(torch.randn(rows, 8, device=device))
    account = summary(twins.fast)
    assert account["plans"] <= MOST_PLANS + 2
    assert account["replayed_calls"] >= 200 * repeats - 12


def test_a_common_shape_replays_between_rare_ones(device):
    twins = Twins(layers(depth=2).to(device))
    common = lambda: (torch.randn(1, 16, device=device),)  # noqa: E731
    twins.settle(common)
    for rows in range(2, 202):
        twins(torch.randn(rows, 16, device=device))
        if rows % 20 == 0:
            twins.settle(common, calls=1)


def test_a_region_that_gave_up_tries_again():
    twins = Twins(layers(depth=2))
    for rows in range(1, 9):
        twins(torch.randn(rows, 16))
    twins.settle(lambda: (torch.randn(1, 16),), calls=40)


def test_a_few_shapes_in_turn_all_replay(device):
    twins = Twins(layers().to(device))
    for _ in range(WARM_UP + 2):
        for rows in (1, 2, 3, 4):
            twins(torch.randn(rows, 16, device=device))
    assert twins.replayed >= 4 * 2
    assert summary(twins.fast)["plans"] == 4


def call_from_threads(twins, device, *, own_streams=False, calls=6):
    """Four threads call the model while a fifth allocates."""
    inputs = torch.randn(4, calls, 4, 16, device=device)
    expected = [[twins.plain(x) for x in row] for row in inputs]
    start, done = threading.Barrier(5, timeout=30), threading.Event()
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def call(row):
        if own_streams:
            torch.cuda.set_stream(torch.cuda.Stream())
        start.wait()
        with torch.no_grad():
            return [twins.fast(x) for x in row]

    def allocate():
        start.wait()
        while not done.wait(0.0002):
            kept = [torch.full((size,), 7.0, device=device) for size in (64, 256, 1 << 19)]
            assert all((tensor == 7).all().item() for tensor in kept)

    wait()
    with ThreadPoolExecutor(5) as pool:
        allocating = pool.submit(allocate)
        try:
            actual = list(pool.map(call, inputs))
        finally:
            done.set()
        allocating.result()
    wait()
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("where", "own_streams"),
    [
        ("cpu", False),
        pytest.param("cuda", False, marks=pytest.mark.gpu),
        pytest.param("cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_four_threads_share_a_plan(where, own_streams):
    twins = Twins(layers().to(where))
    twins.settle(lambda: (torch.randn(4, 16, device=where),))
    call_from_threads(twins, where, own_streams=own_streams)
    assert twins.replayed == 2 + 4 * 6


def test_four_threads_warm_up_together(device):
    twins = Twins(layers().to(device))
    call_from_threads(twins, device)
    twins.settle(lambda: (torch.randn(4, 16, device=device),))


def test_each_thread_sees_its_own_locals_and_modes():
    local = threading.local()
    twins = Twins(lambda x: (x @ x) * getattr(local, "scale", 1.0))

    def work(scale, autocast):
        local.scale = scale
        with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
            twins.settle(lambda: (torch.randn(4, 4),))

    for scale, autocast in [(2.0, False), (3.0, False), (3.0, True)]:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work, scale, autocast).result()


def test_a_forward_that_works_on_another_thread():
    def forward(x):
        y = x + 1
        worker = threading.Thread(target=y.mul_, args=(2,))
        worker.start()
        worker.join()
        return y

    twins = Twins(forward)
    for _ in range(8):
        twins(torch.randn(4))
    assert summary(twins.fast)["regions"][0]["mode"] == "eager"


def use_and_drop(device):
    """Returns weak references to a model that has replayed, and to what it was given and gave."""
    model = respool.accelerate(layers(64).to(device))
    for _ in range(WARM_UP + 2):
        x = torch.randn(4, 64, device=device)
        y = model(x)
    assert summary(model)["replayed_calls"] == 2
    tensors = [x, y, model[0].weight]
    return [weakref.ref(part) for part in [model, *tensors, *(tensor.untyped_storage() for tensor in tensors)]]


def test_twenty_models_leave_nothing_behind(device):
    use_and_drop(device)  # libraries keep a workspace for each stream
    before = device_bytes(device)
    references = [reference for _ in range(20) for reference in use_and_drop(device)]
    after = device_bytes(device)
    assert [reference() for reference in references] == [None] * len(references)
    assert after[0] <= before[0]
    assert after[1] <= before[1] + (4 << 20)


def test_a_model_is_freed_without_a_collection():
    gc.disable()
    try:
        assert [reference() is None for reference in use_and_drop("cpu")] == [True] * 7
    finally:
        gc.enable()


def test_a_plan_keeps_no_argument_output_or_old_weight_alive(device):
    model = respool.accelerate(layers().to(device))
    for _ in range(WARM_UP + 2):
        x = torch.randn(4, 16, device=device)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, model(x))]
        del x
        assert [storage() is None for storage in storages] == [True, True]
    assert summary(model)["replayed_calls"] == 2
    old = weakref.ref(model[0].weight.untyped_storage())
    model.half()
    assert old() is None


def hooked(model):
    model[0].register_forward_hook(lambda module, args, y: y * len(model))
    return respool.accelerate(model)


def patched(model):
    original = model.forward
    model.forward = lambda x: original(x) * 2
    return respool.accelerate(model)


def with_local_class(model):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * model[0].bias

    return respool.accelerate(model.append(Scaled()))


def with_wrapped_method(model):
    model.forward = respool.accelerate(model.forward)
    return model


@pytest.mark.parametrize(
    "wrap", [hooked, patched, with_local_class, with_wrapped_method, lambda m: respool.accelerate(lambda x: m(x))]
)
def test_a_model_in_a_reference_cycle_is_collected(wrap):
    model = layers(depth=1)
    weight = weakref.ref(model[0].weight)
    fast = wrap(model)
    for _ in range(WARM_UP + 2):
        fast(torch.randn(4, 16))
    assert summary(fast.forward if wrap is with_wrapped_method else fast)["replayed_calls"] == 2
    del model, fast
    gc.collect()
    assert weight() is None


def test_a_model_whose_result_class_and_argument_refer_to_it_is_collected():
    class Returning(nn.Linear):
        def forward(self, x, callback):
            return result(callback(super().forward(x)))

    model = Returning(4, 4)
    result = type("Result", (), {"owner": model, "__init__": lambda self, y: setattr(self, "y", y)})
    callback = lambda y, owner=model: y * owner.bias  # noqa: E731
    weight = weakref.ref(respool.accelerate(model).weight)
    for _ in range(WARM_UP + 2):
        model(torch.randn(4), callback)
    assert summary(model)["replayed_calls"] == 2
    model = result = callback = None
    gc.collect()
    assert weight() is None


@pytest.mark.gpu
def test_restore_gives_the_memory_of_graphs_back():
    use_and_drop("cuda")
    model = layers(256).cuda()
    x = torch.randn(1024, 256, device="cuda")
    model(x)
    before = device_bytes("cuda")
    respool.accelerate(model)
    for _ in range(WARM_UP + 2):
        model(x)
    assert summary(model)["replayed_calls"] == 2
    respool.restore(model)
    after = device_bytes("cuda")
    assert after[0] <= before[0]
    assert after[1] <= before[1] + (2 << 20)


def test_a_submodule_that_long_ago_gave_up_is_explained_and_tries_again():
    class Counting(nn.Linear):
        counts, calls = True, ""

        def forward(self, x):
            if self.counts:
                self.calls += "I"
            return super().forward(x).relu()

    class Outer(nn.Sequential):
        calls = ""

        def forward(self, x):
            self.calls += "I"
            return super().forward(x)

    twins = Twins(Outer(Counting(4, 4)))
    modes = lambda: {region["module"]: region["mode"] for region in summary(twins.fast)["regions"]}  # noqa: E731
    for _ in range(100):
        twins(torch.randn(4))
    assert vars(twins.fast[0]).keys() == vars(twins.plain[0]).keys()
    assert modes() == {"": "eager", "0": "eager"}
    twins.edit(lambda model: setattr(model[0], "counts", False))
    for _ in range(90):
        twins(torch.randn(4))
    assert modes() == {"": "eager", "0": "steps"}
    assert len(twins.fast[0].calls) == 100


LOG = set()
COUNT = ""


def count_in_a_global(module):
    global COUNT
    COUNT += "I"


EFFECTS = {
    "attribute": lambda module: setattr(module, "calls", module.calls + 1),
    "nested set": lambda module: module.notes["rows"][0].add(len(module.notes["rows"][0])),
    "class": lambda module: setattr(type(module), "calls", type(module).calls + 1),
    "global set": lambda module: LOG.add(len(LOG)),
    "global": count_in_a_global,
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_retry_records_nothing_until_the_effect_has_stopped(effect):
    class Affecting(nn.Linear):
        calls, active = 0, True

        def forward(self, x):
            if self.active:
                EFFECTS[effect](self)
            return super().forward(x).relu()

    model = Affecting(4, 4)
    model.notes = {"rows": [set()]}
    respool.accelerate(model)
    x = torch.randn(4)
    for _ in range(10):
        model(x)
    recordings, reason = (entry_of(model).describe()[name] for name in ("recordings", "reason"))
    for _ in range(200):
        model(x)
    assert "it changes" in reason
    assert [entry_of(model).describe()[name] for name in ("recordings", "reason")] == [recordings, reason]
    model.active = False
    for _ in range(512):
        model(x)
    assert entry_of(model).describe()["last_replayed"]


def test_a_retry_finds_that_the_changed_object_is_gone():
    class Noting(nn.Linear):
        def forward(self, x):
            for rows in self.notes:
                rows.append(0)
            return super().forward(x).relu()

    model = Noting(4, 4)
    model.notes = [[]]
    twins = Twins(model)
    for _ in range(10):
        twins(torch.randn(4))
    twins.edit(lambda model: model.notes.clear())
    twins.settle(lambda: (torch.randn(4),), calls=32)


def test_a_retry_records_no_shape_that_comes_only_once():
    twins = Twins(nn.Linear(4, 4))
    for rows in range(1, 11):
        twins(torch.randn(rows, 4))
    recordings = entry_of(twins.fast).describe()["recordings"]
    for rows in range(11, 61):
        twins(torch.randn(rows, 4))
    assert entry_of(twins.fast).describe()["recordings"] == recordings
    twins.settle(lambda: (torch.randn(100, 4),), calls=128)
