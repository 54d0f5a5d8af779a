"""`respool report` on torch.profiler's traces."""

import gzip
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.reports import assert_adds_up, modules
from tests.support.synthetic_traces import CudaTrace

LAYERS = [("Linear_0", "gemm", 10), ("ReLU_0", "relu", 2), ("Linear_1", "gemm", 30)]


def eager_trace(trace=None):
    trace = trace or CudaTrace()
    with trace.module("Net_0"), trace.span("net.py(12): forward", "python_function"):
        for module, kernel, time in LAYERS:
            shapes = {"Input Dims": [[4, 8], [time, 8]], "Input type": ["float", "float"]}
            with trace.module(module), trace.span("aten::linear", **shapes), trace.span("aten::mm"):
                trace.kernel(kernel, time, grid=time)
    return trace


def graph_trace(layers=LAYERS, trace=None):
    trace = trace or CudaTrace()
    ids = trace.call("cudaGraphLaunch")
    for _, kernel, time in layers:
        trace.kernel(kernel, time / 2, ids, grid=time)
    return trace


@pytest.mark.parametrize("zipped", [False, True])
def test_kernels_get_their_op_module_and_line(read, tmp_path, zipped):
    path = eager_trace().save(tmp_path / "trace")
    path.write_bytes(gzip.compress(path.read_bytes()) if zipped else path.read_bytes())
    report = read(path)
    section = report["sections"]["all"]
    assert (report["device"], section["device_ops"], section["device_us"]) == ("Synthetic GPU", 3, 42)
    expected = {"module": "Net_0.Linear_1", "name": "aten::linear", "kernel": "gemm", "shapes": "f32[4,8] f32[30,8]"}
    assert section["operators"][0].items() >= (expected | {"where": "net.py(12): forward", "flops": 1920}).items()
    assert_adds_up(section)


def test_whole_numbers_may_have_a_point(read, tmp_path):
    path = eager_trace().save(tmp_path / "trace.json")
    expected = read(path)
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert read(path) == expected


def test_a_graph_takes_its_modules_from_an_eager_trace(read, tmp_path):
    eager = eager_trace().save(tmp_path / "eager.json")
    replay = read(graph_trace().save(tmp_path / "graph.json"), eager)["sections"]["replay"]
    assert (modules(replay)["Net_0.Linear_1"]["device_us"], replay["unattributed_us"]) == (15, 0)

    report = read(eager, graph_trace([LAYERS[0], ("", "relu", 4), LAYERS[2]]).save(tmp_path / "graph.json"))
    assert "at its op 2: it has relu [4,1,1] (id 2) where eager has relu [2,1,1]" in report["warnings"][0]
    assert report["sections"]["replay"]["unattributed_us"] == 17


def test_annotations_mark_the_sections_of_one_trace(read, tmp_path):
    trace = CudaTrace()
    with trace.span("eager", "user_annotation"):
        eager_trace(trace)
    with trace.span("trace", "user_annotation"):
        graph_trace(trace=graph_trace(trace=trace))
    found = read(trace.save(tmp_path / "trace.json"))["sections"]
    assert {name: section["device_us"] for name, section in found.items()} == {"all": 84, "eager": 42, "replay": 21}
    assert modules(found["replay"])["Net_0.ReLU_0"]["device_us"] == 1


def test_this_torchs_own_trace(read, tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
    with torch.profiler.profile(with_stack=True, record_shapes=True, acc_events=True) as profiler:
        model(torch.ones(4, 8))
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    section = read(tmp_path / "trace.json")["sections"]["all"]
    linear = next(event for event in profiler.events() if event.name == "aten::linear")
    assert modules(section)["Sequential_0.Linear_0"]["device_us"] == pytest.approx(linear.cpu_time_total, abs=0.01)
    assert modules(section)["Sequential_0.Linear_0"]["flops"] == 2 * 4 * 8 * 16


def test_a_trace_of_many_pieces_with_braces_in_its_names(read, refusal, tmp_path):
    trace = CudaTrace()
    for index in range(3000):
        trace.kernel('k"}, {"' * (index % 5), 1)
    text = trace.save(tmp_path / "trace.json").read_text()
    assert read(tmp_path / "trace.json")["sections"]["all"]["device_us"] == 3000
    lines = text.splitlines()
    lines[4001] = lines[4001].replace('"dur": 1', '"dur": "1"')
    assert refusal("\n".join(lines)).startswith("4002: dur must be a number")
    assert refusal("\n".join(text.splitlines()[:5000])).startswith("5000: the file is cut short")
    assert "the gzip data is cut short" in refusal(gzip.compress(text.encode())[:-100])


def test_impossible_durations_and_lost_kernels_are_flagged(read, tmp_path):
    trace = eager_trace()
    trace.kernel("gemm", -4)
    trace.call("cudaLaunchKernel")
    report = read(trace.save(tmp_path / "trace.json"))
    assert "impossible duration" in report["warnings"][0]
    assert (report["sections"]["all"]["device_us"], report["sections"]["all"]["dropped_events"]) == (42, 1)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ('{"name": "a package"}', "1: this JSON is neither"),
        ('{"traceEvents": [\n{"ph": "X",}]}', "2: this is not valid JSON"),
        ('{"traceEvents": [{},\n]}', "2: this is not valid JSON: a value is missing"),
        ('{"traceEvents": []}\nmore', "2: there is more text"),
        ("[" * 100_000, "1: the JSON is nested deeper than the limit of 64"),
        (gzip.compress(b'["' + b"a" * (17 << 20), 1), "1: a value or a row is longer than the limit of 16 MiB"),
    ],
    ids=range(6),
)
def test_foreign_json_is_refused(refusal, contents, message):
    assert refusal(contents).startswith(message)


def test_report_does_not_import_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "respool", "report", eager_trace().save(tmp_path / "t.json")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Linear_1" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def window(start, end):
    return f"--start-signpost '{start}' --end-signpost '{end}'"


@pytest.mark.skipif("RESPOOL_TRACES" not in os.environ, reason="RESPOOL_TRACES names no folder of real traces")
@pytest.mark.parametrize(
    ("file", "flags", "ops", "time"),
    [
        ("bh_p100_dlv3.csv", "", 387, 8697.954),
        ("bh_8xp150_deepseek_v3_d_p.csv", "", 26, 11676.1505),
        ("bh_8xp150_deepseek_v3_d_p.csv", "--no-merge-devices", 208, 79468.720),
        ("bh20_oft_integral_image_trace.csv", "--ignore-signposts", 21, 11398.328),
        (
            "bh20_oft_integral_image_trace.csv",
            window("integral_image_start", "integral_image_end") + " --tracing-mode",
            7,
            523.190,
        ),
        ("ops_perf_results_2025_09_18_11_39_20.csv", "--ignore-signposts", 621, 999206.798),
        (
            "ops_perf_results_2025_09_18_11_39_20.csv",
            window("ResNet module started", "ResNet module finished"),
            161,
            41179.171,
        ),
        ("ops_perf_results_2025_09_18_11_39_20.csv", window("OFT block started", "OFT block started"), 43, 262112.720),
        ("llama_eager.json.gz", "", 673, 2740.330),
        ("llama_graph.json.gz", "", 765, 2875.847),
    ],
)
def test_real_files_give_the_figures_of_their_own_tools(read, file, flags, ops, time):
    section = read(Path(os.environ["RESPOOL_TRACES"], file), *shlex.split(flags))["sections"]["all"]
    assert (section["device_ops"], section["device_us"]) == (ops, pytest.approx(time, abs=5e-4))
