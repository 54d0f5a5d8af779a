"""Ways to look at a report's JSON."""

import pytest


def sections(report):
    return report.to_dict()["sections"]


def modules(section):
    return {row["path"]: row for row in section["modules"]}


def findings(section, kind):
    return [finding for finding in section["findings"] if finding["kind"] == kind]


def assert_adds_up(section):
    total = pytest.approx(section["device_us"], rel=1e-4)
    assert sum(row["self_us"] for row in section["modules"]) + section["unattributed_us"] == total
    assert sum(row["device_us"] for row in section["operators"]) == total
    events = [event for event in section["events"] if event.get("kind") in (None, "upload")]
    assert sum(event["duration_us"] for event in events) / section["calls"] == total
