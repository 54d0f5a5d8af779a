"""One measurement of one runner on one workload, and the tables that show them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.overhead import Overhead

COMPILE_MODES = {"compile": "reduce-overhead", "autotune": "max-autotune"}
# respool under torch's other CUDA allocators.
ALLOCATORS = {"async": "backend:cudaMallocAsync", "expandable": "expandable_segments:True"}
# In the order they run in. The profiler that finds the floor slows what comes after it in its process.
RUNNERS = ("eager", "respool", "fast", "floor", *ALLOCATORS, *COMPILE_MODES)

_MEMORY_ALLOWANCE = 1.25, 128e6  # respool's target: this many times eager's peak, plus this many bytes


@dataclass
class Result:
    model: str
    runner: str
    setting: str = ""
    error: str | None = None
    median_ms: float | None = None
    slowest_ms: float | None = None
    timed_calls: int = 0
    warm_up_s: float | None = None
    same_bits: bool | None = None
    float64_error: float | None = None  # relative, in the 2-norm
    # Device memory, each less what the weights and inputs take. None on a CPU.
    reserved_bytes: int | None = None
    allocated_bytes: int | None = None
    leftover_bytes: int | None = None  # still reserved when this runner began
    # respool alone.
    explain: dict[str, Any] | None = None
    explain_text: str | None = None
    warm_calls_replayed: bool | None = None
    against_exact: Overhead | None = None  # of `fast`

    @property
    def failed(self) -> bool:
        return self.error is not None or (self.runner in ("respool", *ALLOCATORS) and not self.same_bits)


def header() -> str:
    return _line("model", "runner", "ms", "warm-up s", "reserved MB", "allocated MB", "bits", "error", "replay")


def row(result: Result) -> str:
    if result.error is not None:
        return f"{result.model:<8}{result.runner:<11}failed: {result.error}"
    line = _line(
        result.model,
        result.runner,
        _number(result.median_ms, ".3f"),
        _number(result.warm_up_s, ".2f"),
        _megabytes(result.reserved_bytes),
        _megabytes(result.allocated_bytes),
        "-" if result.same_bits is None else "equal" if result.same_bits else "differ",
        _number(result.float64_error, ".2e"),
        _replay(result.explain) if result.explain else "",
    )
    if result.against_exact:
        line += f"; in turns with exact, {result.against_exact:.2%}"
    return f"{line}\n{result.explain_text}" if result.warm_calls_replayed is False else line


def ratios(results: Sequence[Result]) -> str:
    """respool against the other runners: one line a model, and the geometric mean of each column that is complete."""
    by_key = {(result.model, result.runner): result for result in results}
    models = [result.model for result in results if result.runner == "respool"]
    runners = {result.runner for result in results}
    pairs = [(name, "respool") for name in ("eager", *COMPILE_MODES, *ALLOCATORS)] + [("respool", "floor")]
    columns = {
        " / ".join(pair): [_quotient(*(_find(by_key, model, name).median_ms for name in pair)) for model in models]
        for pair in pairs
        if runners.issuperset(pair)
    }
    lines = [["model", *columns, "memory / eager's", "memory target MB"]]
    factor, extra = _MEMORY_ALLOWANCE
    for index, model in enumerate(models):
        ours, eager = (_find(by_key, model, name).reserved_bytes for name in ("respool", "eager"))
        memory = _times(_quotient(ours, eager)), _megabytes(None if eager is None else factor * eager + extra)
        lines.append([model, *(_times(column[index]) for column in columns.values()), *memory])
    lines.append(["geomean", *(_times(_geometric_mean(column)) for column in columns.values())])
    return "\n".join(line[0].ljust(8) + "".join(cell.rjust(22) for cell in line[1:]) for line in lines)


def _find(by_key: dict[tuple[str, str], Result], model: str, runner: str) -> Result:
    return by_key.get((model, runner)) or Result(model, runner)


def _geometric_mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known and len(known) == len(values) else None


def _line(*cells: str) -> str:
    return "{:<8}{:<11}{:>10}{:>11}{:>13}{:>14}  {:<8}{:<10}{}".format(*cells).rstrip()


def _replay(explain: dict[str, Any]) -> str:
    modes = "+".join(sorted({region["mode"] for region in explain["regions"]}))
    return f"{explain['replayed_calls']}/{explain['calls']} calls, {modes}, {len(explain['kernels'])} fused kernels"


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _megabytes(count: float | None) -> str:
    return "-" if count is None else f"{count / 1e6:.0f}"


def _quotient(above: float | None, below: float | None) -> float | None:
    return None if above is None or not below else above / below


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
