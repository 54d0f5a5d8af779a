"""What inspection adds to compile time, and how much of a compiled model's kernel time gets a module.

The exit status is 1 if a workload fails to run or a figure misses its target.
"""

import argparse
import contextlib
import gc
import json
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import respool
from benchmarks import zoo
from benchmarks.overhead import overhead
from respool._common.measure import device_name
from respool._reports.report import assemble

CALLS = 3
LEAST_ATTRIBUTED, MOST_ADDED = 0.95, 0.10
LARGEST_ARCHIVE = 15e6


def compile_seconds(model: torch.nn.Module, inputs: dict[str, Any], folder: Path | None) -> tuple[float, float]:
    """Of a first call, with the writing of the folder: elapsed, and on this process's CPU."""
    torch.compiler.reset()
    gc.collect()
    start = time.perf_counter(), time.process_time()
    with respool.inspect_compile(folder) if folder else contextlib.nullcontext():
        torch.compile(model)(**inputs)
    return time.perf_counter() - start[0], time.process_time() - start[1]


def measure_overhead(name: str, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """A miss still finds its kernels' binaries, which leaves out the time that inspection cannot add to."""
    model, make_inputs = zoo.build(name, args.device, args.small)
    inputs = make_inputs(0)
    compile_seconds(model, inputs, folder)
    result: dict[str, Any] = {"misses": []}
    for cache in ("miss", "hit"):
        times: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        for turn in range(2 * args.rounds):
            for graphs in ("fxgraph", "aotautograd") if cache == "miss" else ():
                shutil.rmtree(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]) / graphs, ignore_errors=True)
            inspects = turn % 4 in (1, 2)
            times[inspects].append(compile_seconds(model, inputs, folder if inspects else None))
        for index, clock in enumerate(("elapsed", "cpu")):
            without, with_it = ([clocks[index] for clocks in times[side]] for side in (False, True))
            plain, inspected = statistics.median(without), statistics.median(with_it)
            added = overhead(with_it, without).median
            result[f"{cache}_{clock}_s"] = {"plain": plain, "inspected": inspected, "added": added}
            print(f"{name:<8}cache {cache:<6}{clock:<9}{plain:6.2f} s plain {inspected:6.2f} s inspected {added:+7.1%}")
        if added > MOST_ADDED:  # by CPU time, which other work on the machine disturbs least
            result["misses"].append(f"inspection adds {added:.1%} to a cache {cache}")
    return result


def shares_of(model: Any, inputs: dict[str, Any], folder: Path) -> dict[str, Any]:
    folder.mkdir()
    report = assemble(respool.Profiler(replays=CALLS, eager=False).capture(folder, model, **inputs))
    report.save(folder / "report.json")
    (folder / "report.txt").write_text(str(report))
    whole = report.to_dict()
    section = whole["sections"]["replay"]
    total, rows = section["device_us"], section["operators"]
    left: Counter[str] = Counter()
    for row in rows:
        left[row["kernel"] or row["name"]] += row["device_us"] if row["module"] is None else 0
    return {
        "device_us": total,
        "device_ops": section["device_ops"],
        "elapsed_us": section["elapsed_us"],
        "attributed": 1 - section["unattributed_us"] / total,
        "shared": sum(row["device_us"] for row in rows if row["shared_by"]) / total,
        "root_only": sum(row["device_us"] for row in rows if row["module"] == "" and not row["shared_by"]) / total,
        "linked": sum(row["device_us"] for row in rows if row.get("code")) / total,
        "left_over_us": dict((+left).most_common(8)),
        "warnings": whole["warnings"],
    }


def torch_device_us(model: Any, inputs: dict[str, Any]) -> float:
    with torch.profiler.profile() as profiler:
        for _ in range(CALLS):
            model(**inputs)
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    kernels = (event for event in events if event.device_type().name == "CUDA" and not event.is_user_annotation())
    return sum(event.duration_ns() for event in kernels) / 1e3 / CALLS


def measure_attribution(name: str, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    model, make_inputs = zoo.build(name, args.device, args.small)
    inputs = make_inputs(0)
    compiled = torch.compile(model, mode="reduce-overhead")
    with respool.inspect_compile(folder / "inspection") as found:
        for _ in range(CALLS):
            before = [tensor.clone() for tensor in tree_leaves(compiled(**inputs))]
    print(found, flush=True)
    result = {"inspected": shares_of(compiled, inputs, folder / "inspected")}
    # As for a model that was compiled before respool came: only the comments in its code are left.
    for record in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.respool*.json"):
        record.unlink()
    result["uninspected"] = shares_of(compiled, inputs, folder / "uninspected")
    for kind, shares in result.items():
        print(
            f"{name} {kind}: {shares['attributed']:.2%} of {shares['device_us']:.0f} us in {shares['device_ops']:.0f} "
            f"kernels has a module; {shares['shared']:.1%} is shared, {shares['root_only']:.1%} is the root's alone, "
            f"{shares['linked']:.1%} links to code"
        )
        print(
            *(f"  left over: {us:.1f} us {kernel[:100]}\n" for kernel, us in shares["left_over_us"].items()),
            sep="",
            end="",
        )
        print(*(f"  {warning}\n" for warning in shares["warnings"]), sep="", end="", flush=True)
    misses = [] if result["inspected"]["attributed"] >= LEAST_ATTRIBUTED else ["too little time has a module"]
    if not all(map(torch.equal, before, tree_leaves(compiled(**inputs)))):
        misses.append("its results changed")
    if args.device == "cuda":
        result["torch_us"] = torch_device_us(compiled, inputs)
        print(f"{name}: torch.profiler counts {result['torch_us']:.0f} us")
    return {**result, "misses": misses}


def archive(folder: Path, path: Path) -> None:
    """Leaves out the largest files until it fits."""
    files = sorted((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)
    while True:
        with tarfile.open(path, "w:gz", compresslevel=6) as tar:
            for file in files:
                tar.add(file, file.relative_to(folder))
        if path.stat().st_size <= LARGEST_ARCHIVE:
            return
        print(f"{path} leaves out {files.pop().relative_to(folder)}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inspect_compile", description=__doc__)
    parser.add_argument("--overhead", action="store_true", help="measure the added compile time, not the modules")
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=["llama"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="shrink the models")
    parser.add_argument("--rounds", type=int, default=5, help="compiles on each side, for --overhead")
    parser.add_argument("--json", type=Path, metavar="OUT", help="save the figures")
    parser.add_argument("--keep", type=Path, metavar="OUT.tar.gz", help="keep the logs, the code and the raw profiles")
    args = parser.parse_args()

    device = device_name(torch.device(args.device))
    print(f"{device}; torch {torch.__version__}", flush=True)
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for name in args.models:
            try:
                results[name] = (measure_overhead if args.overhead else measure_attribution)(
                    name, args, Path(scratch) / name
                )
            except Exception:
                results[name] = {"misses": [f"it failed:\n{traceback.format_exc()}"]}
            print(
                *(f"{name} misses its target: {miss}\n" for miss in results[name]["misses"]), sep="", end="", flush=True
            )
            torch.compiler.reset()
        if args.keep:
            archive(Path(scratch), args.keep)
    if args.json:
        args.json.write_text(json.dumps({"device": device, "models": results}, indent=1))
    return int(any(result["misses"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
