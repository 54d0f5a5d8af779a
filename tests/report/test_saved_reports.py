"""The formats that a report is saved in, and `respool diff`."""

import csv
import json
from pathlib import Path

import pytest

from respool._cli.main import main
from respool._reports import report as reports_report
from tests.support.reports import assert_adds_up, findings, modules
from tests.support.synthetic_traces import CudaTrace

# Written by the first release. Every later one must open it, so it is never written again.
VERSION_1 = Path(__file__).parents[1] / "fuzz" / "report_seeds" / "version_1.json"


def layers(path, times):
    trace = CudaTrace()
    for name, time in times.items():
        with trace.module(name), trace.span("aten::mm"):
            trace.kernel(name, time)
    return trace.save(path)


def test_version_1_opens(read):
    stored, report = json.loads(VERSION_1.read_text()), read(VERSION_1)
    assert list(report["sections"]) == ["eager", "replay"]
    assert all(report[key] == value for key, value in stored.items() if key != "sections")
    for name, section in report["sections"].items():
        old = stored["sections"][name]
        for key, value in old.items():
            if key in ("events", "findings"):
                assert section[key] == value
            elif not isinstance(value, list):
                assert section[key] == pytest.approx(value, abs=1e-4)
        for row, old_row in zip(section["operators"], old["operators"], strict=True):
            for key, value in old_row.items():
                assert row[key] == pytest.approx(value, abs=1e-4)
        for path, row in modules(old).items():
            assert modules(section)[path] == pytest.approx(row, abs=1e-4)
        assert_adds_up(section)
    assert findings(report["sections"]["replay"], "fallback")


def test_a_later_version_is_refused_and_unknown_keys_are_not(read, refusal, tmp_path):
    stored = json.loads(VERSION_1.read_text())
    assert "format version 2, and this respool reads version 1" in refusal(json.dumps(stored | {"format_version": 2}))
    (tmp_path / "sorted.json").write_text(json.dumps(stored | {"added": {"a": [1]}}, sort_keys=True, indent=2))
    assert read(tmp_path / "sorted.json") == read(VERSION_1)


def test_depth_moves_time_up(read):
    whole, shallow = (read(VERSION_1, *flags)["sections"]["replay"] for flags in ([], ["--depth", "1"]))
    assert all("." not in path for path in modules(shallow))
    assert modules(shallow)["blocks"]["self_us"] == pytest.approx(modules(whole)["blocks"]["device_us"])


def test_every_format(tmp_path):
    report = reports_report.read([VERSION_1])
    for ending in (".json", ".md", ".csv", ".trace.json", ".HTML"):
        report.save(tmp_path / f"report{ending}")
    replay = report.to_dict()["sections"]["replay"]
    assert json.loads((tmp_path / "report.json").read_text()) == report.to_dict()
    assert "| &emsp;blocks |" in (tmp_path / "report.md").read_text()
    rows = [
        row for row in csv.DictReader((tmp_path / "report.csv").read_text().splitlines()) if row["section"] == "replay"
    ]
    assert sum(float(row["device_us"]) for row in rows) == pytest.approx(replay["device_us"], abs=0.01)
    with pytest.raises(ValueError, match="cannot tell the format of .*report.txt"):
        report.save(tmp_path / "report.txt")


def test_the_perfetto_traces_spans_nest(tmp_path):
    reports_report.read([VERSION_1]).save(tmp_path / "a.trace.json")
    spans = [
        event for event in json.loads((tmp_path / "a.trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert {span["cat"] for span in spans} == {"module", "device"}
    ends = {}
    for span in spans:
        start, end = round(span["ts"] * 1e3), round((span["ts"] + span["dur"]) * 1e3)
        stack = ends[span["pid"], span["tid"]] = [e for e in ends.get((span["pid"], span["tid"]), []) if e > start]
        assert end <= min(stack, default=end)
        stack.append(end)


def test_names_stay_text(tmp_path):
    names = ["</script><b>", "=1+1", "a|b*c*[d](e)", '"\x1b[2J\n']
    report = reports_report.read([layers(tmp_path / "in.json", dict.fromkeys(names, 5))])
    assert list(modules(report.to_dict()["sections"]["all"]))[1:] == names
    assert "\x1b" not in str(report)
    assert reports_report.render(report, "html").count("</script>") == 2
    markdown = reports_report.render(report, "md")
    assert "&lt;/script&gt;&lt;b&gt;" in markdown and r"a\|b\*c\*\[d\](e)" in markdown
    rows = list(csv.DictReader(reports_report.render(report, "csv").splitlines()))
    assert [row["module"] for row in rows] == [names[0], "'=1+1", names[2], '" [2J ']


def test_an_input_is_never_overwritten(tmp_path, capsys):
    path = layers(tmp_path / "in.json", {"a": 1})
    before = path.read_text()
    with pytest.raises(SystemExit, match="^2$"):
        main(["report", str(path), "--json", str(path)])
    assert "would overwrite an input" in capsys.readouterr().err and path.read_text() == before


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--fail-over", "60"], 0), (["--fail-over", "40"], 1)])
def test_diff_names_the_module_that_got_slower(tmp_path, capsys, flags, status):
    before = layers(tmp_path / "a.json", {"encoder": 100, "decoder": 20, "same": 50})
    after = layers(tmp_path / "b.json", {"encoder": 90, "decoder": 30, "same": 50})
    assert main(["diff", str(before), str(after), *flags]) == status
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "+50.0%" in rows["decoder"] and "-10.0%" in rows["encoder"] and "same" not in rows
    assert ("over the limit" in rows["decoder"]) == bool(status)


def test_diff_of_equal_reports_passes_and_of_unrelated_ones_is_bad_input(tmp_path, capsys):
    assert main(["diff", str(VERSION_1), str(VERSION_1), "--fail-over", "0"]) == 0
    assert main(["diff", str(VERSION_1), str(layers(tmp_path / "a.json", {"a": 1}))]) == 2
    assert "no section in common" in capsys.readouterr().err
    assert main(["diff", str(VERSION_1), str(tmp_path / "absent.json")]) == 2
    assert "absent.json: cannot be opened" in capsys.readouterr().err
