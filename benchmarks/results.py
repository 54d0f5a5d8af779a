"""One measurement of one runner on one workload, and the tables that show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

RUNNERS = ("eager", "respool", "compile")  # the order they run in: torch.compile cannot be undone, so it is last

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
    # Device memory, each less what the weights and inputs take. None on a CPU.
    reserved_bytes: int | None = None
    allocated_bytes: int | None = None
    leftover_bytes: int | None = None  # still reserved when this runner began
    # respool alone.
    explain: dict[str, Any] | None = None
    explain_text: str | None = None
    warm_calls_replayed: bool | None = None

    @property
    def failed(self) -> bool:
        return self.error is not None or (self.runner == "respool" and not self.same_bits)


def header() -> str:
    return _line("model", "runner", "ms", "warm-up s", "reserved MB", "allocated MB", "bits", "replay")


def row(result: Result) -> str:
    if result.error is not None:
        return f"{result.model:<8}{result.runner:<9}failed: {result.error}"
    line = _line(
        result.model,
        result.runner,
        _number(result.median_ms, ".3f"),
        _number(result.warm_up_s, ".2f"),
        _megabytes(result.reserved_bytes),
        _megabytes(result.allocated_bytes),
        "equal" if result.same_bits else "differ",
        _replay(result.explain) if result.explain else "",
    )
    return f"{line}\n{result.explain_text}" if result.warm_calls_replayed is False else line


def ratios(results: Sequence[Result]) -> str:
    """respool against the other runners, one line a model."""
    layout = "{:<8}{:>16}{:>18}{:>17}{:>19}"
    lines = [layout.format("model", "eager / respool", "compile / respool", "memory / eager's", "memory target MB")]
    by_key = {(result.model, result.runner): result for result in results}
    for ours in results:
        if ours.runner != "respool" or ours.error is not None:
            continue
        eager, compiled = (by_key.get((ours.model, name), Result(ours.model, name)) for name in ("eager", "compile"))
        factor, extra = _MEMORY_ALLOWANCE
        lines.append(
            layout.format(
                ours.model,
                _ratio(eager.median_ms, ours.median_ms),
                _ratio(compiled.median_ms, ours.median_ms),
                _ratio(ours.reserved_bytes, eager.reserved_bytes),
                _megabytes(None if eager.reserved_bytes is None else factor * eager.reserved_bytes + extra),
            )
        )
    return "\n".join(lines)


def _line(*cells: str) -> str:
    return "{:<8}{:<9}{:>10}{:>11}{:>13}{:>14}  {:<8}{}".format(*cells).rstrip()


def _replay(explain: dict[str, Any]) -> str:
    modes = "+".join(sorted({region["mode"] for region in explain["regions"]}))
    return f"{explain['replayed_calls']}/{explain['calls']} calls, {modes}, {len(explain['kernels'])} fused kernels"


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _megabytes(count: float | None) -> str:
    return "-" if count is None else f"{count / 1e6:.0f}"


def _ratio(above: float | None, below: float | None) -> str:
    return "-" if above is None or not below else f"{above / below:.2f}x"
