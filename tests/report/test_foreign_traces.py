"""Traces of older torch versions and other accelerators, traces that lack something, and torch's invalid JSON."""

import json

import pytest
import torch

from respool._cli.main import main
from tests.support.reports import assert_adds_up, findings, modules
from tests.support.synthetic_traces import CudaTrace

SHAPES = {"Input Dims": [[4, 8], [8, 16]], "Input type": ["float", "float"]}


def matmul_trace():
    trace = CudaTrace()
    with trace.module("Net_0"), trace.span("aten::mm", **SHAPES):
        trace.kernel("Memcpy HtoD", 2, trace.call("cudaMemcpyAsync"), category="gpu_memcpy")
        trace.kernel("Memset", 1, trace.call("cudaMemsetAsync"), category="gpu_memset")
        trace.kernel("gemm", 10)
    return trace


def saved(trace, folder, categories=None, **members):
    """Without the names of devices, unless `members` has them."""
    events = [event | {"cat": (categories or {}).get(event["cat"], event["cat"])} for event in trace.events]
    (folder / "trace.json").write_text(json.dumps(members | {"traceEvents": events}))
    return folder / "trace.json"


def test_the_names_of_torch_1_give_the_same_report(read, tmp_path):
    devices = [{"id": 1, "name": "Idle GPU"}, {"id": 0, "name": "Busy GPU"}]
    expected = read(saved(matmul_trace(), tmp_path, deviceProperties=devices))
    assert (expected["device"], expected["sections"]["all"]["device_us"]) == ("Busy GPU", 13)
    old = {"cpu_op": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel"}
    old |= {"gpu_memcpy": "Memcpy", "gpu_memset": "Memset"}
    path = saved(matmul_trace(), tmp_path, old, computeProperties=devices)
    path.write_text(path.read_text().replace("Input Dims", "Input dims"))
    assert read(path) == expected


def test_kernels_rounded_to_no_time_keep_their_flops(read, tmp_path):
    trace = CudaTrace()
    with trace.span("aten::mm", **SHAPES):
        trace.kernel("gemm", 0)
        trace.kernel("reduce", 0)
    assert read(saved(trace, tmp_path))["sections"]["all"]["flops"] == 2 * 4 * 8 * 16


def test_an_external_id_that_repeats_the_correlation_names_no_op(read, tmp_path):
    trace = CudaTrace()
    with trace.span("aten::relu"):
        pass
    other = trace.events[0]["args"]["External id"]
    with trace.span("aten::mm"):
        with trace.span("cudaLaunchKernel", "cuda_runtime", correlation=other):
            pass
        trace.kernel("gemm", 10, {"correlation": other, "External id": other})
    assert [op["name"] for op in read(saved(trace, tmp_path))["sections"]["all"]["operators"]] == ["aten::mm"]


@pytest.mark.parametrize(("runtime", "device"), [("xpu_runtime", "XPU"), ("privateuse1_runtime", "accelerator")])
def test_the_kernels_of_another_back_end_get_their_ops(read, tmp_path, runtime, device):
    report = read(saved(matmul_trace(), tmp_path, {"cuda_runtime": runtime}))
    assert (report["device"], report["warnings"]) == (device, [])
    assert modules(report["sections"]["all"])["Net_0"]["device_us"] == 13


def test_mtia_commands_count_and_its_waits_do_not(read, tmp_path):
    trace = CudaTrace()
    with trace.span("aten::mm"):
        trace.kernel("event_wait", 500, trace.call("enqueueCommand waitOnEvent"))
        trace.kernel("program", 20, trace.call("runFunction"))
    report = read(saved(trace, tmp_path, {"cuda_runtime": "mtia_runtime", "kernel": "mtia_ccp_events"}))
    [op] = report["sections"]["all"]["operators"]
    assert (report["device"], op["name"], op["kernel"], op["device_us"]) == ("MTIA", "aten::mm", "program", 20)


def host_trace(name="aten::mm", category=None, inner="launchKernel"):
    trace = CudaTrace()
    with trace.span(name):
        if category:
            with trace.span(inner, category):
                pass
    return trace


def allocating_trace(device_type):
    trace = host_trace()
    trace.events.append(
        {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "args": {"Device Type": device_type}}
    )
    return trace


@pytest.mark.parametrize(
    ("trace", "device", "cause"),
    [
        (host_trace(category="cuda_runtime", inner="cudaLaunchKernel"), "host of GPU", "1 launches and none of their"),
        (host_trace(category="cuda_profiler_range"), "host of GPU", "took counters of 1 kernels"),
        (host_trace("aten::cudnn_convolution"), "host of GPU", "activities leave out the device"),
        (host_trace("aten::_mps_convolution"), "host of GPU", "activities leave out the device"),
        (allocating_trace(12), "host of accelerator", "activities leave out the device"),
        (host_trace(category="hpu_op"), "host of HPU", '1 of "hpu_op" (2.0 us)'),
        (host_trace(category="npu_task"), "host", '1 of "npu_task" (2.0 us)'),
    ],
    ids=["lost kernels", "counters", "cudnn", "mps", "memory", "hpu", "unknown"],
)
def test_the_host_of_an_accelerator_is_no_cpu_run(read, tmp_path, trace, device, cause):
    report = read(saved(trace, tmp_path))
    assert report["device"] == device and cause in " ".join(report["warnings"])
    assert report["sections"]["all"]["device_us"] > 0
    (tmp_path / "again.json").write_text(json.dumps(report))
    assert read(tmp_path / "again.json") == report


@pytest.mark.parametrize(
    "trace", [host_trace(category="cuda_runtime", inner="cudaDeviceSynchronize"), allocating_trace(0)]
)
def test_a_cpu_run_stays_one(read, tmp_path, trace):
    report = read(saved(trace, tmp_path, deviceProperties=[{"name": "Idle GPU"}]))
    assert (report["device"], report["warnings"]) == ("CPU", [])


def test_a_diff_repeats_what_its_reports_leave_out(tmp_path, capsys):
    whole = matmul_trace().save(tmp_path / "whole.json")
    assert main(["diff", str(whole), str(saved(matmul_trace(), tmp_path, {"kernel": "npu_task"}))]) == 0
    assert 'After: Events that respool cannot interpret are left out: 1 of "npu_task"' in capsys.readouterr().out


def test_kernels_from_before_the_trace_count_and_are_named(read, tmp_path):
    trace = matmul_trace()
    trace.kernel("late", 5, trace.call())
    report = read(saved(trace, tmp_path))
    assert report["warnings"][0].startswith("1 device events (5.0 us) have no launch")
    assert (report["sections"]["all"]["device_us"], report["sections"]["all"]["unattributed_us"]) == (18, 5)
    assert_adds_up(report["sections"]["all"])


def test_a_trace_of_views_alone_is_read(read, tmp_path):
    report = read(saved(host_trace("aten::view"), tmp_path))
    assert report["sections"]["all"]["device_ops"] == 1 and "only allocate or make views" in report["warnings"][0]


@pytest.mark.parametrize(
    ("categories", "cause"),
    [
        ([], "none ran while the profiler was recording"),
        (["user_annotation"], "none ran while the profiler was recording"),
        (["devtools.timeline"], 'Its other events are 1 of "devtools.timeline"'),
        (["cuda_profiler_range"], "took counters of 1 kernels"),
    ],
)
def test_a_trace_without_work_is_refused_with_its_cause(refusal, categories, cause):
    events = [{"ph": "X", "cat": category, "name": "a", "ts": 1, "dur": 2} for category in categories]
    assert cause in refusal(json.dumps({"traceEvents": events}))


def test_this_torchs_quotes_lose_no_event(read, tmp_path):
    names = ['say "hi"', '"', 'a", b', 'a", "b', 'disc 5"}', '"]}', 'a": {', json.dumps({"job": "a", "pid": 1})]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profiler:
        profiler.add_metadata("command", 'run --name "a", --in /data/')
        profiler.add_metadata_json("settings", json.dumps({"prompt": 'a "cat"'}))
        for name in names:
            with torch.profiler.record_function(name):
                torch.ones(2)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    found = modules(read(tmp_path / "trace.json")["sections"]["all"])
    # Later versions of torch write an apostrophe for a quote in a name.
    counts = {path.replace("'", '"'): row["device_ops"] for path, row in found.items()}
    assert counts == {"": len(names)} | dict.fromkeys(names, 1)


def test_quotes_anywhere_in_a_long_trace(read, refusal, tmp_path):
    trace = CudaTrace()
    for index in range(3000):
        trace.kernel('k<"a">' if index % 7 == 0 else "k", 1)
    path = trace.save(tmp_path / "trace.json")
    expected = read(path)
    path.write_text(text := path.read_text().replace('\\"', '"'))
    assert read(path) == expected and expected["sections"]["all"]["device_us"] == 3000
    lines = text.splitlines()
    lines[4001] = lines[4001].replace('"dur": 1', '"dur" 1')
    assert refusal("\n".join(lines)).startswith("4002: this is not valid JSON")


def test_a_rate_over_no_time_is_no_damage_but_such_a_duration_is(read, refusal, tmp_path):
    path = matmul_trace().save(tmp_path / "trace.json")
    expected, text = read(path), path.read_text()
    path.write_text(text.replace('"bytes": 64', '"bytes": 64, "memory bandwidth (GB/s)": inf'))
    assert read(path) == expected
    assert "dur must be a number" in refusal(text.replace('"dur": 10', '"dur": nan'))


def test_a_matmul_of_a_graph_has_unknown_flops(read, tmp_path):
    trace = matmul_trace()
    trace.kernel("some_kernel", 5, trace.call("cudaGraphLaunch"))
    section = read(saved(trace, tmp_path))["sections"]["all"]
    assert (section["flops"], modules(section)["Net_0"]["flops"]) == (None, pytest.approx(2 * 4 * 8 * 16))
    assert "as in a CUDA graph" in findings(section, "unknown_flops")[0]["text"]
