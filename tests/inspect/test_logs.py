"""`respool report` on synthetic logs of torch.compile, and the folder of an inspection. Nothing here compiles."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

import respool
from respool._cli.main import main

HOSTILE = "</pre><script>alert(1)</script>"

# An inspection by the first release, without its cache keys and settings. It is never written again.
VERSION_1 = Path(__file__).parent / "version_1"

TRITON_CODE = """# AOT ID: ['0_inference']
# Topologically Sorted Source Nodes: [stale], Original ATen: [aten.relu]
triton_poi_fused_relu_0 = async_compile.triton('triton_poi_fused_relu_0', \'\'\'
def triton_poi_fused_relu_0(in_ptr0):

    extern_kernels.mm(inside, a_kernel)
\'\'\', device_str='cuda')

def partition_0(args):
    with torch.cuda._DeviceGuard(0):
        buf0 = empty_strided_cuda((4, 16), (16, 1), torch.bfloat16)
        # Topologically Sorted Source Nodes: [relu, linear], Original ATen: [aten.t, aten.mm]
        extern_kernels.mm(arg0_1, reinterpret_tensor(arg1_1, (16, 16), (1, 16), 0), out=buf0)
        buf1 = empty_strided_cuda((s0, ), (1, ), torch.bool)
        # Topologically Sorted Source Nodes: [relu], Original ATen: [aten.relu]
        stream0 = get_raw_stream(0)
        triton_poi_fused_relu_0.run(buf0, 64, stream=stream0)
        buf2 = torch.ops.aten._scaled_dot_product_cudnn_attention.default(buf0, buf0, buf0, None, False)
        assert_size_stride(buf2, (4, 16), (16, 1), 'torch.ops.aten._scaled_dot_product_cudnn_attention.default')
"""
DYNAMO_GRAPH = """class GraphModule(torch.nn.Module):
    def forward(self, L_x_: "bf16[4, 16]"):
        l_x_ = L_x_

        # File: /models/net.py:7 in forward, code: y = self.fc(x)
        linear: "bf16[4, 16]" = torch._C._nn.linear(l_x_, weight);  l_x_ = None

        # File: /models/net.py:8 in forward, code: return y.relu()
        relu: "bf16[4, 16]" = linear.relu();  linear = None
"""
AOT_WRAPPER = """extern "C" void cpp_fused_relu_1(float* in_out_ptr0);
static inline void call_triton_poi_fused_relu_0(
    const in_ptr0_type_& in_ptr0
){
    launchKernel(kernels_.triton_poi_fused_relu_0, grid_0, stream_);
}
void AOTInductorModel::run_impl(
    AtenTensorHandle* input_handles
) {
    static constexpr int64_t int_array_0[] = {4L, 16L};
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(2, int_array_0, int_array_1, cached_torch_dtype_float16, \
cached_torch_device_type_cuda, 0, &buf0_handle));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(0, (void**)&stream0));
    // Topologically Sorted Source Nodes: [linear], Original ATen: [aten.mm]
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_mm_out(buf0, arg0_1, weight));
    // Topologically Sorted Source Nodes: [relu], Original ATen: [aten.relu]
    call_triton_poi_fused_relu_0(buf0, 64L, stream, kernels);
    cpp_fused_relu_1((float*)(buf1.data_ptr()));
}
"""
AOT_KERNELS = """extern "C"  void cpp_fused_relu_1(float* in_out_ptr0)
{
    in_out_ptr0[0] = 0;
}"""
AOT_LAUNCHES = [
    ("aoti_torch_cuda_mm_out", "extern"),
    ("triton_poi_fused_relu_0", "triton"),
    ("cpp_fused_relu_1", "cpp"),
]


def record(kind, body=None, payload=None, frame=0, process=1):
    ids = {} if frame is None else {"frame_id": frame, "frame_compile_id": 0}
    metadata = {kind: body or {}} | ids | ({"has_payload": "0"} if payload else {})
    lines = [f"\t{line}\n" for line in payload.split("\n")] if payload else []
    return f"V0229 23:59:59.000001 {process} torch/file.py:1] {json.dumps(metadata)}\n" + "".join(lines)


def artifact(name, payload, **ids):
    return record("artifact", {"name": name}, payload, **ids)


def compile_records(name="forward", code=TRITON_CODE, **ids):
    return [
        record("str", ["/models/net.py", 0], **ids),
        record("dynamo_start", {"stack": [{"name": name, "filename": 0, "line": 6}]}, **ids),
        record("dynamo_output_graph", None, DYNAMO_GRAPH, **ids),
        artifact("inductor_post_grad_graph", f"post grad of {name}", **ids),
        record("inductor_output_code", {"filename": "/cache/code.py"}, code, **ids),
        artifact("fx_graph_cache_miss", "{}", **ids),
        record("compilation_metrics", {"start_time_us": 1, "end_time_us": 2_000_001}, **ids),
    ]


LOG = "".join(compile_records())


@pytest.fixture
def read(tmp_path):
    def run(log, *flags):
        (tmp_path / "in.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        assert main(["report", str(tmp_path / "in.log"), "--json", str(tmp_path / "out.json"), *map(str, flags)]) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_triton_and_extern_launches_get_their_lines_from_comments(read):
    report = read(LOG)
    [frame], [graph] = report["frames"], report["graphs"]
    assert (frame["function"], frame["where"], graph["seconds"]) == ("forward", "/models/net.py:6", 2)
    assert (graph["source"], graph["provenance"]) == (TRITON_CODE, "comments")
    assert [(k["name"], k["kind"], k["line"], k["definition"], k["where"]) for k in graph["kernels"]] == [
        ("extern_kernels.mm", "extern", 13, [0, 0], ["/models/net.py:7"]),
        ("triton_poi_fused_relu_0", "triton", 17, [3, 7], ["/models/net.py:8"]),
        ("torch.ops.aten._scaled_dot_product_cudnn_attention.default", "extern", 18, [0, 0], []),
    ]
    assert [(b["dtype"], b["shape"], b["bytes"]) for b in graph["buffers"]] == [
        ("bfloat16", ["4", "16"], 128),
        ("bool", ["s0"], 0),
    ]


@pytest.mark.parametrize("other", [{"frame": 1}, {"process": 2}])
def test_records_are_joined_by_id_and_not_by_order(read, other):
    first, second = compile_records("first", "# one"), compile_records("second", "# two", **other)
    report = read("".join([*first[:4], *second[:5], *first[4:], *second[5:]]))
    found = [(report["frames"][g["frame"]]["function"], g["post_grad"], g["source"]) for g in report["graphs"]]
    assert found == [("first", "post grad of first", "# one"), ("second", "post grad of second", "# two")]


@pytest.mark.parametrize(
    "saved",
    [
        LOG.replace("\n", "\r\n"),
        "\ufeff" + LOG,
        LOG.replace("\t\n", "\n", 2),
        f"\n{LOG}\n\n",
        LOG[:-1],
        gzip.compress(LOG.encode()),
    ],
    ids=["crlf", "bom", "stripped", "blank lines", "no last newline", "gzip"],
)
def test_a_log_that_was_saved_again_reads_the_same(read, saved):
    assert read(saved) == read(LOG)


def test_the_log_of_a_killed_process_gives_what_it_has(read):
    report = read(LOG[: LOG.index("def partition_0") + 5])
    assert "cut short" in report["warnings"][0] and "ends before" in report["frames"][0]["error"]
    assert (report["graphs"][0]["post_grad"], report["graphs"][0]["source"]) == ("post grad of forward", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("some other output\n", "expected a record of torch's trace log"),
        (record("dynamo_start").replace("0}", "0"), "not valid JSON"),
        (LOG.replace("\n", "\r"), "end in CR alone"),
        (record("dynamo_start", {"stack": 5}), "stack must be a list"),
        (artifact("respool_nodes", '{"format_version": 2}'), "Upgrade respool"),
    ],
    ids=["foreign", "json", "cr", "type", "version"],
)
def test_a_damaged_log_is_refused_with_its_line(tmp_path, capsys, line, message):
    (path := tmp_path / "in.log").write_text(record("str", ["a", 0]) + line + LOG)
    assert main(["report", str(path)]) == 2
    error = capsys.readouterr().err
    assert error.startswith(f"respool: {path}:2: ") and message in error


def test_version_1_of_our_own_records_stays_readable(read):
    site = {"module": "self.act", "where": "/models/net.py:8"}
    facts = {
        "format_version": 1,
        "function": "forward",
        "where": "/models/net.py:6",
        "owner": "self",
        "module_type": "Net",
    }
    op = {"name": "relu", "target": "aten.relu.default", "origin": "relu", "is_view": False, **site}
    lowering = {
        "format_version": 1,
        "launches": [
            {"name": "triton_poi_fused_relu_0", "function": "partition_0", "nodes": ["op1"], "ops": [op], "bytes": 9}
        ],
        "buffers": [{"name": "buf0", "kind": "output", "dtype": "bfloat16", "shape": ["4"], "bytes": 8}],
        "fusions": [{"first": "op0", "second": "op1", "fused": False, "reason": "node1 is extern or nop"}],
    }
    records = compile_records()
    records.insert(5, record("artifact", {"name": "respool_lowering", "file": "/cache/code.py"}, json.dumps(lowering)))
    records.insert(
        3, artifact("respool_nodes", json.dumps({**facts, "nodes": [{"name": "relu", "target": "relu", **site}]}))
    )
    report = read("".join(records))
    [graph] = report["graphs"]
    assert (report["frames"][0]["module_type"], graph["provenance"]) == ("Net", "lowering")
    assert (graph["kernels"][1]["modules"], graph["kernels"][1]["nodes"]) == (["act"], ["op1"])
    assert (graph["buffers"], graph["fusions"]) == (lowering["buffers"], lowering["fusions"])


def assert_holds(found, stored):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


def test_an_inspection_of_version_1_opens_whole(tmp_path):
    assert main(["report", str(VERSION_1), "--folder", str(tmp_path)]) == 0
    stored = json.loads(gzip.decompress((VERSION_1 / "compile.json.gz").read_bytes()))
    assert [len(graph["kernels"]) for graph in stored["graphs"]] == [2, 1, 0, 3]
    assert_holds(json.loads((tmp_path / "compile.json").read_text()), stored)
    events = [*map(json.loads, gzip.decompress((VERSION_1 / "timeline.jsonl.gz").read_bytes()).splitlines())]
    assert_holds([*map(json.loads, (tmp_path / "timeline.jsonl").read_text().splitlines())], events)
    assert all((tmp_path / file).is_file() for event in events for file in event["files"])


def aot_records(wrapper=AOT_WRAPPER):
    return [
        artifact("before_pre_grad_graph", DYNAMO_GRAPH, frame=None),
        artifact("after_post_grad_graph", "post grad", frame=None),
        record("graph_dump", {"name": "inductor_aot_wrapper_code"}, wrapper, frame=None),
        record("graph_dump", {"name": "inductor_aot_kernel_code"}, AOT_KERNELS, frame=None),
        record("compilation_metrics", {"start_time_us": 1, "end_time_us": 3_000_001}, frame=None),
    ]


def launches(graph):
    return [(kernel["name"], kernel["kind"]) for kernel in graph["kernels"]]


def test_aot_inductor_gives_its_kernels_and_buffers(read, tmp_path):
    report = read("".join(aot_records()), "--folder", tmp_path / "out")
    [frame], [graph] = report["frames"], report["graphs"]
    assert (frame["function"], frame["dynamo_graph"], graph["seconds"]) == ("AOTInductor", DYNAMO_GRAPH, 3)
    assert launches(graph) == AOT_LAUNCHES
    assert [kernel["where"] for kernel in graph["kernels"]] == [["/models/net.py:7"], ["/models/net.py:8"], []]
    assert [(b["name"], b["shape"], b["bytes"]) for b in graph["buffers"]] == [("buf0", ["4", "16"], 128)]
    first, last = graph["kernels"][2]["definition"]
    source = (tmp_path / "out" / graph["folder"] / "inductor_output.cpp").read_text()
    assert source.splitlines()[first - 1 : last] == AOT_KERNELS.splitlines()


def test_aot_compiles_stay_apart_from_each_other_and_from_dynamos(read):
    report = read("".join([*aot_records(), LOG, *aot_records(AOT_WRAPPER.replace("_mm_out", "_bmm_out"))]))
    found = [(report["frames"][graph["frame"]]["function"], graph["kernels"][0]["name"]) for graph in report["graphs"]]
    assert found == [
        ("AOTInductor", "aoti_torch_cuda_mm_out"),
        ("forward", "extern_kernels.mm"),
        ("AOTInductor", "aoti_torch_cuda_bmm_out"),
    ]


def test_a_cpp_wrapper_gives_its_kernels(read):
    wrapper = AOT_WRAPPER.replace("AOTInductorModel::run_impl", "inductor_entry_impl")
    [graph] = read("".join(compile_records(code=f"cpp_wrapper_src = (\nr'''\n{wrapper}'''\n)")))["graphs"]
    assert launches(graph) == AOT_LAUNCHES


@pytest.mark.parametrize(
    "post_grad", [record("inductor_post_grad_graph", None, "a"), artifact("after_post_grad_graph", "a"), ""]
)
def test_code_is_read_whatever_a_version_logs_before_it(read, post_grad):
    records = compile_records()
    records[3] = post_grad
    [graph] = read("".join(records))["graphs"]
    assert (graph["kind"], graph["kernels"]) == ("inference", read(LOG)["graphs"][0]["kernels"])


@pytest.mark.parametrize(
    ("code", "cause"),
    [("", "has no generated code"), (record("inductor_output_code", None, "run(a, b)"), "cannot read this form")],
)
def test_kernels_that_cannot_be_read_are_not_shown_as_none(read, capsys, code, cause):
    records = compile_records()
    records[4] = code
    [graph] = read("".join(records))["graphs"]
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("0/0"))
    assert cause in graph["notes"][0] and row.split()[4:6] == ["?", "?"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name == "href"]
        self.ids |= {value for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_inside_the_folder_and_every_link_leads_somewhere(read, tmp_path):
    records = compile_records(f"../../{HOSTILE}", TRITON_CODE.replace("a_kernel", HOSTILE))
    records.insert(
        2, artifact("dynamo_graph_break_reason", f"Graph break in user code at {HOSTILE}\nReason: {HOSTILE}")
    )
    read("".join(records), "--folder", tmp_path / "out", "--html", tmp_path / "one.html", "--md", tmp_path / "one.md")
    for page in (Page(tmp_path / "out" / "index.html"), Page(tmp_path / "one.html")):
        assert "script" not in page.tags and page.text.count(HOSTILE) >= 3
        assert all(
            link[1:] in page.ids if link[0] == "#" else (tmp_path / "out" / link).is_file() for link in page.links
        )
    assert "<script>" not in (tmp_path / "one.md").read_text()
    assert [path.name for path in (tmp_path / "out" / "graphs").iterdir()] == ["0_prescriptalert1script"]


@pytest.mark.parametrize(("flag", "message"), [("--csv", "is for profiles"), ("--json", "would overwrite an input")])
def test_outputs_that_cannot_be_had(tmp_path, capsys, flag, message):
    (tmp_path / "in.log").write_text(LOG)
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path), flag, str(tmp_path / "in.log")])
    assert message in capsys.readouterr().err and (tmp_path / "in.log").read_text() == LOG


def inspect_nothing(folder):
    with respool.inspect_compile(folder) as found:
        pass
    return found


def test_an_inspection_of_nothing_imports_no_torch_and_report_opens_its_folder(tmp_path):
    script = """import sys, respool, respool._cli.main
with respool.inspect_compile(sys.argv[1]) as found: pass
for name in ("", "/timeline.jsonl", "/compile.json"): assert respool._cli.main.main(["report", sys.argv[1] + name]) == 0
assert not found.graphs and "torch" not in sys.modules"""
    output = subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True, text=True).stdout
    assert output.count("made no graph") == 3


def test_an_unwritable_folder_fails_on_entry(tmp_path):
    (tmp_path / "file").write_text("mine")
    folders = [tmp_path / "file", tmp_path / "file" / "below", Path("/proc/self/out"), Path("/proc/self")]
    if os.geteuid() != 0:
        (tmp_path / "locked").mkdir(mode=0o555)
        folders.append(tmp_path / "locked")
    for folder in folders:
        with pytest.raises(OSError, match=f"respool cannot write to {folder}"), respool.inspect_compile(folder):
            pytest.fail("it was entered")


def test_a_second_run_replaces_the_first_and_nothing_else(read, tmp_path):
    read(LOG, "--folder", tmp_path / "out")
    (mine := tmp_path / "out" / "notes.txt").write_text("mine")
    assert inspect_nothing(tmp_path / "out").folder == tmp_path / "out"
    assert mine.read_text() == "mine" and not (tmp_path / "out" / "graphs").exists()


@pytest.mark.parametrize("name", ["index.html", "graphs/0_forward/inductor_output.py", "graphs/0_forward/tuned.py"])
@pytest.mark.parametrize("earlier_run", [False, True])
def test_a_users_file_under_one_of_our_names_stays(read, tmp_path, name, earlier_run):
    if earlier_run:
        read(LOG, "--folder", tmp_path / "out")
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="goes to .*run-2"):
            found = inspect_nothing(tmp_path / "out")
    assert mine.read_text() == "mine" and (found.folder / "index.html").is_file()


def test_nested_inspections_of_one_folder_do_not_share_files(tmp_path):
    with respool.inspect_compile(tmp_path) as outer, pytest.warns(RuntimeWarning, match="goes to"):
        inner = inspect_nothing(tmp_path)
    assert (outer.folder, inner.folder) == (tmp_path, tmp_path / "run-2")


def test_a_folder_that_vanishes_is_a_warning_and_the_users_error_passes(tmp_path):
    warns = pytest.warns(RuntimeWarning, match="is incomplete: .*trace.log")
    with warns, pytest.raises(KeyError, match="theirs"), respool.inspect_compile(tmp_path / "out") as found:
        shutil.rmtree(tmp_path / "out")
        raise KeyError("theirs")
    assert found.graphs == []
