"""The `respool` command, and the benchmark commands."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import respool
from benchmarks import run, zoo
from respool._cli import demo as demo_module
from respool._cli import doctor
from respool._cli.main import main
from respool._common.measure import snapshot
from respool._loader import load as loader_load

CHECKOUT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=CHECKOUT, capture_output=True, text=True)


def unavailable(**_):
    raise loader_load.EngineUnavailable("no compiler. Install one.")


@pytest.fixture
def demo(monkeypatch, tmp_path):
    monkeypatch.setattr(demo_module, "_TIMING_SECONDS", 0)
    return lambda device="cpu": main(["demo", "--device", device, "--out", str(tmp_path / "report.md")])


def test_help_lists_the_commands_without_importing_torch():
    result = python("-X", "importtime", "-m", "respool", "--help")
    assert result.returncode == 0
    assert all(command in result.stdout for command in ("demo", "doctor", "build"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["fly"], "invalid choice: 'fly'"),
        (["demo", "--device", "tpu"], "invalid choice: 'tpu'"),
        (["demo", "--out", "no/such/report.md"], "the folder no/such does not exist"),
        (["demo", "--out", "."], "is a folder"),
    ],
)
def test_bad_usage_exits_with_2(capsys, arguments, message):
    with pytest.raises(SystemExit, match="^2$"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_demo_replays_with_the_same_bits(demo, capsys, tmp_path, device):
    assert demo(device) == 0
    assert "same bits  8 of 8" in capsys.readouterr().out
    report = (tmp_path / "report.md").read_text()
    assert "| same bits | 8 of 8" in report and "| replayed | 8 of 8" in report
    assert "## Ops in replay" in report and '"title":"Transformer"' in (tmp_path / "report.profile.html").read_text()


def test_demo_fails_when_nothing_replays(demo, monkeypatch, capsys):
    monkeypatch.setattr(respool, "explain", lambda model: SimpleNamespace(to_dict=lambda: {"replayed_calls": 0}))
    assert demo() == 1
    assert "only 0 of 8 warm calls were replayed" in capsys.readouterr().err


def test_demo_fails_when_the_bits_differ(demo, monkeypatch, capsys):
    accelerate = respool.accelerate

    def accelerate_wrongly(model, **options):
        model.head.bias.add_(1e-3)
        return accelerate(model, **options)

    monkeypatch.setattr(respool, "accelerate", accelerate_wrongly)
    assert demo() == 1
    assert "the bits differ from eager's on 8 of 8" in capsys.readouterr().err


def test_demo_on_a_gpu_that_is_not_there_is_bad_input(demo, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="^2$"):
        demo("cuda")
    assert "torch sees no GPU" in capsys.readouterr().err


def test_build_prints_the_engine(capsys):
    assert main(["build"]) == 0
    assert capsys.readouterr().out == f"{loader_load.load().__file__}\n"


@pytest.mark.parametrize("command", ["build", "demo"])
def test_no_engine_exits_with_1_and_the_reason(monkeypatch, capsys, command):
    monkeypatch.setattr(loader_load, "load", unavailable)
    monkeypatch.setattr(loader_load, "build_if_missing", unavailable)
    assert main([command]) == 1
    assert capsys.readouterr().err == "respool: no compiler. Install one.\n"


def test_doctor_finds_this_install_healthy(capsys):
    engine = loader_load.load()
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in (torch.__version__, engine.__file__, "kernel cache", "No problems"))


@pytest.mark.parametrize(("value", "disables"), [("1", True), ("yes", True), ("0", False), ("", False)])
def test_doctor_warns_of_every_value_that_disables(value, disables, monkeypatch):
    monkeypatch.setenv("RESPOOL_DISABLE", value)
    assert (f"RESPOOL_DISABLE={value} turns" in str(doctor.diagnose())) == disables


def test_doctor_gives_the_fix_for_an_unsupported_torch(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "2.4.0")
    assert main(["doctor"]) == 1
    assert "problem: torch 2.4.0 is not supported" in capsys.readouterr().out


def test_doctor_lists_all_that_stands_before_a_build(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "load_existing", lambda: None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("RESPOOL_CACHE_DIR", f"{__file__}/cache")
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert all(part in output for part in ("Run `respool build`", "no-such-compiler", "cannot be written"))


@pytest.mark.parametrize(
    ("gpus", "self_test", "status", "message"),
    [
        ([], None, 0, "No problems"),
        (["a GPU"], None, 1, "problem: CUDA kernels cannot be fused: no NVRTC"),
        ([], "the key is taken", 1, "problem: models run eager on this torch: the key is taken"),
    ],
)
def test_doctor_reports_what_the_engine_says(monkeypatch, capsys, tmp_path, gpus, self_test, status, message):
    cuda = dict(driver=True, nvrtc=None, problem="no NVRTC", kernel_cache=str(tmp_path))
    engine = SimpleNamespace(__file__="_engine.so", self_test=lambda: self_test, cuda_status=lambda: cuda)
    monkeypatch.setattr(doctor, "load_existing", lambda: engine)
    monkeypatch.setattr(doctor, "_gpus", lambda: gpus)
    assert main(["doctor"]) == status
    assert message in capsys.readouterr().out


def test_snapshots_compare_raw_bytes():
    zero, nan = torch.zeros(2, dtype=torch.bfloat16), torch.tensor(float("nan"))
    assert snapshot({"a": (nan, None, zero[:0])}) == snapshot({"a": (nan.clone(), None, zero[:0])})
    assert snapshot(zero) != snapshot(-zero)
    assert snapshot(zero) != snapshot(zero.half())
    assert snapshot(zero) != snapshot(zero.view(1, 2))
    with pytest.raises(TypeError, match="cannot compare the bits of a str"):
        snapshot("text")


def test_the_benchmark_offers_the_whole_zoo():
    assert tuple(zoo.MODELS) == run.MODELS


def test_the_benchmark_measures_a_workload(tmp_path):
    arguments = ["--small", "--device", "cpu", "--models", "llama", "--runners", "respool", "fast", "floor"]
    result = python("-m", "benchmarks.run", *arguments, "--json", str(tmp_path / "out.json"))
    assert result.returncode == 0, result.stdout + result.stderr
    eager, ours, fast, floor = json.loads((tmp_path / "out.json").read_text())
    assert (eager["runner"], ours["runner"]) == ("eager", "respool")
    assert ours["same_bits"] and ours["warm_calls_replayed"] and ours["median_ms"] > 0
    assert fast["warm_calls_replayed"] and 0 < fast["float64_error"] == eager["float64_error"] < 1e-5
    median, low, high = fast["against_exact"]
    assert -1 < low <= median <= high and low < high and f"in turns with exact, {median:+.2%}" in result.stdout
    assert floor["median_ms"] > 0
    assert all(text in result.stdout for text in ("eager / respool", "respool / floor", "geomean"))


def test_the_benchmark_gives_up_at_its_deadline(tmp_path):
    arguments = ["--small", "--device", "cpu", "--models", "bert", "--runners", "all", "--deadline", "0.1"]
    result = python("-m", "benchmarks.run", *arguments, "--together", str(tmp_path / "lock"))
    assert result.returncode == 1 and result.stdout.count("not finished by the deadline") == 8, result.stderr


def test_the_host_bound_benchmark_replays():
    result = python("-m", "benchmarks.host_bound", "--depth", "8")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "bits equal" in result.stdout
