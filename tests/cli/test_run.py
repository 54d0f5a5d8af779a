"""`respool run`, beside plain Python on the same script."""

import json
import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.budgets import MARGIN

ECHO = "import sys\nprint(__name__, __file__, sys.argv, sys.path[0], 'torch' in sys.modules)\n"
MODELS = """
import hashlib, os, sys, weakref
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(12)))

    def forward(self, x):
        return nn.Softmax(-1)(self.layers(x).relu() * 2 + torch.ones(1).to(x.device))

class Chatty(Net):
    def forward(self, x):
        print("chat")
        return super().forward(x)

class Trained(Net):
    pass

def show(tensor):
    print(hashlib.sha256(tensor.detach().cpu().numpy().tobytes()).hexdigest())

torch.manual_seed(0)
print(torch.get_num_threads())
"""


def write(folder, name, *parts):
    (folder / name).write_text("".join(map(textwrap.dedent, parts)))
    return name


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=600)


def run_beside_python(folder, options, *command):
    """Returns the standard error."""
    plain, ours = python(folder, *command), python(folder, "-m", "respool", "run", *options, *command)
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode), ours.stderr
    assert plain.stdout, plain.stderr
    return ours.stderr


@pytest.mark.parametrize("start", [["echo.py"], ["-m", "echo"]])
@pytest.mark.parametrize("arguments", [[], ["--p", "-h", "--budget", "x", "-m"], ["--", "a", "--", ""]])
def test_the_arguments_are_the_scripts(tmp_path, start, arguments):
    write(tmp_path, "echo.py", ECHO)
    assert "did not import torch" in run_beside_python(tmp_path, ["--precision", "exact"], *start, *arguments)


@pytest.mark.parametrize(
    "ending", ["sys.exit(3)", "sys.exit('why')", "import neighbour", "import absent", "raise KeyboardInterrupt"]
)
def test_it_ends_as_the_script_does(tmp_path, ending):
    (tmp_path / "folder").mkdir()
    write(tmp_path, "folder/neighbour.py", "raise KeyError('from next door')")
    errors = run_beside_python(tmp_path, [], write(tmp_path, "folder/echo.py", ECHO, ending))
    if ending == "import neighbour":
        assert "KeyError: 'from next door'" in errors and "runpy" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script"),
        (["absent.py"], "cannot read the script absent.py"),
        (["-m", "absent"], "No module named absent"),
        (["--budget", "6", "echo.py"], "'6' is ambiguous"),
        (["--precision", "best", "echo.py"], "invalid choice: 'best'"),
        (["--profile", "out.txt", "echo.py"], "cannot tell the format of out.txt"),
        (["--audit-device", "absent/log", "echo.py"], "the folder absent does not exist"),
        (["--inspect-compile", "echo.py/x", "echo.py"], "echo.py/x: Not a directory"),
    ],
)
def test_bad_usage_fails_before_the_script_runs(tmp_path, arguments, message):
    write(tmp_path, "echo.py", ECHO)
    result = python(tmp_path, "-m", "respool", "run", *arguments)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_models_without_grad_replay_and_are_profiled(tmp_path, device):
    body = """
    net, chatty, trained = Net().to(sys.argv[1]), Chatty(8), Trained(8)
    for step in range(9):
        trained(torch.randn(2, 8)).square().sum().backward()
        with torch.no_grad():
            show(net(torch.randn(2, 256).to(sys.argv[1])))
            if step < 2:
                show(chatty(torch.randn(2, 8)))
    with torch.no_grad():
        print(len(torch.fx.symbolic_trace(nn.Sequential(Trained(8).layers)).graph.nodes))
        if hasattr(torch.jit, "trace"):
            print(len(list(torch.jit.trace(Trained(8).layers, torch.ones(8), check_trace=False).inlined_graph.nodes())))
    show(trained.layers[0].weight.grad)
    alive = weakref.ref(net)
    del net
    print(alive() is None)
    os.chdir("/")
    """
    errors = run_beside_python(tmp_path, ["--profile", "out.json"], write(tmp_path, "job.py", MODELS, body), device)
    assert re.search(r"Net replayed [6-9] of 9 calls whole", errors), errors
    assert "Chatty runs eager: it calls print" in errors and "Trained" not in errors
    for name in ("out.json", "out.Chatty.json"):
        assert json.loads((tmp_path / name).read_text())["sections"]["eager"]["device_us"] > 0


def test_models_share_a_budget_from_their_way_to_the_device(tmp_path, device):
    body = """
    device, width = sys.argv[1], int(sys.argv[2])
    first, second = Net(width).to(device, torch.float64), Net(width).double()
    second = second.cuda() if device == "cuda" else second
    print(torch.cuda.max_memory_allocated() if device == "cuda" else 0, "bytes allocated", file=sys.stderr)
    with torch.no_grad():
        for _ in range(8):
            show(second.layers(first(torch.randn(2, width).double().to(device))))
    """
    width = 1792 if device == "cuda" else 256
    weights = 12 * 8 * width**2  # of each
    script = write(
        tmp_path, "job.py", "import os\n", "os.environ['CUDA_VISIBLE_DEVICES'] = ''\n" * (device == "cpu"), MODELS, body
    )
    errors = run_beside_python(tmp_path, ["--budget", f"{weights + 2 * MARGIN[device]}"], script, device, str(width))
    assert int(re.search(r"(\d+) bytes allocated", errors)[1]) < weights / 4
    assert re.search(r"Net replayed [1-5] of 8 calls whole", errors), errors
    assert errors.count("\nrespool: budget") == 1 and "of their weights are streamed" in errors


def test_it_audits_the_default_device_and_inspects_compiles(tmp_path):
    body = """
    net, compiled = Net(8), torch.compile(Net(8), backend="eager", fullgraph=True)
    with torch.no_grad():
        show(net(torch.randn(2, 8)) + compiled(torch.randn(2, 8)))
    raise KeyError
    """
    options = ["--audit-device", "audit.log", "--inspect-compile", "compiled"]
    errors = run_beside_python(tmp_path, options, write(tmp_path, "job.py", MODELS, body))
    assert "relied on the default device" in errors and "OptimizedModule" not in errors
    log = (tmp_path / "audit.log").read_text()
    assert "raised KeyError\tjob.py" in log and re.search(r"torch.ones\t.*job.py:\d+\tforward", log)
    assert "forward" in (tmp_path / "compiled" / "index.html").read_text()


def profile_in(path):
    return json.loads(path.read_text())


def paths_in(section):
    return {row["path"] for row in section["modules"] if row["device_us"] > 0}


def test_a_profile_watches_the_scripts_own_calls(tmp_path, device):
    body = """
    import itertools, random, threading, traceback

    class Once(Net):
        ticket = itertools.count()

        def forward(self, x):
            os.write(1, b"written\\n")
            return super().forward(x) + next(self.ticket) + random.random()

    class Failing(Net):
        def forward(self, x):
            raise KeyError("on purpose")

    class Served(Net):
        pass

    def serve(results):
        with torch.no_grad():
            results += [served(ones) for _ in range(12)]

    random.seed(0)
    device = sys.argv[1]
    net, once, failing, served, ones = Net(8).to(device), Once(8), Failing(8), Served(8), torch.ones(2, 8)
    with torch.no_grad():
        show(once(ones))
        for step in range(30):
            show(net(torch.randn(2, 8).to(device)))
            if step == 0 and device == "cpu" and os.fork() == 0:
                net(ones)
                os._exit(0)
        try:
            failing(ones)
        except KeyError as error:
            print(repr(error), traceback.extract_tb(error.__traceback__)[-1].name)
    results = []
    threads = [threading.Thread(target=serve, args=(results,)) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    show(torch.stack(results))
    print(next(Once.ticket), random.random(), torch.rand(1))
    """
    errors = run_beside_python(tmp_path, ["--profile", "out.json"], write(tmp_path, "job.py", MODELS, body), device)
    assert re.search(r"Net replayed 2[0-7] of 30 calls whole", errors), errors
    assert "Failing was not profiled: each of its calls failed" in errors
    net, once, served = (profile_in(tmp_path / f"out{tag}.json") for tag in ("", ".Once", ".Served"))
    assert net["warnings"] == [] and list(net["sections"]) == ["eager", "replay"]
    for section in (*net["sections"].values(), *once["sections"].values(), served["sections"]["replay"]):
        assert {f"layers.{index}" for index in range(12)} <= paths_in(section)
        assert section["unattributed_us"] == section["dropped_events"] == section["fallback_us"] == 0
        assert sum(op["flops"] or 0 for op in section["operators"]) == pytest.approx(12 * 2 * 2 * 8 * 8)
    assert net["sections"]["replay"]["device_ops"] < net["sections"]["eager"]["device_ops"]
    assert list(once["sections"]) == ["eager"] and "There is no replay section" in " ".join(once["warnings"])


def test_a_profile_gives_way_to_the_scripts_own(tmp_path):
    body = """
    from torch.profiler import profile, schedule

    def count(profiler):
        names = [event.name for event in profiler.events()]
        print(names.count("aten::cumsum"), sum("respool#" in name for name in names))

    class Inside(Net):
        def forward(self, x):
            x = super().forward(x)
            with profile() as profiler:
                x = x.cumsum(0)
            count(profiler)
            return x

    class Covered(Net):
        pass

    class Scheduled(Net):
        pass

    x = torch.ones(2, 8)
    net, inside, covered, scheduled = Net(8), Inside(8), Covered(8), Scheduled(8)
    with torch.no_grad():
        with profile() as profiler:
            covered(x).cumsum(0)
            net(x).cumsum(0)
        count(profiler)
        with profile(schedule=schedule(wait=1, warmup=2, active=2, repeat=1), on_trace_ready=count) as profiler:
            for _ in range(9):
                scheduled(x).cumsum(0)
                profiler.step()
        for _ in range(10):
            show(net(x))
        show(inside(x) + inside(x))
    """
    errors = run_beside_python(tmp_path, ["--profile", "out.json"], write(tmp_path, "job.py", MODELS, body))
    for title in ("Inside", "Covered"):
        assert f"{title} was not profiled: the script was using torch's profiler" in errors
    for name in ("out.json", "out.Scheduled.json"):
        sections = profile_in(tmp_path / name)["sections"]
        assert list(sections) == ["eager", "replay"]
        assert all("layers.11" in paths_in(section) for section in sections.values())
