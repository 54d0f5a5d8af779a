"""`respool report` on synthetic ops_perf_results files."""

import gzip

import pytest

from tests.support.reports import assert_adds_up, modules
from tests.support.synthetic_traces import device_op, signpost, tenstorrent_text

HOST_OP = {"OP CODE": "torch.topk", "OP TYPE": "python_fallback", "HOST DURATION [ns]": 7000}
ROWS = [
    device_op("Tilize", 1000),
    signpost("block"),
    device_op("Matmul", "20000.0", shapes=((32, 64), (64, 128), (32, 128))),
    HOST_OP,
    signpost("block"),
    device_op("Untilize", 4000, gap="250.5"),
    signpost("end"),
]


@pytest.fixture
def read_rows(read, tmp_path):
    def run(rows, *flags):
        (tmp_path / "ops.csv").write_bytes(rows if isinstance(rows, bytes) else tenstorrent_text(rows).encode())
        return read(tmp_path / "ops.csv", *flags)

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (3, 25, 7)),
        (["--start-signpost", "block"], (2, 24, 7)),
        (["--end-signpost", "block"], (1, 1, 0)),
        (["--start-signpost", "block", "--end-signpost", "block"], (1, 20, 7)),
        (["--start-signpost", "block", "--ignore-signposts"], (3, 25, 7)),
        (["--no-host-ops"], (3, 25, 0)),
        (["--id-range", "4-5"], (1, 20, 7)),
        (["--id-range", "-4"], (2, 21, 0)),
        (["--id-range", "6-"], (1, 4, 0)),
    ],
)
def test_selection(read_rows, flags, expected):
    section = read_rows(ROWS, *flags)["sections"]["all"]
    assert (section["device_ops"], section["device_us"], section["host_us"]) == expected
    assert_adds_up(section)


def test_layout_flags(read_rows, capsys):
    read_rows(ROWS, "--print-signposts", "--group-by", "memory", "--min-percentage", "20")
    text = capsys.readouterr().out
    assert "Matmul (DRAM_INTERLEAVED)" in text and "(2 more)" in text and "ops to the next" in text
    read_rows(ROWS, "--group-by", "category")
    assert "\nlayout " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "session", "first"), [([], "", "Early"), (["--tracing-mode"], "", "Late"), ([], "1.0", "Late")]
)
def test_rows_go_by_time_unless_they_were_replayed(read_rows, flags, session, first):
    late = device_op("Late", 1000) | {"HOST START TS": 9000, "METAL TRACE REPLAY SESSION ID": session}
    assert read_rows([late, device_op("Early", 1000)], *flags)["sections"]["all"]["events"][0]["name"] == first


def test_devices_merge_by_position(read_rows):
    times = {0: (1000, 2000), 1: (3000, 6000)}
    rows = [device_op(name, t, device=d) for d in times for name, t in zip(("Add", "AllGather"), times[d], strict=True)]
    assert [event["duration_us"] for event in read_rows(rows)["sections"]["all"]["events"]] == [3, 4]
    assert read_rows(rows, "--no-merge-devices")["sections"]["all"]["device_us"] == 12


def test_utilisation(read_rows):
    window = {"ATTRIBUTES": "{'sliding_window_config': 'window_hw=(3;3)'}"}
    convolution = device_op("Conv2dDeviceOperation", 10_000, shapes=((900, 32), (288, 64), (784, 64)), **window)
    ops = {op["name"]: op for op in read_rows([*ROWS, convolution])["sections"]["all"]["operators"]}
    core = 4096 * 1350 / 2  # a Blackhole core's FLOPs a microsecond at HiFi2
    assert ops["Matmul"]["matmul_share"] == pytest.approx(2 * 32 * 64 * 128 / (10 * core) / 20, abs=1e-6)
    assert ops["Matmul"]["bandwidth_share"] == pytest.approx(2 * (2048 + 8192 + 4096) / 512e3 / 20, abs=1e-6)
    assert ops["Conv2dDeviceOperation"]["matmul_share"] == pytest.approx(
        2 * 784 * 288 * 64 / (130 * core) / 10, abs=1e-6
    )


def passes(replay):
    eager = [signpost("m:backbone"), signpost("c:stem"), device_op("Conv", 9000), signpost("c:pool")]
    eager += [device_op("Pool", 8000), signpost("m:head"), signpost("c:out"), device_op("Matmul", 7000)]
    return [signpost("eager"), *eager, signpost("eager_end"), signpost("trace"), *replay, signpost("trace_end")]


REPLAY = [device_op("Conv", 3000), device_op("Pool", 2000), device_op("Matmul", 1000)]


def test_replays_take_their_modules_from_eager(read_rows):
    report = read_rows(passes(REPLAY * 2))
    replay = report["sections"]["replay"]
    times = {path: row["device_us"] for path, row in modules(replay).items()}
    assert times == {"": 6, "backbone": 5, "backbone.stem": 3, "backbone.pool": 2, "head": 1, "head.out": 1}
    assert (replay["calls"], replay["unattributed_us"], report["warnings"]) == (2, 0, [])
    assert modules(report["sections"]["eager"])["backbone"]["device_us"] == 17


@pytest.mark.parametrize("other", [device_op("Halo", 2000), device_op("Pool", 2000, shapes=((64, 64),))])
def test_a_replay_that_parts_from_eager_says_where(read_rows, other):
    report = read_rows(passes([REPLAY[0], other, REPLAY[2]]))
    assert "parts from eager at its op 2" in report["warnings"][0] and "(id 14)" in report["warnings"][0]
    assert report["sections"]["replay"]["unattributed_us"] == 3


TEXT = tenstorrent_text(ROWS)
SAVED_AGAIN = {
    "a BOM": ("\ufeff" + TEXT).encode(),
    "semicolons and decimal commas": tenstorrent_text(ROWS, ";").replace(".0;", ",0;").replace(".5;", ",5;").encode(),
    "tabs": tenstorrent_text(ROWS, "\t").encode(),
    "a title": ("Run of Monday,,\r\n\r\n" + TEXT).encode(),
    "empty rows": TEXT.replace("\r\n", "\n,,,\n\n").encode(),
    "a header in lower case": TEXT.replace(TEXT.partition("\r")[0], TEXT.partition("\r")[0].lower()).encode(),
    "types in upper case": TEXT.replace("tt_dnn_device", "TT_DNN_DEVICE").replace("signpost", "SIGNPOST").encode(),
    "gzip": gzip.compress(TEXT.encode()),
}


@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_a_file_that_was_saved_again_gives_the_same(read_rows, change):
    assert read_rows(SAVED_AGAIN[change]) == read_rows(ROWS)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT[: TEXT.index("Untilize") + 30], "7: the file is cut short"),
        (
            TEXT.replace("20000.0", '"20,000"'),
            "4: DEVICE KERNEL DURATION [ns] is 20,000, which may hold a decimal mark",
        ),
        (TEXT.replace("20000.0", "20 us"), '4: DEVICE KERNEL DURATION [ns] is "20 us"'),
        (TEXT.replace("DEVICE KERNEL", "KERNEL"), "1: the header lacks the column DEVICE KERNEL DURATION"),
        (TEXT + TEXT, "9: the header is here again"),
        (TEXT.partition("\n")[0] + "\n", "2: the file has a header and no rows"),
        (TEXT.encode("utf-16"), "1: the file is in UTF-16"),
        (b"PK\x03\x04rest", "1: the file is a zip archive or a workbook"),
        ("name,age\nAda,36\n", "1: this is not a respool report"),
        ("", "1: the file is empty"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_line(refusal, contents, message):
    assert refusal(contents).startswith(message)


def test_a_missing_signpost_lists_those_that_exist(refusal):
    assert 'no signpost "blok". The signposts include "block", "end"' in refusal(TEXT, "--start-signpost", "blok")


def test_impossible_timings_are_flagged(read_rows):
    report = read_rows([device_op("A", 1000), device_op("B", 10**16), device_op("C", 2000, gap=-5), device_op("D", "")])
    assert (report["sections"]["all"]["device_us"], len(report["warnings"])) == (3, 3)
    assert any("impossible duration" in line and "id 3" in line for line in report["warnings"])
    assert any("impossible gap" in line and "id 4" in line for line in report["warnings"])


def test_what_is_not_known_is_not_guessed(read_rows):
    report = read_rows([ROWS[2] | {"INPUT_1_DATATYPE": ""}, ROWS[0] | {"OP TYPE": "tt_dnn_devise"}])
    assert report["sections"]["all"]["bandwidth_share"] is None
    assert "1 op has an unknown OP TYPE" in report["warnings"][0]
