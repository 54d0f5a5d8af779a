"""explain tells of an op whose fused form has failed its trial."""

import json
import os
import subprocess
import sys

import torch

from respool._loader.load import engine

PROGRAM = """
import json, sys
import respool, torch

def forward(x):
    for _ in range(14):
        x = (x.abs() * 2 + 1).neg() @ x.new_ones(8, 8)
    return x

told = []
for sizes in ([5] * 6, [5] * 6, range(5, 17)):  # a plan, another with the verdicts in memory, and a script
    fast = respool.accelerate(forward, background=False)
    for size in sizes:
        x = torch.randn(size, 8, device=sys.argv[1])
        assert torch.equal(fast(x), forward(x))
    told.append(respool.explain(fast).to_dict() | {"text": str(respool.explain(fast))})
print(json.dumps(told))
"""


def digest(value):
    """FNV-1a, as in src/base/disk_cache.cpp."""
    number = 0xCBF29CE484222325
    for byte in value:
        number = (number ^ byte) * 0x100000001B3 % 2**64
    return b"%016x" % number


def test_a_failure_is_told_wherever_its_verdict_comes_from(tmp_path, device):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run():
        command = [sys.executable, tmp_path / "program.py", device]
        variables = os.environ | {"RESPOOL_CACHE_DIR": str(tmp_path), "RESPOOL_ENGINE": engine().__file__}
        return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)

    passed = run()
    assert all(each["failed_trials"] == [] and "trial" not in each["text"] for each in passed)
    assert "abs" in passed[0]["kernels"][0]["ops"]

    stored = [path for path in (tmp_path / "verdicts").iterdir() if b"\nabs " in path.read_bytes()]
    assert stored
    for path in stored:
        path.write_bytes(path.read_bytes()[:-17] + digest(b"-1") + b"-1")
    plan, again, script = run()
    where = f"{tmp_path / 'program.py'}:7"
    failed = {"op": "abs", "dtype": "float32", "device": str(torch.empty(0, device=device).device), "where": where}
    assert plan["failed_trials"] == again["failed_trials"] == [failed]
    assert "Fusion failed its trial for abs in float32 (program.py:7)" in plan["text"]
    assert "results are right" in plan["text"] and plan["replayed_calls"] == 3
    assert plan["kernels"] and all("abs" not in kernel["ops"] for kernel in plan["kernels"])
    assert (script["plans"], script["failed_trials"]) == (0, [failed | {"where": ""}])
