"""respool's profiler beside torch's: how much time gets a module, whether the totals agree, and what it costs.

Each workload has a process of its own, in which plain eager is timed first: any use of torch's profiler on a GPU slows
the calls that follow it. The exit status is 1 if a workload fails to run or a figure misses its target.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import respool
from benchmarks import zoo
from benchmarks.forks import in_a_fork
from respool._common.measure import WARM_UP_CALLS, Inputs, device_name, timed_call
from respool._reports.report import assemble

CALLS, TURNS = 5, 3
SLOW_LAYER = 5
LEAST_ATTRIBUTED, MOST_DIFFERENCE, MOST_SLOWDOWN = 0.99, 0.03, 1.4


class Layer(nn.Module):
    def __init__(self, width: int, rounds: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))
        self.rounds = rounds

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.rounds):
            normed = self.norm(x)
            x = x + self.down(torch.relu(self.gate(normed)) * self.up(normed))
        return x


def build(name: str, device: str, small: bool) -> zoo.Workload:
    if name != "slow_layer":
        return zoo.build(name, device, small)
    with torch.device(device):
        model = nn.Sequential(*(Layer(512, 3 if index == SLOW_LAYER else 1) for index in range(8))).eval()
    return model, lambda _: {"input": torch.randn(128, 512, device=device)}


class Reference(NamedTuple):
    """One call under torch.profiler. On the CPU the device time is the ops' own."""

    device_us: float
    elapsed_us: float
    streams: int


def rest_of(section: dict[str, Any]) -> float:
    """The seconds between a profile's calls. A GPU at its power limit may run faster after a rest."""
    starts = [event["start_us"] for event in section["events"] if event.get("kind") != "signpost"]
    return max(0.0, max(starts) - min(starts) - CALLS * section["profiled_us"]) / (CALLS - 1) / 1e6


def with_torch_profiler(
    call: Callable[[], float], device: torch.device, rest: float = 0, stacks: bool = False
) -> Reference:
    calls = 2 if stacks else CALLS
    times = []
    with torch.profiler.profile(with_stack=stacks, record_shapes=stacks) as profiler:
        for _ in range(calls):
            time.sleep(rest)
            times.append(call())
    elapsed = statistics.median(times[1:])  # the first waits for the profiler's buffers
    if device.type != "cuda":
        return Reference(sum(event.self_cpu_time_total for event in profiler.events()) / calls, elapsed, 1)
    kernels = [event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    streams = {kernel.device_resource_id() for kernel in kernels}
    return Reference(sum(kernel.duration_ns() for kernel in kernels) / 1e3 / calls, elapsed, len(streams))


def replay_in_turns(
    model: nn.Module, inputs: Inputs, call: Callable[[], float], device: torch.device, rest: float
) -> tuple[dict[str, Any], Reference]:
    """The median section and reference of a few turns each. A busy GPU warms up, and its clock then falls."""
    respool.accelerate(model, background=False)
    sections, references = [], []
    for _ in range(TURNS):
        for _ in range(WARM_UP_CALLS + 1):
            call()
        references.append(with_torch_profiler(call, device, rest))
        sections.append(respool.Profiler(CALLS, eager=False).run(model, **inputs).to_dict()["sections"]["replay"])
    return sorted(sections, key=lambda section: section["device_us"])[TURNS // 2], sorted(references)[TURNS // 2]


def streams_of(section: dict[str, Any]) -> int:
    return len({event.get("stream") for event in section["events"]})


def figures_of(section: dict[str, Any], reference: Reference) -> dict[str, Any]:
    total = section["device_us"]
    by_module = sum(row["self_us"] for row in section["modules"]) + section["unattributed_us"]
    by_op = sum(row["device_us"] for row in section["operators"])
    kept = ("device_ops", "device_us", "elapsed_us", "profiled_us", "fallback_us", "dropped_events")
    return {key: section[key] for key in kept} | {
        "attributed": 1 - section["unattributed_us"] / total,
        "shared": sum(row["device_us"] for row in section["operators"] if row["shared_by"]) / total,
        "without_op": sum(row["device_us"] for row in section["operators"] if row["name"] == row["kernel"]) / total,
        "rows_add_up": max(abs(by_module - total), abs(by_op - total)) < 1e-4 * total,
        "streams": streams_of(section),
        "rest_ms": rest_of(section) * 1e3,
        "torch_us": reference.device_us,
        "torch_streams": reference.streams,
        "blamed": [finding["module"] for finding in section["findings"] if finding["kind"] == "slow_layer"],
    }


@torch.no_grad()
def measure(name: str, device: torch.device, small: bool, rests: bool, folder: Path) -> dict[str, Any]:
    model, make_inputs = build(name, device.type, small)
    inputs = make_inputs(0)

    def call() -> float:
        return timed_call(model, inputs, device) * 1e6

    def usual_time() -> float:
        return statistics.median([call() for _ in range(2 * CALLS)][3:])

    plain = usual_time()
    start = time.perf_counter()
    report = assemble(respool.Profiler(replays=CALLS).capture(folder, model, **inputs))
    seconds = time.perf_counter() - start
    afterwards = usual_time()
    report.save(folder / "report.md")
    data = report.to_dict()

    rest = {key: rest_of(section) if rests else 0 for key, section in data["sections"].items()}
    references = {"eager": with_torch_profiler(call, device, rest["eager"])}
    after_torch = usual_time()
    with_stacks = with_torch_profiler(call, device, stacks=True).elapsed_us
    data["sections"]["replay"], references["replay"] = replay_in_turns(model, inputs, call, device, rest["replay"])
    return {
        "seconds": seconds,
        "plain_eager_us": plain,
        "slowdown": data["sections"]["eager"]["profiled_us"] / plain,
        "torch_slowdown": with_stacks / plain,
        "slowdown_afterwards": afterwards / plain,
        "torch_slowdown_afterwards": after_torch / plain,
        "torch_works_afterwards": references["eager"].device_us > 0,
        "warnings": data["warnings"],
        "sections": {key: figures_of(section, references[key]) for key, section in data["sections"].items()},
    }


def misses_of(name: str, result: dict[str, Any], device: torch.device) -> list[str]:
    checks = {"slowdown": result["slowdown"] <= MOST_SLOWDOWN, "torch.profiler": result["torch_works_afterwards"]}
    for key, section in result["sections"].items():
        checks[f"{key} attribution"] = section["attributed"] >= LEAST_ATTRIBUTED
        checks[f"{key} rows"] = section["rows_add_up"]
        checks[f"{key} dropped events"] = section["dropped_events"] == 0
        if device.type == "cuda":  # on the CPU, torch.profiler does not see fused kernels
            checks[f"{key} total"] = (
                abs(section["device_us"] - section["torch_us"]) <= MOST_DIFFERENCE * section["torch_us"]
            )
        if name == "slow_layer":
            checks[f"{key} blame"] = section["blamed"] == [str(SLOW_LAYER)]
    return [check for check, passed in checks.items() if not passed]


def show(name: str, result: dict[str, Any]) -> None:
    print(
        f"{name}: profiled in {result['seconds']:.1f} s; eager takes {result['slowdown']:.2f}x of its plain "
        f"{result['plain_eager_us']:.0f} us (torch.profiler with stacks: {result['torch_slowdown']:.2f}x), and "
        f"{result['slowdown_afterwards']:.2f}x afterwards (torch.profiler: {result['torch_slowdown_afterwards']:.2f}x)"
    )
    for key, section in result["sections"].items():
        print(
            f"  {key:<7}{section['device_ops']:.0f} ops, {section['device_us']:.1f} us on {section['streams']} streams "
            f"(torch.profiler: {section['torch_us']:.1f} on {section['torch_streams']}); "
            f"{section['attributed']:.2%} has a module, "
            f"{section['shared']:.1%} is shared; {section['dropped_events']} dropped; blamed: {section['blamed']}"
        )
    for warning in result["warnings"]:
        print(f"  {warning}")
    print(f"  missed: {', '.join(result['misses']) or 'nothing'}", flush=True)


def main() -> int:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking the driver for a GPU would spoil it for a fork
    names = ["slow_layer", *zoo.MODELS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiling", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="shrink the models, for a CPU")
    parser.add_argument("--rests", action="store_true", help="give torch.profiler the pauses that a profile has")
    parser.add_argument("--json", type=Path, metavar="OUT", help="save the figures, after each model")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each model's raw traces and its report")
    args = parser.parse_args()

    device = torch.device(args.device)
    results: dict[str, Any] = {}
    title = in_a_fork(device_name, device)
    print(f"{title}; torch {torch.__version__}; means of {CALLS} calls", flush=True)
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            try:
                build(name, "meta", small=True)  # for its imports
                result = results[name] = in_a_fork(measure, name, device, args.small, args.rests, folder)
                result["misses"] = misses_of(name, result, device)
                show(name, result)
            except Exception:
                results[name] = {"misses": ["it failed"], "error": traceback.format_exc()}
                print(f"{name} failed:\n{results[name]['error']}", flush=True)
        if args.json:
            args.json.write_text(json.dumps({"device": title, "models": results}, indent=1))
    return int(any(result["misses"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
