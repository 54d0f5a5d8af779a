"""What a profile prints, and which layers it blames. The reports are made here, so their times are known."""

import json

import pytest

from respool._cli.main import main
from respool._reports.report import read
from tests.support.reports import findings, sections
from tests.support.synthetic_traces import CudaTrace

PARTS = {"attention": 100, "mlp": 300}


def profile(path, calls=3, layers=40, factor=lambda call, layer: 1, **more):
    """A stored profile of a stack of layers, and of a head that takes next to no time."""
    scopes = [{"path": ""}, {"path": "head", "parent": 0}, {"path": "layers", "parent": 0}]
    ops = []
    for layer in range(layers):
        scopes.append({"path": f"layers.{layer}", "parent": 2})
        parent = len(scopes) - 1
        for part, time in PARTS.items():
            scopes.append({"path": f"layers.{layer}.{part}", "parent": parent})
            ops.append((len(scopes) - 1, layer, f"op{part}", time))

    def section(elapsed):
        events = [
            {"scope": scope, "name": name, "duration_us": time * (1 if layer is None else factor(call, layer))}
            for call in range(calls)
            for scope, layer, name, time in [*ops, (1, None, "topk", 1)]
        ]
        return {"calls": calls, "elapsed_us": elapsed, "events": events}

    stored = {"format_version": 1, "title": "Net", "device": "GPU", "scopes": scopes, **more}
    path.write_text(json.dumps(stored | {"sections": {"eager": section(40_000), "replay": section(16_000)}}))
    return read([path])


def blamed(report):
    return [finding["module"] for finding in findings(sections(report)["eager"], "slow_layer")]


def words(report):
    return [line.split() for line in str(report).splitlines() if line]


def test_it_leads_with_elapsed_time_and_the_costliest_modules(tmp_path):
    lines = words(profile(tmp_path / "in.json"))
    assert [line[:4] for line in lines[1:4]] == [
        ["section", "elapsed", "speed-up", "ops"],
        ["eager", "40.00", "ms", "81"],
        ["replay", "16.00", "ms", "2.50x"],
    ]
    assert [line[:4] for line in lines[4:9]] == [
        ["costliest", "modules", "eager", "%"],
        ["layers.[0-39]", "16.00", "ms", "100.0%"],
        ["mlp", "12.00", "ms", "75.0%"],
        ["attention", "4.00", "ms", "25.0%"],
        ["head", "1.0", "us", "0.0%"],
    ]


def test_it_fits_on_a_screen_and_the_rest_can_be_had(tmp_path, capsys):
    fallbacks = [{"module": f"layers.{i}", "reason": f"cause {i}", "where": "net.py:1"} for i in range(40)]
    path = tmp_path / "in.json"
    report = profile(
        path, factor=lambda call, layer: 1 + 9 * (layer == 7), fallbacks=fallbacks, warnings=["Mind this."]
    )
    lines = str(report).splitlines()
    assert len(lines) <= 36 and max(map(len, lines)) <= 120
    assert "- Mind this." in lines and any("more findings" in line for line in lines)
    assert len(str(report.full()).splitlines()) > 100 and "more findings" not in str(report.full())
    for flags, expected in (([], report), (["--full"], report.full())):
        assert main(["report", str(path), *flags]) == 0
        assert capsys.readouterr().out == f"{expected}\n"
    assert main(["report", str(path), "--group-by", "category"]) == 0
    assert "Ops in eager" in capsys.readouterr().out


def test_a_slow_layer_has_a_row_of_its_own(tmp_path):
    report = profile(tmp_path / "in.json", factor=lambda call, layer: 10 if layer == 7 else 1)
    assert blamed(report) == ["layers.7"]
    assert "layers.7 takes 4.00 ms, 10.0x the median of the 40 layers in its list, over 3 samples." in str(report)
    assert {"7", "[39"} <= {line[0] for line in words(report)}


@pytest.mark.parametrize(
    ("calls", "slow_calls", "is_blamed"),
    [(1, {0}, False), (2, {0, 1}, True), (3, {1}, False), (3, {0, 2}, False), (20, set(range(1, 20)), True)],
)
def test_a_layer_is_blamed_only_on_repeated_samples(tmp_path, calls, slow_calls, is_blamed):
    report = profile(
        tmp_path / "in.json", calls, factor=lambda call, layer: 1 + 50 * (layer == 7 and call in slow_calls)
    )
    assert blamed(report) == ["layers.7"] * is_blamed


def test_a_stall_in_one_layer_does_not_hide_a_slow_one(tmp_path):
    factor = lambda call, layer: 100 if (call, layer) == (1, 3) else 10 if layer == 7 else 1  # noqa: E731
    assert blamed(profile(tmp_path / "in.json", factor=factor)) == ["layers.7"]


@pytest.mark.parametrize("steps", [1, 3])
def test_each_step_of_an_imported_trace_is_a_sample(tmp_path, steps):
    trace = CudaTrace()
    for layer in list(range(4)) * steps:
        with trace.module(f"Block_{layer}"), trace.span("aten::mm"):
            trace.kernel("mm", 500 if layer == 2 else 100)
    report = read([trace.save(tmp_path / "trace.json")])
    assert [each["module"] for each in findings(sections(report)["all"], "slow_layer")] == ["Block_2"] * (steps > 1)
