"""Wan 2.1 14B from its file, within a budget on the GPU and one on the host.

python -m benchmarks.from_file FILE [--budget 8GB] [--host-budget 8GB] [--small]

The file gets 28.6 GB of random weights unless it exists. Each run is a process of its own. The host's peak is the
process's resident set, with torch's libraries and without the system's cache of the file. The reference loads the
whole model to the GPU, and runs it eager.
"""

import argparse
import hashlib
import json
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

import respool
from benchmarks.forks import in_a_fork
from benchmarks.streaming_worker import DriverMemory, realistic_values, settle, wan_14b, without_the_driver
from respool._common.measure import device_name, timed_call


def write_checkpoint(model: torch.nn.Module, path: Path) -> None:
    """One tensor at a time, which the safetensors package cannot do."""
    header, end = {}, 0
    for name, weight in model.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + weight.nbytes]}
    pool = realistic_values(1 << 24)
    pool = pool.repeat(max(weight.numel() for weight in model.parameters()) // len(pool) + 2)
    with open(path, "wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for index, weight in enumerate(model.state_dict().values()):
            values = pool[index * 997 :][: weight.numel()]
            file.write((values + 1 if weight.dim() == 1 else values).view(torch.int16).numpy().data)


@torch.no_grad()
def measure(model: Any, inputs: dict[str, Any], path: Path, **budgets: str) -> dict[str, str]:
    gpu, memory = torch.device("cuda"), DriverMemory()
    with memory:
        start = time.perf_counter()
        respool.load_weights(model, path, gpu, **budgets, progress=False)
        inputs = {name: value.cuda() if torch.is_tensor(value) else value for name, value in inputs.items()}
        timed_call(model, inputs, gpu)
        first = time.perf_counter() - start
        if budgets:
            settle(model, inputs)
        step = statistics.median(timed_call(model, inputs, gpu) for _ in range(3))
        digest = hashlib.sha256(model(**inputs)[0].cpu().contiguous().view(torch.int16).numpy()).hexdigest()
    usage = respool.explain(model).to_dict()["memory"] if budgets else {}
    return {
        "run": f"{budgets['budget']} and {budgets['host_budget']}" if budgets else f"eager, {device_name(gpu)}",
        "GPU's peak MB": f"{memory.peak / 1e6:.0f}",
        "host's peak MB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f}",
        "to the first result s": f"{first:.1f}",
        "step ms": f"{step * 1e3:.0f}",
        **{f"{part} MB": f"{usage.get(f'{part}_bytes', 0) / 1e6:.0f}" for part in ("streamed", "uploaded", "pinned")},
        "digest": digest[:12],
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.from_file", description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--budget", default="8GB")
    parser.add_argument("--host-budget", default="8GB")
    parser.add_argument("--small", action="store_true", help="one layer, to try the benchmark")
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with without_the_driver(), respool.meta_init():
        model, make_inputs = wan_14b("cpu", torch.bfloat16, options.small)
    model.to(torch.bfloat16).eval()
    if not options.file.exists():
        write_checkpoint(model, options.file)
    rows = [
        in_a_fork(lambda budgets=budgets: measure(model, make_inputs(0), options.file, **budgets), timeout=600)
        for budgets in ({}, {"budget": options.budget, "host_budget": options.host_budget})
    ]
    print("|", " | ".join(rows[0]), "|\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print("|", " | ".join(row.values()), "|")
    return int(rows[0]["digest"] != rows[1]["digest"])


if __name__ == "__main__":
    sys.exit(main())
