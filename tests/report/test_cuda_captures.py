"""What a profile makes of CUDA's events, on synthetic captures that need no GPU."""

import json

import pytest

from respool._reports import report as reports_report
from tests.support.reports import assert_adds_up, findings, modules, sections
from tests.support.synthetic_traces import MarkedTrace

SCOPES = ["attention", "attention.q", "attention.k", "mlp"]
ATTENTION, Q, K, MLP = 1, 2, 3, 4


def assemble(folder, section):
    scopes = [{"parent": ATTENTION if "." in name else 0, "name": name, "kind": "module"} for name in SCOPES]
    index = {"device_type": "cuda", "scopes": scopes, "sections": [section]}
    (folder / "capture.json").write_text(json.dumps(index))
    return reports_report.assemble(folder / "capture.json")


def graph_report(folder, kernels, *, k_width=64):
    """q and k run side by side, and the mlp after both. `kernels` are the graph's: name, start, time and stream."""
    steps = MarkedTrace()
    with steps.mark():
        for step, (scope, width) in enumerate([(Q, 64), (K, k_width), (MLP, 256)]):
            inputs = [{"type": "Float", "sizes": [8, width]}, {"type": "Float", "sizes": [width, 8]}]
            with steps.mark("step", scope, name="aten::mm", inputs=inputs, plan=0, step=step):
                if scope == MLP:
                    steps.kernel("Memset (Device)", 1, steps.call("cudaMemsetAsync"), category="gpu_memset")
                steps.kernel("gemm", 5)

    replay = MarkedTrace()
    replay.kernel("gemm", 99, replay.call())  # of the call that leads in
    replay.now += 100
    for _ in range(2):
        with replay.mark():
            replay.kernel("Memcpy DtoD (Device -> Device)", 2, replay.call(), category="gpu_memcpy")
            with replay.mark(
                "graph", plan=0, step=0, slots=[{"stream": 0}, {"stream": 1}, {"stream": 0, "waits": [1]}]
            ):
                ids = replay.call()
            origin = replay.now
            for name, start, duration, stream in reversed(kernels):
                replay.kernel(name, duration, ids, start=origin + start, stream=stream)
        replay.now += 1000
        replay.kernel("undo", 50)
    twin = steps.section(folder / "steps.json")
    return assemble(folder, replay.section(folder / "replay.json", name="replay", calls=2, steps=twin))


GRAPH = [("gemm", 0, 100, 13), ("gemm", 1, 110, 14), ("memset32", 112, 1, 13), ("gemm", 114, 400, 13)]


def test_a_graphs_kernels_take_the_modules_of_their_steps(tmp_path):
    report = graph_report(tmp_path, GRAPH)
    replay = sections(report)["replay"]
    times = {path: row["self_us"] for path, row in modules(replay).items()}
    assert times == {"": 2, "attention": 0, "attention.q": 100, "attention.k": 110, "mlp": 401}
    assert (replay["gap_us"], replay["dropped_events"], report.to_dict()["warnings"]) == (4, 0, [])
    assert modules(replay)["mlp"]["flops"] == pytest.approx(2 * 8 * 256 * 8)
    assert_adds_up(replay)


def test_unlike_kernels_that_may_have_changed_places_are_shared(tmp_path):
    found = modules(sections(graph_report(tmp_path, GRAPH, k_width=128))["replay"])
    assert (found["attention"]["self_us"], found["mlp"]["self_us"]) == (210, 401)
    assert (found["attention.k"]["device_us"], found["attention.k"]["shared_us"]) == (0, 210)


def test_a_kernel_without_a_step_is_not_guessed(tmp_path):
    replay = sections(graph_report(tmp_path, [*GRAPH, ("stranger", 520, 3, 13)]))["replay"]
    assert (replay["unattributed_us"], modules(replay)["mlp"]["device_us"]) == (3, 401)
    assert_adds_up(replay)


def test_a_kernel_that_a_graph_lacks_counts_as_dropped(tmp_path):
    assert sections(graph_report(tmp_path, [k for k in GRAPH if k[0] == "gemm"]))["replay"]["dropped_events"] == 2


@pytest.mark.parametrize("kernels", [[], [("other", 0, 100, 13)]])
def test_the_steps_stand_in_for_a_graph_that_does_not_match(tmp_path, kernels):
    report = graph_report(tmp_path, kernels)
    replay = sections(report)["replay"]
    assert (replay["device_us"], replay["gap_us"], replay["unattributed_us"]) == (16, 0, 0)
    assert "the replay shows the steps" in report.to_dict()["warnings"][0]


def eager_report(folder, kernels):
    """`kernels` are those of each timed call: a name, a time and a stream. Their launches are not traced."""
    ops, timed = MarkedTrace(), MarkedTrace()
    marked = [(Q, "mul", "plain"), (MLP, "sort", "sort"), (Q, "add", "plain"), (K, "sub", "plain")]
    with ops.mark():
        for scope, name, kernel in marked:
            with ops.mark("scope", scope), ops.mark("op", scope, name=f"aten::{name}"):
                ops.kernel(kernel, 1)
    untraced = {"correlation": 0}
    timed.kernel("plain", 99, untraced)  # of the call that leads in
    for _ in range(2):
        timed.now += 10
        with timed.mark():
            for name, time, stream in kernels:
                timed.kernel(name, time, untraced, stream=stream)
    section = timed.section(folder / "eager.json", name="eager", calls=2, ops=ops.section(folder / "ops.json"))
    return assemble(folder, section | {"elapsed_us": 1234})


EAGER = [("plain", 200, 7), ("sort", 500, 7), ("plain", 300, 7), ("plain", 400, 7)]


@pytest.mark.parametrize(("extra", "unattributed"), [([], 0), ([("stranger", 3, 7)], 3), ([("plain", 7, 21)], 7)])
def test_eager_kernels_take_their_ops_and_modules_from_a_call_that_marks_them(tmp_path, extra, unattributed):
    report = eager_report(tmp_path, EAGER[:1] + extra + EAGER[1:])
    eager = sections(report)["eager"]
    assert [(op["module"], op["name"], op["device_us"]) for op in eager["operators"][:4]] == [
        ("mlp", "aten::sort", 500),
        ("attention.k", "aten::sub", 400),
        ("attention.q", "aten::add", 300),
        ("attention.q", "aten::mul", 200),
    ]
    assert (eager["unattributed_us"], eager["calls"], report.to_dict()["warnings"]) == (unattributed, 2, [])
    assert_adds_up(eager)


def test_a_kernel_that_the_eager_calls_lack_counts_as_dropped(tmp_path):
    eager = sections(eager_report(tmp_path, [kernel for kernel in EAGER if kernel[0] == "plain"]))["eager"]
    assert (eager["dropped_events"], eager["device_us"]) == (2, 900)


def test_the_marked_call_stands_in_for_eager_calls_that_launch_other_kernels(tmp_path):
    report = eager_report(tmp_path, [*EAGER, ("plain", 100, 7)])
    eager = sections(report)["eager"]
    assert (eager["device_us"], eager["unattributed_us"], eager["calls"], eager["elapsed_us"]) == (4, 0, 1, 1234)
    assert "Only 33.3% of the eager calls' time" in report.to_dict()["warnings"][0]


def test_uploads_stalls_and_kernels_outside_the_dispatcher(tmp_path):
    trace = MarkedTrace()
    with trace.mark():
        with trace.mark("op", Q, name="aten::linear"):
            trace.kernel("gemm", 10)
            end = trace.now
        with trace.mark("wait", MLP):
            upload = trace.call()
        trace.kernel("Memcpy HtoD (Pinned -> Device)", 300, upload, start=end, stream=21, category="gpu_memcpy")
        with trace.mark("scope", MLP):
            trace.kernel("triton_kernel", 20, trace.call("cuLaunchKernelEx"))
            trace.call("cudaLaunchKernel")
    eager = sections(assemble(tmp_path, trace.section(tmp_path / "eager.json", name="eager")))["eager"]
    times = {path: row["self_us"] for path, row in modules(eager).items() if row["self_us"]}
    assert times == {"attention.q": 10, "mlp": 20, "(uploads)": 300}
    assert (eager["upload_us"], modules(eager)["mlp"]["stall_us"], eager["dropped_events"]) == (300, 300, 1)
    assert "waits 300.0 us for uploads" in findings(eager, "stalls")[0]["text"]


def test_a_profiler_that_sees_no_kernels_is_reported(tmp_path):
    trace = MarkedTrace()
    with trace.mark(), trace.mark("op", Q, name="aten::linear"):
        pass
    assert "saw no kernel" in str(assemble(tmp_path, trace.section(tmp_path / "eager.json", name="eager")))
