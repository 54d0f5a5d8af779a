"""What src/report makes of a trace log, as Python objects. It needs no torch."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from respool._reports import folders
from respool._reports.report import _call, native

NAMES = folders.Names("trace.log", ("compile.json", "timeline.jsonl", "index.html", "graphs"), ".respool-compile.json")


@dataclass(frozen=True)
class CompiledOp:
    name: str  # of its node in the graph
    target: str
    module: str | None  # below the compiled function's own, which is ""; None if it is not known
    where: str


@dataclass(frozen=True)
class CompiledKernel:
    """One launch. The layers of a model often share a generated kernel, and each has its own launch."""

    name: str
    kind: str  # "triton", "cpp", "extern", or another of Inductor's back ends
    line: int  # of the launch in the graph's source
    source: str = field(repr=False)
    ops: list[CompiledOp] = field(repr=False)
    modules: list[str]
    where: list[str]
    nodes: list[str] = field(repr=False)  # the scheduler's, which its fusion decisions name


@dataclass(frozen=True)
class CompiledBuffer:
    name: str
    kind: str  # "input", "output", "temporary", or "fused" if it never reaches memory
    dtype: str
    shape: tuple[int | str, ...]
    bytes: int


@dataclass(frozen=True)
class FusionDecision:
    first: str
    second: str
    fused: bool
    reason: str


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    where: str
    details: str = field(repr=False)


@dataclass(frozen=True)
class CompiledFrame:
    compile_id: str
    function: str
    module_type: str
    where: str
    resumed: bool  # after a graph break
    thread: str
    seconds: float
    error: str
    graph_breaks: list[GraphBreak]
    recompile_reasons: list[str]
    guards: list[str] = field(repr=False)
    dynamo_graph: str = field(repr=False)


@dataclass(frozen=True)
class CompiledGraph(CompiledFrame):
    """A graph, with all that is known of the frame that it came from."""

    kind: str  # "inference", "forward" or "backward"; "dynamo" if Inductor made nothing of it
    cache: str  # "hit", "miss", "bypass" or "off"
    provenance: str  # how its kernels got their ops: "lowering", "saved", "comments" or "none"
    notes: list[str]
    folder: Path
    source: str = field(repr=False)
    post_grad: str = field(repr=False)
    kernels: list[CompiledKernel] = field(repr=False)
    buffers: list[CompiledBuffer] = field(repr=False)
    fusions: list[FusionDecision] = field(repr=False)
    lowering: Any = field(repr=False, compare=False)

    @property
    def cache_hit(self) -> bool:
        return self.cache == "hit"


class CompileReport:
    def __init__(self, logs: Sequence[Path], problems: Sequence[str] = ()) -> None:
        notes = "\n".join(" ".join(problem.split()) for problem in problems).encode(errors="replace")
        self._handle = _call(native().read_compile_logs, [os.fsencode(log) for log in logs], notes)

    def render(self, kind: str) -> str:
        """As "text", "md", "json" or "html"."""
        return str(_call(native().render_compiles, self._handle, kind))

    def write(self, folder: Path) -> None:
        """Into a folder that has been claimed."""
        written = _call(native().write_compiles, self._handle, os.fsencode(folder))
        folders.remember(folder, NAMES, written.splitlines())

    def results(self, folder: Path, lowerings: Sequence[Any]) -> tuple[list[CompiledFrame], list[CompiledGraph]]:
        report = json.loads(self.render("json"))
        frames = [_frame(frame) for frame in report["frames"]]
        return frames, [_graph(graph, frames[graph["frame"]], folder, lowerings) for graph in report["graphs"]]


def _build(kind: Any, fields: dict[str, Any], **others: object) -> Any:
    return kind(**{name: value for name, value in fields.items() if name in kind.__dataclass_fields__} | others)


def _frame(frame: dict[str, Any]) -> Any:
    return _build(CompiledFrame, frame, graph_breaks=[_build(GraphBreak, entry) for entry in frame["graph_breaks"]])


def _graph(graph: dict[str, Any], frame: CompiledFrame, folder: Path, lowerings: Sequence[Any]) -> Any:
    lines = graph["source"].split("\n")

    def kernel(fields: dict[str, Any]) -> Any:
        first, last = fields["definition"]
        source = "\n".join(lines[first - 1 : last]) if first else ""
        return _build(CompiledKernel, fields, source=source, ops=[_build(CompiledOp, op) for op in fields["ops"]])

    def buffer(fields: dict[str, Any]) -> Any:
        return _build(CompiledBuffer, fields, shape=tuple(int(n) if n.isdecimal() else n for n in fields["shape"]))

    return _build(
        CompiledGraph,
        vars(frame) | graph,
        folder=folder / graph["folder"],
        kernels=[kernel(fields) for fields in graph["kernels"]],
        buffers=[buffer(fields) for fields in graph["buffers"]],
        fusions=[_build(FusionDecision, fields) for fields in graph["fusions"]],
        lowering=lowerings[graph["lowering"]] if 0 <= graph["lowering"] < len(lowerings) else None,
    )
