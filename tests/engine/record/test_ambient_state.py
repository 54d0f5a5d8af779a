"""Uploads, foreign kernels, capture-aware libraries, random numbers and torch's modes give eager's results."""

import contextlib
import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import respool
from tests.support.twins import WARM_UP, Twins, assert_same, summary


def layers(width=16, depth=8):
    return nn.Sequential(*[part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())])


class Sandwich(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.last, self.step = layers(), layers(), step

    def forward(self, x, *extra):
        y = self.first(x)
        return self.last(y) + self.step(y, *extra)


def assert_only_children_replay(model, reason):
    regions = {region["module"]: region for region in summary(model)["regions"]}
    replays = {name for name, region in regions.items() if region["mode"] in ("steps", "graph")}
    assert replays == {"first", "last"}, str(respool.explain(model))
    assert reason in regions[""]["reason"]
    assert regions[""]["where"]


UPLOADS = {
    "literal": lambda x, t: x * torch.tensor([float(i) for i in range(16)]).to(x.device),
    "literal on the device": lambda x, t: x * torch.tensor([0.5] * 16, device=x.device),
    "computed": lambda x, t: x * (torch.arange(16) * t).cos().to(x.device),
    "non-blocking": lambda x, t: x * (torch.arange(16) * t).to(x.device, non_blocking=True),
    "argument": lambda x, t: x * t.to(x.device),
    "list index": lambda x, t: x[:, list(range(15, -1, -1))] * t,
    "round trip": lambda x, t: (x.cpu() * t).to(x.device),
}


@pytest.mark.gpu
@pytest.mark.parametrize("upload", UPLOADS)
def test_an_upload_reads_live_host_memory(upload):
    twins = Twins(Sandwich(UPLOADS[upload]).cuda())
    make_args = lambda: (torch.randn(4, 16, device="cuda"), torch.rand(()))  # noqa: E731
    twins.settle(make_args)
    calls, results, litter = [make_args() for _ in range(8)], [], []
    for args in calls:
        results.append(twins.fast(*args))
        litter += [torch.full((size,), float("nan")) for size in (1, 16, 32, 64)]
    assert twins.replayed == 2 + len(calls)
    assert_same(results, [twins.plain(*args) for args in calls])


@pytest.mark.gpu
def test_an_upload_from_pinned_memory():
    twins = Twins(Sandwich(lambda x, t: x * (t + 1).pin_memory().to(x.device, non_blocking=True)).cuda())
    for _ in range(10):
        twins(torch.randn(4, 16, device="cuda"), torch.rand(16))
    assert_only_children_replay(twins.fast, "pinned")


def test_ctypes_writes_through_a_pointer():
    def step(x):
        y = torch.zeros_like(x)
        ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return y

    twins = Twins(Sandwich(step))
    for _ in range(10):
        twins(torch.randn(4, 16))
    assert_only_children_replay(twins.fast, "data_ptr")
    assert summary(twins.fast)["regions"][0]["where"] == f"{__file__}:{step.__code__.co_firstlineno + 2}"


def test_numpy_writes_through_a_view_made_earlier():
    buffer = torch.zeros(16)
    view = buffer.numpy()

    def forward(x):
        view[:] = 1
        y = x + buffer
        view[:] = 0
        return y + buffer

    twins = Twins(forward)
    for _ in range(8):
        twins(torch.randn(16))
    assert summary(twins.fast)["regions"][0]["mode"] == "eager"


def test_numpy_reads_what_an_op_wrote():
    buffer = torch.zeros(1)
    view = buffer.numpy()

    def forward(x):
        buffer.copy_(x[:1])
        return x * float(view[0])

    fast = respool.accelerate(forward)
    for value in [1.0] * 6 + [2.0] * 2:
        x = torch.full((4,), value)
        assert_same(fast(x), x * value)


def test_a_custom_operator_keeps_its_effects():
    calls = []

    @torch.library.custom_op("hazards::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + 1

    twins = Twins(Sandwich(lambda x: counted(x)))
    for _ in range(10):
        twins(torch.randn(4, 16))
    assert len(calls) == 20
    assert twins.replayed > 0


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_masks_take_the_path_that_eager_takes(family, device):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    twins = Twins(getattr(transformers, f"{family}Model")(config).to(device, dtype).eval())
    ones = torch.ones(2, 16, dtype=torch.long, device=device)
    padded = [(torch.arange(16, device=device) < torch.tensor([[16], [n]], device=device)).long() for n in (9, 5)]

    def given(mask):
        return lambda: dict(input_ids=torch.randint(32, (2, 16), device=device), attention_mask=mask, use_cache=False)

    for mask in (None, ones, padded[0]):
        twins.settle(given(mask), calls=6)
    for mask in (ones, padded[1], None, padded[0]):
        twins.settle(given(mask), calls=1)


@pytest.mark.gpu
def test_the_python_never_sees_a_capture():
    twins = Twins(Sandwich(lambda x: x * (3 if torch.cuda.is_current_stream_capturing() else 2)).cuda())
    twins.settle(lambda: (torch.randn(4, 16, device="cuda"),))
    assert summary(twins.fast)["regions"][0]["mode"] == "graph"


def random_history(model, device):
    """Outputs, and the state of every generator after each call."""
    torch.manual_seed(1)
    generators = [torch.Generator(device).manual_seed(2), torch.Generator().manual_seed(3)]
    history = []
    for call in range(12):
        if call in (2, 8):
            torch.manual_seed(call)
            generators[0].manual_seed(call)
        y = model(torch.randn(4, 16, device=device), *generators)
        states = [torch.get_rng_state(), *(generator.get_state() for generator in generators)]
        history.append((y, states, torch.rand(2, device=device)))
    return history


DRAWS = {
    "default": lambda x, own, cpu: torch.randn_like(x) - torch.randn_like(x),
    "dropout": lambda x, own, cpu: F.dropout(x, 0.5) + F.rrelu(x, training=True),
    "unused": lambda x, own, cpu: (torch.rand_like(x), x)[1],
    "own": lambda x, own, cpu: torch.randn(16, generator=own, device=x.device) + torch.rand_like(x),
    "cpu": lambda x, own, cpu: (torch.randn(16, generator=cpu) + torch.rand(16)).to(x.device),
    "in place": lambda x, own, cpu: torch.empty_like(x).exponential_(generator=own),
    "multinomial": lambda x, own, cpu: torch.multinomial(x.softmax(-1), 1, generator=own),
    "permutation": lambda x, own, cpu: x[torch.randperm(4, device=x.device)],
    "attention": lambda x, own, cpu: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
}


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_and_generator_states(draw, device):
    twins = Twins(Sandwich(DRAWS[draw]).to(device))
    assert_same(random_history(twins.fast, device), random_history(twins.plain, device))
    if (draw, device) == ("attention", "cuda"):  # it takes no private generator, so only a script can hold it
        assert summary(twins.fast)["replayed_op_share"] > 0.5
        return
    assert twins.replayed >= 12 - WARM_UP - 1, str(respool.explain(twins.fast))


def forked(x, own, cpu):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(16).to(x.device)


SEEDINGS = {
    "default": lambda x, own, cpu: (torch.manual_seed(5), torch.rand_like(x))[1],
    "own": lambda x, own, cpu: torch.rand(16, generator=own.manual_seed(5), device=x.device),
    "new": lambda x, own, cpu: torch.rand(16, generator=torch.Generator(x.device), device=x.device),
    "fork": forked,
}


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_seeding_inside_the_forward_is_eager(seeding, device):
    twins = Twins(Sandwich(SEEDINGS[seeding]).to(device))
    assert_same(random_history(twins.fast, device), random_history(twins.plain, device))
    assert_only_children_replay(twins.fast, "")


def test_a_new_generator_for_each_call(device):
    twins = Twins(Sandwich(lambda x, own: torch.rand(16, generator=own, device=x.device)).to(device))
    x = torch.randn(4, 16, device=device)
    for seed in range(12):
        ours, theirs = (torch.Generator(device).manual_seed(seed) for _ in range(2))
        assert_same((twins.fast(x, ours), ours.get_state()), (twins.plain(x, theirs), theirs.get_state()))
    # The allocator decides whether a generator's address comes again.
    assert twins.replayed > 0 or "changing" in summary(twins.fast)["regions"][0]["reason"]


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "autocast to half": lambda device: torch.autocast(device, torch.float16),
    "inference": lambda device: torch.inference_mode(),
    "tf32": lambda _: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
    "math attention": lambda device: sdpa_kernel(SDPBackend.MATH),
    "default dtype": lambda _: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "default device": torch.device,
    "threads": lambda _: setting(torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1),
    "denormals": lambda _: setting(lambda: False, torch.set_flush_denormal, True),
}


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0] + torch.ones(16).to(x.device) / 3


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_has_its_own_plan(mode, device):
    twins = Twins(Sandwich(attend).to(device))
    make_args = lambda: (torch.randn(32, 16, dtype=torch.float32, device=device),)  # noqa: E731
    with MODES[mode](device):
        pass  # torch tells a precision that was set back from one that was never set
    for calls in (WARM_UP + 2, 1):
        twins.settle(make_args, calls)
        with MODES[mode](device):
            twins.settle(make_args, calls)
    assert summary(twins.fast)["plans"] == 2


@pytest.mark.parametrize("mode", ["autocast", "inference", "math attention"])
def test_a_mode_that_the_forward_enters_itself(mode, device):
    def step(x):
        with MODES[mode](device):
            return attend(x @ x.t() @ x)

    Twins(Sandwich(step).to(device)).settle(lambda: (torch.randn(32, 16, device=device),), calls=6)


def test_a_weight_that_changes_between_autocast_blocks(device):
    twins = Twins(layers().to(device))
    for calls in (WARM_UP + 2, 1, 1):
        with torch.autocast(device, torch.bfloat16):
            twins.settle(lambda: (torch.randn(4, 16, device=device),), calls)
        twins.edit(lambda model: model[-2].weight.mul_(2))


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_changes_inside_an_autocast_block(device, mode, cache):
    """Eager goes on using the cast that it has cached, also outside the model."""
    twins, x = Twins(layers().to(device)), torch.randn(4, 16, device=device)
    results = {twins.fast: [], twins.plain: []}
    for model, given in results.items():
        for calls in (6, 2):
            with mode(), torch.autocast(device, torch.bfloat16, cache_enabled=cache):
                given += [(model(x), model[-2].weight.mul_(2))[0] for _ in range(calls)]
                given.append(F.linear(x, model[-2].weight))
    assert_same(*results.values())
    assert twins.replayed == 8 - WARM_UP


def test_a_forward_with_an_autocast_block_of_its_own_replays(device):
    model = layers().to(device)
    Twins(torch.autocast(device, torch.bfloat16)(lambda x: model(model(x)))).settle(
        lambda: (torch.randn(4, 16, device=device),)
    )


def test_a_forward_that_edits_a_weight_between_two_cached_casts_is_eager():
    class Editing(nn.Linear):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            x = super().forward(x)
            self.weight.neg_()
            return super().forward(x)

    twins = Twins(Editing(16, 16))
    for _ in range(WARM_UP + 2):
        twins(torch.randn(4, 16))
    assert "cached cast of a weight" in str(respool.explain(twins.fast))


def test_a_forward_that_clears_its_callers_autocast_cache_is_eager():
    twins = Twins(Sandwich(lambda x: (torch.clear_autocast_cache(), x)[1]))
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(10):
            twins(torch.randn(4, 16))
    assert_only_children_replay(twins.fast, "clears the cache")


@pytest.mark.gpu
def test_tunable_op_is_one_of_the_modes():
    twins, make_args = Twins(layers().cuda()), lambda: (torch.randn(4, 16, device="cuda"),)
    twins.settle(make_args)
    tunable = torch.cuda.tunable
    with (
        setting(tunable.tuning_is_enabled, tunable.tuning_enable, False),
        setting(tunable.is_enabled, tunable.enable, True),
    ):
        twins.settle(make_args)
    assert summary(twins.fast)["plans"] == 2


@pytest.mark.parametrize("budget", [None, "200MB"])
def test_autocast_adds_up_the_gradients_of_a_shared_weight_as_in_eager(device, budget):
    layer = nn.Linear(16, 16).to(device)
    twins = Twins(nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), layer), budget=budget)
    for _ in range(3):
        x = torch.randn(4, 16, device=device)
        for model in (twins.fast, twins.plain):
            with torch.enable_grad(), torch.autocast(device, torch.bfloat16):
                loss = model(x).float().square().sum()
            loss.backward()
        assert_same(twins.fast[0].weight.grad, twins.plain[0].weight.grad)


def test_a_forward_that_switches_gradients_off_replays_under_autocast(device):
    model = layers().to(device)
    twins = Twins(torch.no_grad()(lambda x: model(x)))
    with torch.enable_grad(), torch.autocast(device, torch.bfloat16):
        twins.settle(lambda: (torch.randn(4, 16, device=device),))


def test_gradients_are_switched_on_and_off(device):
    twins = Twins(layers().to(device))
    make_args = lambda: (torch.randn(4, 16, device=device),)  # noqa: E731
    twins.settle(make_args)
    with torch.enable_grad():
        for _ in range(4):
            args = make_args()
            for model in (twins.fast, twins.plain):
                model(*args).sum().backward()
    assert_same(*[[p.grad for p in model.parameters()] for model in (twins.fast, twins.plain)])
    assert "gradients are on" in summary(twins.fast)["regions"][0]["reason"]
    twins.settle(make_args)


def test_a_forward_that_differentiates():
    def step(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.sin().sum(), x)[0]

    twins = Twins(Sandwich(step))
    for _ in range(10):
        twins(torch.randn(4, 16))
    assert_only_children_replay(twins.fast, "grad")


def test_transforms_and_observers_see_every_op():
    twins = Twins(layers(depth=2))
    x = torch.randn(4, 16)
    twins.settle(lambda: (x,))

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(x)
        return counter.get_total_flops()

    def tangent(model):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))).tangent

    for use in (flops, tangent, lambda model: torch.vmap(model)(x), lambda model: torch.func.jacrev(model)(x)):
        for _ in range(5):
            assert_same(use(twins.fast), use(twins.plain))
    twins.settle(lambda: (x,), calls=1)


@pytest.mark.gpu
def test_the_callers_own_stream():
    twins = Twins(layers().cuda())
    twins.settle(lambda: (torch.randn(4, 16, device="cuda"),))
    results = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            x = torch.zeros(4, 16, device="cuda")
            torch.cuda._sleep(5_000_000)
            x.normal_()
            results.append((x, twins.fast(x).clone()))
    torch.cuda.synchronize()
    assert twins.replayed == 2 + len(results)
    assert_same([y for _, y in results], [twins.plain(x) for x, _ in results])


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_calls", [0, 2, 3, 5])
def test_the_callers_own_capture(earlier_calls):
    twins = Twins(layers().cuda())
    x, stream, graph = torch.randn(4, 16, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    for _ in range(earlier_calls):
        twins(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        twins.plain(x)
    with torch.cuda.graph(graph, stream=stream):
        y = twins.fast(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same(y, twins.plain(x))
        twins.settle(lambda: (torch.randn_like(x),))
