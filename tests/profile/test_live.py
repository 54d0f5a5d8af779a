"""respool.profile on running models."""

import copy
import inspect
import json
import queue
import random
import threading

import pytest
import torch
from torch import nn

import respool
from respool._reports.report import assemble
from tests.support.budgets import Block, Stack, memory, rows, share_of, stack
from tests.support.reports import assert_adds_up, findings, modules, sections
from tests.support.twins import summary


def small(device, depth=3):
    return Stack(32, depth).to(device).eval(), torch.randn(4, 32, device=device)


def warm(model, *args):
    respool.accelerate(model)
    for _ in range(4):
        model(*args)
    return model


class Repeated(Block):
    rounds = 1

    def forward(self, x):
        for _ in range(self.rounds):
            x = super().forward(x)
        return x


@pytest.mark.parametrize("accelerated", [False, True])
def test_every_microsecond_has_a_module(device, accelerated):
    model, x = small(device)
    report = respool.profile(warm(model, x) if accelerated else model, x)
    assert report.to_dict()["warnings"] == []
    assert list(sections(report)) == ["eager", "replay"]
    for section in sections(report).values():
        assert_adds_up(section)
        assert section["device_us"] > 0 and section["elapsed_us"] > 0
        assert section["unattributed_us"] == section["dropped_events"] == section["fallback_us"] == 0
        assert {"", "blocks", "blocks.0", "blocks.2.up", "blocks.2.down"} <= set(modules(section))
        assert modules(section)["blocks.1.up"]["flops"] == pytest.approx(2 * 4 * 32 * 64, rel=1e-4)
    assert sections(report)["replay"]["device_ops"] < sections(report)["eager"]["device_ops"]


def test_an_op_has_its_shapes_work_and_line(device):
    model, x = small(device, 1)
    line = inspect.getsourcelines(Block.forward)[1] + 1
    for section in sections(respool.profile(model, x)).values():
        ops = [op for op in section["operators"] if op["module"] == "blocks.0.up"]
        assert all("f32[4,32]" in op["shapes"] and op["where"].endswith(f"budgets.py:{line}") for op in ops)
        assert sum(op["bytes"] for op in ops) == pytest.approx(4 * (4 * 32 + 32 * 64 + 64 + 4 * 64), rel=1e-4)
        assert ops[0]["matmul_share"] > 0 and ops[0]["bandwidth_share"] > 0


def test_a_kernel_fused_across_modules_is_shared_and_counted_once(device):
    class Scale(nn.Module):
        def forward(self, x):
            return x * 3

    model = nn.ModuleDict({"pair": nn.Sequential(Scale(), nn.ReLU())})
    replay = sections(respool.profile(lambda x: model["pair"](x), torch.randn(64, 64, device=device)))["replay"]
    (fused,) = replay["operators"]
    assert (fused["name"], fused["module"], fused["shared_by"]) == ("fused_mul_relu", "pair", ["pair.0", "pair.1"])
    assert fused["bytes"] == 2 * 4 * 64 * 64
    for path in fused["shared_by"]:
        assert (modules(replay)[path]["device_us"], modules(replay)[path]["shared_us"]) == (0, fused["device_us"])
    assert_adds_up(replay)


def test_the_slow_layer_is_blamed_in_both_sections(device):
    model = nn.Sequential(*(Repeated(128) for _ in range(5))).to(device)
    model[3].rounds = 40
    for section in sections(respool.profile(model, torch.randn(64, 128, device=device))).values():
        assert [finding["module"] for finding in findings(section, "slow_layer")] == ["3"]


def test_a_model_that_stores_to_its_argument_is_warmed_up_until_it_has_a_plan(device):
    class Storing(nn.Linear):
        def forward(self, features):
            features["y"] = (super().forward(features["x"]) * 2).relu()

    class Encoder(nn.Sequential):
        def run(self, x):
            return self({"x": x})

    replay = sections(respool.profile(Encoder(Storing(4, 4)).to(device).run, torch.ones(2, 4, device=device)))["replay"]
    assert replay["fallback_us"] == 0 and "fused_mul_relu" in {op["name"] for op in replay["operators"]}


def test_options(device):
    model, x = small(device)
    once = sections(respool.profile(model, x))
    ((name, several),) = sections(respool.Profiler(replays=40, eager=False, depth=2).run(model, x=x)).items()
    assert (name, several["calls"]) == ("replay", 40)
    assert modules(several)["blocks.1"]["flops"] == pytest.approx(modules(once["replay"])["blocks.1"]["flops"])
    assert set(modules(several)) == {"", "blocks", "blocks.0", "blocks.1", "blocks.2"}
    assert_adds_up(several)
    assert list(sections(respool.Profiler(replays=0).run(model, x))) == ["eager"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replays": -1}, "replays must be"),
        ({"depth": 1.5}, "depth must be"),
        ({"replays": 0, "eager": False}, "nothing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        respool.Profiler(**options)


def test_bad_targets():
    with pytest.raises(TypeError, match="takes a torch.nn.Module, a pipeline or a function, not 3"):
        respool.profile(3)
    with torch.profiler.profile(acc_events=True), pytest.raises(RuntimeError, match="inside torch.profiler"):
        respool.profile(*small("cpu"))


def test_an_accelerated_model_keeps_its_plans_and_counters(device):
    model, x = small(device)
    expected = model(x)
    before = summary(warm(model, x))
    respool.profile(model, x)
    assert summary(model) == before
    assert torch.equal(model(x), expected)
    assert summary(model)["replayed_calls"] == before["replayed_calls"] + 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(8)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("shape", torch.zeros(2))
        self.calls, self.seen = 0, []

    def forward(self, x, cache, generator):
        self.calls += 1
        self.seen.append(random.random())
        self.table = getattr(self, "table", x + 1)
        self.shape.unsqueeze_(0)
        self.block.up.bias.data += 1
        cache["steps"].append(x.mul_(2))
        if "fail" in cache and self.calls > 1:
            raise KeyError("on purpose")
        return self.block(self.norm(x)) + torch.rand_like(x) + torch.rand(8, generator=generator, device=x.device)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_state_is_put_back(device, fails, inference):
    with torch.inference_mode(inference):
        model, x = Stateful().to(device), torch.randn(4, 8, device=device)
        cache, generator = {"steps": []} | ({"fail": 1} if fails else {}), torch.Generator(device)

        def state():
            tensors = [*model.state_dict().values(), x, generator.get_state(), torch.get_rng_state()]
            tensors += [torch.cuda.get_rng_state()] if device == "cuda" else []
            names = [list(vars(module)) for module in model.modules()]
            return (
                [t.tolist() for t in tensors],
                names,
                copy.deepcopy((model.calls, model.seen, cache)),
                random.getstate(),
            )

        before = state()
        if fails:
            with pytest.raises(KeyError, match="on purpose"):
                respool.profile(model, x, cache, generator)
        else:
            respool.profile(model, x, cache, generator)
        assert state() == before
    assert not torch.autograd._profiler_enabled()


def test_every_call_starts_from_the_same_state():
    model, generator, starts = Stateful(), torch.Generator(), queue.SimpleQueue()

    def note_start(module, arguments):
        x, cache, _ = arguments
        state = (module.calls, len(module.seen), len(cache["steps"]), x.tolist(), generator.get_state().tolist())
        starts.put(state)

    model.register_forward_pre_hook(note_start)
    respool.Profiler(replays=3).run(model, torch.randn(4, 8), {"steps": []}, generator)
    _, second, *later = (starts.get() for _ in range(starts.qsize()))
    assert len(later) > 10 and all(start == second for start in later)


FEATURES, JOBS, is_set_up = [], [], False


class Serving(Block):
    def forward(self, x):
        global is_set_up
        if not is_set_up:
            is_set_up = True
            JOBS.append("set up")
        return super().forward(x)


def test_the_programs_globals_are_put_back():
    model, x = nn.Sequential(Serving(8)), torch.randn(4, 8)
    model[0].register_forward_hook(lambda module, arguments, output: FEATURES.append(output))
    respool.profile(model, x)
    assert (FEATURES, JOBS, is_set_up) == ([], [], False)
    model(x)
    assert (len(FEATURES), JOBS) == (1, ["set up"])


def test_a_table_that_is_built_lazily_does_not_stop_the_replay():
    class Lazy(Block):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(8.0)
            return super().forward(x + self.table)

    model = Lazy(8)
    assert sections(respool.profile(model, torch.randn(2, 8)))["replay"]["fallback_us"] == 0
    assert model.table is None


def test_a_fallback_is_named_with_its_cost(device):
    class Counting(Block):
        calls = ""

        def forward(self, x):
            self.calls += "I"
            return super().forward(x)

    model, x = small(device)
    model.blocks[1] = Counting(32).to(device)
    respool.accelerate(model, fallback="error")
    replay = sections(respool.Profiler(replays=40).run(model, x))["replay"]
    assert {op["module"] for op in replay["operators"] if op["fallback"]} >= {"blocks.1"}
    assert not any(op["fallback"] for op in replay["operators"] if op["module"].startswith(("blocks.0", "blocks.2")))
    assert findings(replay, "fallback")[0]["text"].startswith("blocks.1 runs eager: it changes self.calls")
    assert replay["fallback_us"] > 0 and replay["unattributed_us"] == 0


def test_a_module_that_replays_in_two_places_is_counted_in_each(device):
    block, x = Block(32).to(device), torch.randn(4, 32, device=device)

    def twice(x):
        for name in ("first", "second", "second"):
            with respool.signpost(name):
                x = block(x)
        return x

    respool.accelerate(block)
    replay = sections(respool.profile(twice, x))["replay"]
    assert modules(replay)["second"]["flops"] == pytest.approx(2 * modules(replay)["first"]["flops"])
    assert replay["fallback_us"] == 0


def test_a_function_names_its_models():
    encoder, decoder = Block(8), Block(8)
    for target in (lambda x: decoder(encoder(x)), respool.accelerate(lambda x: decoder(encoder(x)))):
        for section in sections(respool.profile(target, torch.randn(2, 8))).values():
            assert {"encoder.up", "decoder.down"} <= set(modules(section))
            assert section["fallback_us"] == 0


def test_a_module_in_a_plain_list_has_a_row():
    class Holder(Block):
        def forward(self, x):
            return self.extras[0](super().forward(x))

    model = Holder(8)
    model.extras = [nn.Linear(8, 8)]
    for section in sections(respool.profile(model.forward, torch.randn(2, 8))).values():
        assert {"up", "down", "extras.0"} <= set(modules(section))


def test_generate_with_its_cache(device):
    from benchmarks import zoo

    model, _ = zoo.build("llama", device, small=True)
    prompt = torch.tensor([[1, 2, 3]], device=device)
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    for section in sections(respool.profile(model.generate, prompt, **options)).values():
        assert modules(section)["lm_head"]["flops"] == pytest.approx(2 * 2 * 256 * 2000, rel=1e-4)
        assert section["unattributed_us"] == 0
    assert torch.equal(model.generate(prompt, **options), expected)


def test_profiling_keeps_eagers_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    eager = sections(respool.profile(layer, torch.randn(1, 4, 16)))["eager"]
    assert [op["name"] for op in eager["operators"]] == ["aten::_transformer_encoder_layer_fwd"]


def test_streaming_has_rows_of_its_own(device):
    model, x = stack(device), rows(device)
    expected = model(x)
    respool.accelerate(model, budget=share_of(model, 0.5, device), device=device)
    for section in sections(respool.Profiler(replays=2).run(model, x)).values():
        assert_adds_up(section)
        assert section["unattributed_us"] == section["fallback_us"] == 0
        if device == "cuda":  # where uploads may keep ahead of a slow host, so that nothing stalls
            assert modules(section)["(uploads)"]["device_us"] == pytest.approx(section["upload_us"])
        assert section["upload_us" if device == "cuda" else "stall_us"] > 0
    assert torch.equal(model(x), expected)
    assert memory(model)["streamed_bytes"] > 0


def test_torchs_profiler_works_before_and_after(device):
    model, x = small(device)

    def seen():
        with torch.profiler.profile(acc_events=True) as profiler:
            model(x).cpu()
        events = profiler.events()
        return (
            sum(event.device_type.name.lower() == device for event in events),
            sum(len(event.kernels) for event in events),
            {event.name for event in events} & {"cudaLaunchKernel", "cudaStreamSynchronize"},
        )

    model(x)
    before = seen()
    respool.profile(model, x)
    assert seen() == before and before[0] > 0


def test_other_threads_stay_out_of_it():
    model, x = small("cpu")
    expected = sections(respool.profile(model, x))["eager"]["device_ops"]
    stop = threading.Event()

    def work():
        while not stop.wait(1e-4):
            with respool.signpost("elsewhere"):
                torch.ones(4).sum()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        eager = sections(respool.profile(model, x))["eager"]
    finally:
        stop.set()
        thread.join()
    assert eager["device_ops"] == expected and "elsewhere" not in modules(eager)


def test_dropped_events_are_reported(device, tmp_path):
    index = respool.Profiler(replays=0).capture(tmp_path, *small(device))
    trace = json.loads((tmp_path / "eager.json").read_text())
    timed = [
        event for event in trace["traceEvents"] if event.get("cat") == ("kernel" if device == "cuda" else "cpu_op")
    ]
    for event in sorted(timed, key=lambda event: event["ts"])[-2:]:
        trace["traceEvents"].remove(event)
    (tmp_path / "eager.json").write_text(json.dumps(trace))
    report = assemble(index)
    assert sections(report)["eager"]["dropped_events"] == 2
    assert "dropped 2 events" in str(report)


@pytest.mark.gpu
def test_a_graphs_own_kernels_are_shown(tmp_path):
    model, x = small("cuda", 8)
    index = respool.Profiler(replays=2).capture(tmp_path, model, x)
    assert "steps" in json.loads(index.read_text())["sections"][1]
    report = assemble(index)
    assert report.to_dict()["warnings"] == []
    assert all(modules(sections(report)["replay"])[f"blocks.{index}.up"]["device_us"] > 0 for index in range(8))
