"""`respool demo`: the built-in model, eager beside respool."""

import statistics
import time
from dataclasses import dataclass

import torch

import respool
from respool._cli.demo_model import VOCABULARY, Transformer
from respool._common.measure import WARM_UP_CALLS, device_name, snapshot, timed_call, timed_calls
from respool._reports.report import Report, render

_DEPTH = 8
_FRESH_INPUTS = 8
_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class DemoResult:
    setting: str
    eager_seconds: float
    respool_seconds: float
    warm_up_seconds: float
    compared: int  # fresh inputs; the next two count among them
    equal: int
    replayed: int
    explanation: str
    profile: Report

    @property
    def failure(self) -> str | None:
        if self.equal != self.compared:
            return f"the bits differ from eager's on {self.compared - self.equal} of {self.compared} inputs."
        if self.replayed != self.compared:
            return f"only {self.replayed} of {self.compared} warm calls were replayed; the explanation says why."
        return None

    def text(self) -> str:
        rows = "\n".join(f"  {name:<11}{value}" for name, value in self._rows())
        return f"{self.setting}\n\n{rows}\n\n{self.explanation}"

    def markdown(self) -> str:
        rows = "\n".join(f"| {name} | {value} |" for name, value in self._rows())
        return (
            f"# respool demo\n\n{self.setting}\n\n| measure | result |\n|---|---|\n{rows}\n\n"
            f"## `respool.explain(model)`\n\n```\n{self.explanation}\n```\n\n{render(self.profile, 'md')}"
        )

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("eager", f"{self.eager_seconds * 1e3:.3f} ms a call"),
            ("respool", f"{self.respool_seconds * 1e3:.3f} ms a call"),
            ("speed-up", f"{self.eager_seconds / self.respool_seconds:.2f}x"),
            ("warm-up", f"{self.warm_up_seconds:.2f} s for the first {WARM_UP_CALLS} calls"),
            ("same bits", f"{self.equal} of {self.compared} fresh inputs"),
            ("replayed", f"{self.replayed} of {self.compared} fresh inputs"),
        ]


@torch.no_grad()
def run_demo(device: torch.device) -> DemoResult:
    width, length, dtype = (512, 128, torch.bfloat16) if device.type == "cuda" else (64, 8, torch.float32)
    torch.manual_seed(0)
    model = Transformer(width, _DEPTH, length).to(device, dtype).eval()
    warm_up, fresh = (
        [{"tokens": torch.randint(VOCABULARY, (1, length), device=device)} for _ in range(count)]
        for count in (WARM_UP_CALLS, _FRESH_INPUTS)
    )

    expected = [snapshot(model(**inputs)) for inputs in fresh]
    eager_times = timed_calls(model, fresh, device, _TIMING_SECONDS)

    start = time.perf_counter()
    respool.accelerate(model, background=False)
    try:
        for inputs in warm_up:
            timed_call(model, inputs, device)
        warm_up_seconds = time.perf_counter() - start

        replayed_before = respool.explain(model).to_dict()["replayed_calls"]
        equal = sum(snapshot(model(**inputs)) == bits for inputs, bits in zip(fresh, expected, strict=True))
        replayed = respool.explain(model).to_dict()["replayed_calls"] - replayed_before
        respool_times = timed_calls(model, fresh, device, _TIMING_SECONDS)
        explanation = str(respool.explain(model))
        profile = respool.profile(model, **fresh[0])
    finally:
        respool.restore(model)

    return DemoResult(
        setting=f"A transformer of {_DEPTH} layers, {width} wide, on {length} tokens in {dtype} "
        f"({device_name(device)}; torch {torch.__version__}). Times are medians.",
        eager_seconds=statistics.median(eager_times),
        respool_seconds=statistics.median(respool_times),
        warm_up_seconds=warm_up_seconds,
        compared=len(fresh),
        equal=equal,
        replayed=replayed,
        explanation=explanation,
        profile=profile,
    )
