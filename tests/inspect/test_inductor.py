"""inspect_compile and profile with the real Inductor. They are one file so that they share one cache of C++ kernels."""

import gc
import json
import logging
import os
import shutil
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.scheduler import Scheduler

import respool
from respool._cli.main import main
from respool._inspect import facts
from tests.support.reports import assert_adds_up, modules, sections

# Without vector instructions Inductor builds no trial programs, and a kernel compiles several times as fast.
QUICK = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}

pytestmark = pytest.mark.filterwarnings("error:respool:RuntimeWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(8, 8, bias=False), nn.ReLU()

    def forward(self, x):
        hidden = self.fc(x)
        return self.act(hidden) * 2


class Layer(Block):
    def __call__(self, *args):  # as transformers' layers have; Dynamo then traces nn.Module's own
        return super().__call__(*args)


class Lookalike(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.gate = nn.Linear(8, 8, bias=False), nn.ReLU()

    def forward(self, x):
        inner = self.dense(x)
        return self.gate(inner) * 2


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x)
        return x


def square(x):
    return x @ x


def cube(x):
    return x @ x @ x


def broken(x):
    x = x @ x
    torch._dynamo.graph_break()
    return x @ x @ x


def line_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def forget_graphs():
    for name in ("fxgraph", "aotautograd"):
        shutil.rmtree(os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], name), ignore_errors=True)


def inspected(folder, model, *args, **options):
    torch.compiler.reset()
    with respool.inspect_compile(folder, **options) as found:
        torch.compile(model)(*args)
    return found


def launches(graph):
    return [(kernel.kind == "extern", kernel.modules) for kernel in graph.kernels]


def in_threads(*bodies):
    errors = []

    def run(body):
        try:
            with config.patch(QUICK):
                body()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[body], name=f"worker{i}") for i, body in enumerate(bodies)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, config.patch(QUICK):
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder := tmp_path_factory.mktemp("inductor")))
        yield folder


@pytest.fixture(autouse=True)
def _cold(cache):
    forget_graphs()
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(8, 8)


STACK = [
    (True, ["layers.0.fc"]),
    (False, ["layers.0.act", "layers.0"]),
    (True, ["layers.1.fc"]),
    (False, ["layers.1.act", "layers.1"]),
]


def test_a_graph_has_its_code_kernels_buffers_and_guards(tmp_path, device, x):
    found = inspected(tmp_path, Stack().to(device), x.to(device))
    [graph] = found.graphs
    assert (graph.function, graph.module_type, graph.where) == ("forward", "Stack", line_of(Stack.forward))
    assert (graph.kind, graph.cache, graph.cache_hit, graph.provenance) == ("inference", "miss", False, "lowering")
    assert launches(graph) == STACK
    fused = graph.kernels[1]
    assert [op.target for op in fused.ops] == ["aten.relu.default", "aten.mul.Tensor"]
    assert fused.where == [line_of(Block.forward, 2)]
    assert fused.source.startswith(f"{fused.name} = async_compile") and fused.source.endswith(")")
    assert all(kernel.name in graph.source.split("\n")[kernel.line - 1] for kernel in graph.kernels)
    assert {(b.dtype, b.shape, b.bytes) for b in graph.buffers} == {("float32", (8, 8), 256)}
    assert sorted(b.kind for b in graph.buffers) == ["input"] * 3 + ["output"] + ["temporary"] * 3
    assert any(guard.startswith("TENSOR_MATCH") and "L['x']" in guard for guard in graph.guards)
    assert "aten.relu" in graph.post_grad and "linear" in graph.dynamo_graph and graph.seconds > 0
    assert (graph.folder / "inductor_output.py").read_text() == graph.source

    events = [json.loads(line) for line in (tmp_path / "timeline.jsonl").read_text().splitlines()]
    assert {event["format_version"] for event in events} == {1}
    assert [event["start_us"] for event in events] == sorted(event["start_us"] for event in events)
    assert {"dynamo", "inductor_compile"} <= {event["name"] for event in events if event["duration_us"] > 0}
    written = {str(path.relative_to(tmp_path)) for path in (tmp_path / "graphs").rglob("*.*")}
    assert {file for event in events for file in event["files"]} == written


def test_cold_and_warm_caches_give_the_same_graphs(tmp_path, device, x):
    model, x = Stack().to(device), x.to(device)
    [cold], [warm] = (inspected(tmp_path / name, model, x).graphs for name in ("cold", "warm"))
    assert (cold.cache_hit, warm.cache_hit, warm.provenance, warm.notes) == (False, True, "saved", [])
    for name in ("function", "where", "source", "post_grad", "dynamo_graph", "kernels", "buffers", "fusions"):
        assert getattr(cold, name) == getattr(warm, name), name


def test_inspection_changes_neither_results_nor_code_and_a_bare_hit_says_what_it_lacks(tmp_path, cache, device, x):
    model, x = Stack().to(device), x.to(device)
    for record in cache.glob("*/*.respool*"):
        record.unlink()
    expected = torch.compile(model)(x)
    [bare] = inspected(tmp_path / "bare", model, x).graphs
    assert bare.cache_hit and "carries no provenance" in bare.notes[0]
    assert "carries no provenance" in (tmp_path / "bare" / "index.html").read_text()
    assert launches(bare)[::2] == STACK[::2]
    assert bare.kernels[1].modules == ([] if device == "cpu" else STACK[1][1])

    forget_graphs()
    torch.compiler.reset()
    with respool.inspect_compile(tmp_path / "fresh") as found:
        assert torch.equal(torch.compile(model)(x), expected)
    # The first line counts the process's graphs.
    assert found.graphs[0].source.split("\n")[1:] == bare.source.split("\n")[1:]


def test_two_forwards_of_one_name_keep_their_own_modules_even_if_they_share_a_cache_entry(tmp_path, x):
    with respool.inspect_compile(tmp_path) as found:
        torch.compile(Block())(x)
        torch.compile(Lookalike())(x)
    first, second = found.graphs
    assert (first.function, second.function, second.cache_hit) == ("forward", "forward", True)
    assert (first.where, second.where) == (line_of(Block.forward), line_of(Lookalike.forward))
    assert launches(first) == [(True, ["fc"]), (False, ["act", ""])]
    assert launches(second) == [(True, ["dense"]), (False, ["gate", ""])]
    assert second.kernels[0].where == [line_of(Lookalike.forward, 1)]
    assert first.folder != second.folder


def test_a_graph_break_and_a_recompile_have_their_reasons(tmp_path, x):
    compiled = torch.compile(broken, dynamic=False)
    with respool.inspect_compile(tmp_path) as found:
        compiled(x)
        compiled(torch.randn(4, 4))
        compiled(torch.randn(2, 2))
    assert [(g.function, g.resumed, len(g.kernels)) for g in found.graphs] == [
        ("broken", False, 1),
        ("broken", True, 2),
    ] * 3
    first, resumed, again, _, third, _ = found.graphs
    [cause] = first.graph_breaks
    assert cause.where == resumed.where == line_of(broken, 2) and "graph_break()" in cause.reason
    assert not first.recompile_reasons and not resumed.graph_breaks
    assert "size mismatch" in again.recompile_reasons[0]
    assert ["size mismatch" in reason for reason in third.recompile_reasons] == [True, True]
    assert "graph break at test_inductor.py" in str(found) and "recompiled, since" in str(found)


def test_a_backward_graph_joins_its_forward_although_others_came_between(tmp_path, device, x):
    model, x = Block().to(device), x.to(device)
    found = {}
    for cache in ("cold", "warm"):
        torch.compiler.reset()
        with torch.enable_grad(), respool.inspect_compile(tmp_path / cache) as found[cache]:
            loss = torch.compile(model)(x).sum()
            torch.compile(square)(x)
            loss.backward()
    forward, other, backward = found["cold"].graphs
    assert [(g.function, g.kind) for g in (forward, other, backward)] == [
        ("forward", "forward"), ("square", "inference"), ("forward", "backward"),
    ]  # fmt: skip
    assert backward.compile_id == forward.compile_id and backward.folder.parent == forward.folder
    assert launches(backward)[-1] == (True, ["fc"]) and "act" in backward.kernels[0].modules
    assert 0 < backward.seconds != forward.seconds
    warm = {graph.kind: graph for graph in found["warm"].graphs}
    for graph in found["cold"].graphs:
        assert warm[graph.kind].cache_hit
        assert (warm[graph.kind].source, warm[graph.kind].kernels) == (graph.source, graph.kernels)


def test_fusion_decisions_and_symbolic_sizes(tmp_path):
    def spread(x):
        return x.sum(0), x.amax(0), x.sum(1)

    with respool.inspect_compile(tmp_path) as found:
        torch.compile(spread, dynamic=True)(torch.randn(40, 24))
    [graph] = found.graphs
    assert {(d.first, d.second) for d in graph.fusions if d.fused} == {("op0", "op1")}
    assert [{d.first, d.second} for d in graph.fusions if not d.fused and d.reason] == [{"op0_op1", "op2"}]
    assert graph.buffers[0].bytes == 40 * 24 * 4 and all(isinstance(size, str) for size in graph.buffers[0].shape)


def test_graphs_that_autotuning_compiles_on_the_side_are_not_taken_for_the_real_one(tmp_path, x, monkeypatch):
    codegen = GraphLowering.codegen

    def tuning(graph):
        monkeypatch.undo()
        side = GraphLowering(
            torch.fx.experimental.proxy_tensor.make_fx(lambda a: (a,))(*graph.example_inputs[:1]),
            graph.example_inputs[:1],
        )
        with torch._inductor.virtualized.V.set_graph_handler(side):
            side.run(*graph.example_inputs[:1])
            side.compile_to_module()
        return codegen(graph)

    monkeypatch.setattr(GraphLowering, "codegen", tuning)
    [graph] = inspected(tmp_path, Stack(), x).graphs
    assert (tmp_path / "trace.log").read_text().count('{"inductor_output_code"') == 2
    assert launches(graph) == STACK


def test_nested_inspections_and_ids_that_start_again(tmp_path, x):
    with respool.inspect_compile(tmp_path / "outer") as outer:
        torch.compile(square)(x)
        assert len(outer.graphs) == 1
        inner = inspected(tmp_path / "inner", cube, x)
        torch.compile(Block())(x)
    assert [(g.function, len(g.kernels)) for g in outer.graphs] == [("square", 1), ("cube", 2), ("forward", 2)]
    assert outer.graphs[0].compile_id == outer.graphs[1].compile_id
    assert [(g.where, g.source) for g in inner.graphs] == [(line_of(cube), outer.graphs[1].source)]
    assert outer.graphs[2].provenance == "lowering"


def test_threads_are_followed_and_kept_apart(tmp_path, x):
    own, both_inside = {}, threading.Barrier(2, timeout=120)

    def worker(function):
        with respool.inspect_compile(tmp_path / function.__name__) as own[function]:
            both_inside.wait()
            torch.compile(function)(x)
            both_inside.wait()

    with respool.inspect_compile(tmp_path / "all") as found:
        in_threads(lambda: worker(square), lambda: worker(cube))
        in_threads(lambda: torch.compile(Block())(x))
    seen = {(g.function, g.thread, len(g.kernels)) for g in found.graphs}
    assert seen >= {("square", "worker0", 1), ("cube", "worker1", 2)} and len(found.graphs) == 3
    assert found.graphs[2].kernels[0].modules == ["fc"]
    for function, inspection in own.items():
        assert [graph.where for graph in inspection.graphs] == [line_of(function)]


def test_a_failing_compile_raises_its_own_error_and_is_reported(tmp_path, x, monkeypatch):
    def refuse(*args):
        raise ValueError("no schedule today")

    with pytest.raises(Exception, match="no schedule today"), respool.inspect_compile(tmp_path) as found:
        torch.compile(square)(x)
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(broken, fullgraph=True)(x)
        monkeypatch.setattr(Scheduler, "codegen", refuse)
        torch.compile(cube)(x)
    good, bad = found.graphs
    assert (good.error, bad.function, bad.source) == ("", "cube", "")
    assert "no schedule today" in bad.error and "aten.mm" in bad.post_grad
    assert [frame.function for frame in found.frames if frame.error] == ["broken", "cube"]
    assert "no schedule today" in (tmp_path / "index.html").read_text()


def test_another_back_end_gives_dynamos_graph(tmp_path, x):
    with respool.inspect_compile(tmp_path) as found:
        torch.compile(nn.Sequential(Block()), backend="eager")(x)
    [graph] = found.graphs
    assert (graph.kind, graph.function, graph.module_type, graph.kernels) == ("dynamo", "forward", "Sequential", [])
    assert "relu" in graph.dynamo_graph


def hooked_state():
    logger = logging.getLogger("torch.__trace")
    classes = (OutputGraph, GraphLowering, Scheduler, torch._inductor.scheduler.WhyNoFuse, CompiledFxGraph,
               torch._inductor.codegen.wrapper.PythonWrapperCodegen, torch._inductor.scheduler.fusion_log)  # fmt: skip
    functions = [
        {name: value for name, value in vars(owner).items() if callable(value)} for owner in (*classes, logger)
    ]
    ours = [handler for handler in logger.handlers if type(handler).__module__.startswith("respool")]
    return functions, ours, compile_fx.trace_structured, torch._dynamo.eval_frame._callback_from_stance


@pytest.mark.parametrize("keep", [False, True])
def test_no_hook_is_left_and_a_lowering_lives_only_on_request(tmp_path, x, monkeypatch, keep):
    lowerings, run = [], GraphLowering.run
    monkeypatch.setattr(
        GraphLowering, "run", lambda graph, *args: lowerings.append(weakref.ref(graph)) or run(graph, *args)
    )
    before = hooked_state()
    cold, warm = (inspected(tmp_path / name, cube, x, keep_lowerings=keep) for name in ("cold", "warm"))
    assert hooked_state() == before
    torch.compiler.reset()
    gc.collect()
    [lowering] = lowerings
    assert (lowering() is not None) == keep
    assert cold.graphs[0].lowering is lowering() and warm.graphs[0].lowering is None


def test_a_failure_of_the_inspection_is_only_a_warning(tmp_path, x, monkeypatch):
    monkeypatch.setattr(facts, "buffers", lambda graph: 1 / 0)
    warns = pytest.warns(RuntimeWarning, match="is incomplete: ZeroDivisionError")
    with warns, respool.inspect_compile(tmp_path) as found, warnings.catch_warnings():
        warnings.filterwarnings("error", "respool")
        result = torch.compile(square)(x)
    assert torch.equal(result, x @ x)
    assert [kernel.name for kernel in found.graphs[0].kernels] == ["extern_kernels.mm"]
    assert "ZeroDivisionError" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("others", [[], [logging.NullHandler()]])
def test_records_that_we_do_not_read_are_made_only_for_other_handlers(tmp_path, x, monkeypatch, others):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", list(others))
    assert inspected(tmp_path, square, x).graphs[0].kernels[0].where == [line_of(square, 1)]
    log = (tmp_path / "trace.log").read_text()
    assert ("describe_tensor" in log, "after_pre_grad_graph" in log) == (bool(others), bool(others))


def test_silenced_logging_hides_nothing(tmp_path, x, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
    logging.disable()
    try:
        assert len(inspected(tmp_path, square, x).graphs) == 1
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("level", [0, 1])
def test_report_reads_what_torch_trace_writes(tmp_path, x, capsys, monkeypatch, level):
    internal = torch._logging._internal
    handler = internal.LazyTraceHandler(str(tmp_path / "logs"))
    handler.setFormatter(internal.TorchLogsFormatter(trace=True))
    monkeypatch.setattr(internal.trace_log, "handlers", [handler])
    monkeypatch.setattr(torch._logging.structured, "INTERN_TABLE", {})
    with config.patch({"trace.provenance_tracking_level": level}):
        torch.compile(Block())(x)
    handler.close()

    assert main(["report", str(tmp_path / "logs"), "--folder", str(tmp_path / "out")]) == 0
    assert "made 1 graph" in capsys.readouterr().out
    report = json.loads((tmp_path / "out" / "compile.json").read_text())
    assert report["frames"][0]["where"] == line_of(Block.forward)
    lines = [kernel["where"] for kernel in report["graphs"][0]["kernels"]]
    assert lines == [[line_of(Block.forward, 1)], [line_of(Block.forward, 2)] * level]


def steps(section):
    rows = [row for row in section["operators"] if "code" in row]
    return {row["module"]: sorted(row["shared_by"]) for row in rows}


STEPS = {
    "layers.0.fc": [], "layers.0": ["layers.0", "layers.0.act"],
    "layers.1.fc": [], "layers.1": ["layers.1", "layers.1.act"],
}  # fmt: skip


def whole(model):
    return torch.compile(model)


def in_place(model):
    model.compile()
    return model


def by_layer(model):
    for layer in model.layers:
        layer.compile()
    return model


def by_forward(model):
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward)
    return model


def as_function(model):
    return torch.compile(lambda x: model(x))


@pytest.mark.parametrize("compiled", [whole, in_place, by_layer, by_forward, as_function])
def test_a_profile_gives_each_kernel_to_its_modules(device, x, compiled):
    before = hooked_state()
    counters.clear()
    both = sections(respool.profile(compiled(Stack().to(device)), x.to(device)))
    assert steps(both["replay"]) == STEPS and steps(both["eager"]) == {}
    assert both["replay"]["unattributed_us"] == 0
    assert modules(both["eager"]).keys() == modules(both["replay"]).keys()
    assert_adds_up(both["replay"])
    for row in both["replay"]["operators"]:
        path, _, line = row["code"].rpartition(":")
        with open(path) as file:
            assert row["name"].replace("aten::", "extern_kernels.") in file.readlines()[int(line) - 1]
        assert row["where"].startswith(__file__) and row["bytes"] > 0
    assert hooked_state() == before and not counters["graph_break"]


def test_a_profile_of_a_warm_model_compiles_nothing_and_says_what_has_no_provenance(cache, x):
    for record in cache.glob("*/*.respool*"):
        record.unlink()
    model = torch.compile(Stack())
    expected = model(x)
    frames = counters["frames"]["total"]
    report = respool.profile(model, x).to_dict()
    assert torch.equal(model(x), expected) and counters["frames"]["total"] == frames
    assert steps(report["sections"]["replay"]) == {"layers.0.fc": [], "layers.1.fc": [], None: []}
    assert report["sections"]["replay"]["unattributed_us"] > 0
    assert any("2 of Inductor's 4 launches have no provenance" in warning for warning in report["warnings"])


def test_branches_and_ops_of_several_results_keep_their_own_modules(tmp_path, x):
    class Factor(nn.Module):
        def forward(self, x):
            return torch.linalg.qr(x)[0]

    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.yes, self.no = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
            self.parts = nn.ModuleDict({"a-block": Block(), "qr": Factor()})

        def forward(self, x, flag):
            x = torch.cond(flag, lambda x: self.yes(x), lambda x: self.no(x), (x,))
            return self.parts["qr"](self.parts["a-block"](x))

    model = torch.compile(Branching())
    with respool.inspect_compile(tmp_path) as found:
        replay = sections(respool.profile(model, x, torch.tensor(False)))["replay"]
    externs = [names for is_extern, names in launches(found.graphs[0]) if is_extern]
    assert sorted(externs) == [["no"], ["parts.a-block.fc"], ["parts.qr"], ["yes"]]
    assert [op.target for op in found.graphs[0].kernels[-1].ops] == ["aten.linalg_qr.default"]
    assert steps(replay).keys() >= {"no", "parts.a-block.fc", "parts.qr"} and "yes" not in steps(replay)


def test_a_profile_puts_back_what_generated_kernels_write(x):
    def count(x, total):
        total.add_(1)
        return x @ x

    total = torch.zeros(8)
    replay = sections(respool.profile(torch.compile(count), x, total))["replay"]
    assert any(row["name"].startswith("cpp_fused_add") for row in replay["operators"])
    assert not total.any()


def test_diff_sets_torch_compile_beside_respool(tmp_path, x, capsys):
    model = Stack()
    respool.profile(torch.compile(model), x).save(tmp_path / "compiled.json")
    respool.profile(model, x).save(tmp_path / "respool.json")
    assert (
        main(["diff", "--min-percentage", "0", *(str(tmp_path / name) for name in ("compiled.json", "respool.json"))])
        == 0
    )
    replay = capsys.readouterr().out.split("(all of replay)")[1]
    rows = {line.split()[0]: line for line in replay.splitlines() if line.strip()}
    assert "_orig_mod" not in replay and all(rows[name].endswith("%") for name in ("layers.0", "layers.1"))
    assert main(["report", str(tmp_path / "compiled.json"), "--json", str(tmp_path / "again.json")]) == 0
    assert steps(json.loads((tmp_path / "again.json").read_text())["sections"]["replay"]) == STEPS


@pytest.mark.gpu
@pytest.mark.parametrize("partitions", [True, False])
@pytest.mark.parametrize("warm", [False, True])
def test_a_profile_sees_into_inductors_cuda_graphs(x, warm, partitions):
    x = x.cuda()
    with config.patch(graph_partition=partitions):
        model = torch.compile(Stack().cuda(), mode="reduce-overhead")
        expected = [model(x).clone() for _ in range(3 * warm)]
        replay = sections(respool.Profiler(replays=3).run(model, x))["replay"]
        assert all(torch.equal(model(x), result) for result in expected)
    assert steps(replay).keys() == STEPS.keys()
    assert replay["unattributed_us"] == 0
    assert_adds_up(replay)
