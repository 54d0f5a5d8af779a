"""Models under torchrun: two ranks on gloo over loopback, and one on NCCL."""

import json
import os
import subprocess
import sys

from respool._cli.main import main


def test_ranks_equal_eager_and_their_reports_merge(device, tmp_path, capsys):
    ranks = 2 if device == "cpu" else 1
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launch, "-m", "tests.support.ranks", device, tmp_path],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed") == 9 * ranks
    if ranks == 1:
        return

    merged = tmp_path / "merged.json"
    assert main(["report", str(tmp_path / "rank1.json"), str(tmp_path / "rank0.json"), "--json", str(merged)]) == 0
    assert "slowest rank" in capsys.readouterr().out.lower()
    for name in ("eager", "replay"):
        rows = {row["path"]: row for row in json.loads(merged.read_text())["slowest_ranks"][name]}
        alone = [json.loads((tmp_path / f"rank{rank}.json").read_text())["sections"][name] for rank in range(ranks)]
        for path in ("before", "after"):
            times = [next(row["device_us"] for row in section["modules"] if row["path"] == path) for section in alone]
            assert rows[path]["rank"] == times.index(max(times))
            assert abs(rows[path]["device_us"] - max(times)) < 1
