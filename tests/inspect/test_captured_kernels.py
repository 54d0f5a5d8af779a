"""How the kernels of Inductor's CUDA graphs get their modules, on synthetic captures that need no GPU."""

import json
from types import SimpleNamespace

from respool._profile import compiled
from respool._reports.report import assemble
from tests.support.reports import assert_adds_up, modules, sections
from tests.support.synthetic_traces import MarkedTrace

# The module of each launch, and the kernels that it runs.
LAUNCHES = [
    ("a.norm", ["triton_norm"]),
    ("a.fc", ["Memset (Device)", "gemm"]),
    ("b.norm", ["triton_norm"]),
    ("b.fc", ["gemm"]),
    (None, ["triton_unknown"]),
]
GRAPH = 1  # its signpost's scope, which the launches' follow


def replay_of(folder, kernels):
    """`kernels` are those of the graph. The first takes 1 us, and each other twice as long as the one before."""
    ungraphed = MarkedTrace()
    with ungraphed.mark(), ungraphed.mark(scope=GRAPH):
        for index, (_, names) in enumerate(LAUNCHES):
            with ungraphed.mark(scope=GRAPH + 1 + index):
                for name in names:
                    ungraphed.kernel(name, 500)
    replay = MarkedTrace()
    for _ in range(2):
        with replay.mark(), replay.mark(scope=GRAPH):
            with replay.mark("op", GRAPH, name="aten::copy_"):
                replay.kernel("Memcpy DtoD (Device -> Device)", 1000, category="gpu_memcpy")
            ids = replay.call("cudaGraphLaunch")
            for index, name in enumerate(kernels):
                replay.kernel(name, 2**index, ids)

    launches = [
        {
            "name": names[-1],
            "modules": [module] if module else [],
            "where": [],
            "definition": [index + 1, 0],
            "bytes": 0,
        }
        for index, (module, names) in enumerate(LAUNCHES)
    ]
    graph = SimpleNamespace(launches=launches, code=SimpleNamespace(path="/cache/code.py", is_captured=True))
    site = SimpleNamespace(number=0, graph=graph, paths={module: module for module, _ in LAUNCHES})
    scopes = [{"parent": 0, "name": compiled._GRAPH + "0", "kind": "signpost"}]
    scopes += [{"parent": GRAPH, "name": f"{compiled._LAUNCH}{i}", "kind": "signpost"} for i in range(len(launches))]
    notes = compiled._Notes(scopes, [site])
    notes.rewrite(replay.notes, replays_graphs=True)
    notes.rewrite(ungraphed.notes, replays_graphs=False)

    section = replay.section(
        folder / "replay.json", name="replay", calls=2, ungraphed=ungraphed.section(folder / "twin.json")
    )
    (folder / "capture.json").write_text(
        json.dumps({"device_type": "cuda", "scopes": notes.scopes, "sections": [section]})
    )
    result = sections(assemble(folder / "capture.json"))["replay"]
    assert_adds_up(result)
    return result


def own_times(section):
    return {path: row["self_us"] for path, row in modules(section).items() if row["self_us"]}


def test_kernels_of_one_name_go_to_their_own_layers_with_the_graphs_times(tmp_path):
    replay = replay_of(tmp_path, ["triton_norm", "memset32", "gemm", "triton_norm", "gemm", "triton_unknown"])
    assert own_times(replay) == {"": 1000, "a.norm": 1, "a.fc": 2 + 4, "b.norm": 8, "b.fc": 16}
    assert (replay["unattributed_us"], replay["fallback_us"]) == (32, 0)
    assert {row["module"]: row.get("code") for row in replay["operators"]}["b.norm"] == "/cache/code.py:3"


def test_a_librarys_other_kernels_stay_with_the_only_op_that_can_have_run_them(tmp_path):
    replay = replay_of(tmp_path, ["triton_norm", "split_gemm", "reduce", "triton_norm", "gemm", "triton_unknown"])
    assert own_times(replay) == {"": 1000, "a.norm": 1, "a.fc": 2 + 4, "b.norm": 8, "b.fc": 16}


def test_a_kernel_without_a_twin_stays_unattributed_under_its_own_name(tmp_path):
    replay = replay_of(tmp_path, ["triton_norm", "memset32", "gemm", "stranger", "triton_norm", "gemm"])
    assert own_times(replay) == {"": 1000, "a.norm": 1, "a.fc": 2 + 4, "b.norm": 16, "b.fc": 32}
    assert [(row["name"], row["device_us"]) for row in replay["operators"] if row["module"] is None] == [
        ("stranger", 8)
    ]
