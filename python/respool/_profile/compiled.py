"""The part of a profile that follows torch.compile: off in the eager section, and marked by launch in the replay."""

import contextlib
import json
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from respool._common.patches import Patches
from respool._inspect import facts, hooks
from respool._loader.load import engine
from respool._model import entries
from respool._model.reach import Reach
from respool._profile.generated_code import GeneratedCode
from respool._profile.shadow_entries import ShadowEntries
from respool._reports.report import _call, native

Json = dict[str, Any]

_GRAPH, _LAUNCH = "respool: graph ", "respool: launch "
_CALLS_TO_CAPTURE = 3  # Inductor warms a CUDA graph up, records it, and then replays it


@dataclass
class _Graph:
    code: GeneratedCode
    launches: list[Json]


@dataclass
class _Site:
    """A run of a graph within a call. Layers that were compiled one by one share a graph, and each has its own site."""

    number: int
    graph: _Graph
    paths: dict[str, str]  # of the modules that its launches name


class CompiledCalls:
    def __init__(self) -> None:
        self.is_captured = False
        self._thread = threading.get_ident()
        self._undo = contextlib.ExitStack()
        self._patches = Patches()
        self._is_held = True
        self._marks = self._ungraphed = False
        self._paths: dict[int, str] = {}
        self._functions: dict[tuple[int, ...], Reach] = {}  # all that each compiled function can reach
        self._graphs: dict[int, _Graph] = {}
        self._sites: dict[tuple[int, int], _Site] = {}
        self._title = ""
        self._runs = 0  # of graphs, in this call
        self._problems: dict[str, None] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._functions)

    @contextlib.contextmanager
    def held_back(self, shadows: ShadowEntries) -> Iterator[None]:
        """This thread's compiled functions run eager until `warm_up`, unless they are parts of what respool replays."""
        self._paths = {id(module): path for path, module in shadows.named_modules()}
        roots = [type(module).__name__ for path, module in shadows.named_modules() if not path]
        self._title = roots[1] if roots[:1] == ["OptimizedModule"] else ""
        with self._undo:
            self._undo.callback(self._patches.undo)
            if shadows.is_plain and (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
                self._patches.wrap(frames, "_callback_from_stance", self._hold)
            yield

    def warm_up(self, call: Callable[[], object]) -> None:
        from torch._inductor.output_code import CompiledFxGraph

        self._is_held = False
        # Dynamo would break its graph at a module's entry. One that is around a module's own compiled call can stay.
        for module in (found.module for reach in self._functions.values() for found in reach.modules):
            if (entry := entries.entry_of(module)) is not None and entry.inner is None:
                del vars(module)[entries.SLOT]
        self._undo.enter_context(hooks.watching(self._fail))
        hooks.hook_dynamo()
        hooks.hook_inductor()
        self._patches.wrap(CompiledFxGraph, "__call__", self._run)
        call()
        for _ in range(_CALLS_TO_CAPTURE if self.is_captured else 1):
            call()

    def begin_call(self, marks: bool, ungraphed: bool) -> None:
        self._marks, self._ungraphed, self._runs = marks, ungraphed, 0

    def attribute(self, capture: Json) -> None:
        """Turns the signposts around graphs and launches into steps that have modules."""
        if self._is_held:
            return
        notes = _Notes(capture["scopes"], list(self._sites.values()))
        for section in capture["sections"]:
            notes.rewrite(section["notes"], replays_graphs=True)
            if "steps" in section:
                section["ungraphed"] = section.pop("steps")
                notes.rewrite(section["ungraphed"]["notes"], replays_graphs=False)
        capture["scopes"] = notes.scopes
        capture["title"] = f"{self._title or capture['title']}, compiled"
        capture["warnings"] += self._warnings()

    def _warnings(self) -> Iterator[str]:
        yield "The replay is what torch.compile made." if self._graphs else "torch.compile ran no graph of Inductor's."
        launches = [launch for graph in self._graphs.values() for launch in graph.launches]
        if unknown := sum(not launch["modules"] for launch in launches):
            yield (
                f"{unknown} of Inductor's {len(launches)} launches have no provenance, and so no module. Kernels that "
                "were compiled under respool.inspect_compile or respool.profile have it, also from the cache."
            )
        yield from (f"Following torch.compile failed in part: {problem}." for problem in self._problems)

    def _fail(self, error: Exception) -> None:
        self._problems[f"{type(error).__name__}: {error}"] = None

    def _hold(self, original: Callable[[Any], Any], callback: Any) -> Any:
        if callback and self._is_held and threading.get_ident() == self._thread:
            caller = next(frame for frame in _callers() if frame.f_globals is original.__globals__).f_locals
            given = (*caller.get("args", ()), *caller.get("kwargs", {}).values())
            roots = [caller.get("fn"), *(value for value in given if not isinstance(value, torch.Tensor))]
            key = tuple(id(root) for root in roots if callable(root))
            if key not in self._functions:
                self._functions[key] = Reach(("", root) for root in roots)
            return None
        return original(callback)

    def _run(self, original: Callable[..., Any], compiled: Any, inputs: list[Any]) -> Any:
        if threading.get_ident() != self._thread:
            return original(compiled, inputs)
        key, self._runs = (self._runs, id(compiled)), self._runs + 1
        is_new = key not in self._sites
        site = self._add_site(key, compiled) if is_new else self._sites[key]
        code, signposts = site.graph.code, engine().profiling
        # A look at the callers' variables keeps tensors alive, which a CUDA graph's pool would notice.
        skips_capture = code.is_captured and (self._ungraphed or is_new)
        if not self._marks:
            return code.run_without_capture(inputs) if skips_capture else original(compiled, inputs)
        with contextlib.nullcontext() if code.is_captured and not skips_capture else code.marked(signposts):
            depth = signposts.enter_signpost(f"{_GRAPH}{site.number}")
            try:
                return code.run_without_capture(inputs) if skips_capture else original(compiled, inputs)
            finally:
                signposts.leave_signpost(depth)

    def _add_site(self, key: tuple[int, int], compiled: Any) -> _Site:
        if id(compiled) not in self._graphs:
            self._graphs[id(compiled)] = _Graph(GeneratedCode(compiled), [])
            try:
                _find_launches(self._graphs[id(compiled)], compiled.source_code)
            except Exception as error:
                self._fail(error)
        graph = self._graphs[id(compiled)]
        self.is_captured |= graph.code.is_captured
        names = {name for launch in graph.launches for name in launch["modules"]}
        self._sites[key] = _Site(len(self._sites), graph, _paths_of(names, self._paths))
        return self._sites[key]


class _Notes:
    def __init__(self, scopes: list[Json], sites: list[_Site]) -> None:
        self.scopes = list(scopes)  # numbered from 1
        self._places: dict[int, tuple[int, _Site, Json | None]] = {}  # the scope around the graph, and the launch
        self._numbers: dict[tuple[int, str], int] = {}
        for number, scope in enumerate(scopes, 1):
            if scope["name"].startswith(_GRAPH):
                self._places[number] = scope["parent"], sites[int(scope["name"].removeprefix(_GRAPH))], None
            elif scope["name"].startswith(_LAUNCH):
                outer, site, _ = self._places[scope["parent"]]
                self._places[number] = outer, site, site.graph.launches[int(scope["name"].removeprefix(_LAUNCH))]
            else:
                continue
            self.scopes[number - 1] = {**scope, "name": "", "kind": "module"}  # which stands for its parent

    def rewrite(self, notes: list[Json], replays_graphs: bool) -> None:
        run, previous = 0, 0
        for note in notes:
            number = note["scopes"][0]
            # A scope's first note is that of its signpost. A later one may be of an op that did no work.
            is_signpost = number not in (previous, self.scopes[previous - 1]["parent"] if previous else 0)
            previous = number
            if number not in self._places:
                continue
            outer, site, launch = self._places[number]
            graph = site.graph
            if note["kind"] == "op":
                note["kind"] = "step"
            if launch is not None:
                note["scopes"] = [self._scope(outer, site.paths[name]) for name in launch["modules"]] or [outer]
                note["unattributed"] = not launch["modules"]
                note["where"] = next(iter(launch["where"]), "")
                note["code"] = f"{graph.code.path}:{launch['definition'][0] or launch['line']}"
                if is_signpost:
                    note.update(kind="step", name=launch["name"], bytes=launch["bytes"])
            elif is_signpost:
                run += 1
                if not graph.launches or (graph.code.is_captured and replays_graphs):
                    note.update(kind="step", name="compiled graph", unattributed=True, code=f"{graph.code.path}:1")
            if graph.code.is_captured:
                note.update(graph=site.number, graph_run=run)

    def _scope(self, outer: int, path: str) -> int:
        module = outer
        while module and self.scopes[module - 1]["kind"] != "module":
            module = self.scopes[module - 1]["parent"]
        if module and self.scopes[module - 1]["name"] == path:
            return outer  # a signpost inside that module
        if (outer, path) not in self._numbers:
            self.scopes.append({"parent": outer, "name": path, "kind": "module"})
            self._numbers[outer, path] = len(self.scopes)
        return self._numbers[outer, path]


def _callers() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _variable(frame: types.FrameType, name: str) -> Any:
    code = frame.f_code
    is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return (frame.f_locals if is_local else frame.f_globals).get(name)


def _find_launches(graph: _Graph, source: str) -> None:
    """Dynamo calls a graph through a function `fn` that keeps a method of Dynamo's own graph."""
    functions = (_variable(frame, "fn") for frame in _callers())
    owners = (getattr(getattr(function, "named_parameters", None), "__self__", None) for function in functions)
    traced = next((owner for owner in owners if isinstance(owner, torch.fx.GraphModule)), None)
    nodes = hooks.as_json({"nodes": facts.dynamo_nodes(traced) if traced else []})
    lowering = hooks.saved_lowering(graph.code.path) if graph.code.path else ""
    found = _call(native().find_launches, source, nodes, lowering)
    launches = [launch for launch in json.loads(found)["kernels"] if launch["line"] and graph.code.path]
    graph.code.add_marks({launch["line"]: f"{_LAUNCH}{index}" for index, launch in enumerate(launches)})
    graph.launches = launches


def _paths_of(names: set[str], paths: Mapping[int, str]) -> dict[str, str]:
    """Follows names such as `self.layers.0` from the variables of the compiled function, which is among the callers."""
    owners = (paths.get(id(_variable(frame, "self"))) for frame in _callers())
    found = {"": next((path for path in owners if path is not None), "")}
    roots: dict[str, list[Any]] = {}
    for name in names - {""}:
        root, *steps = name.split(".")
        if root not in roots:
            roots[root] = [value for frame in _callers() if (value := _variable(frame, root)) is not None]
        # The nearest caller's variable that leads to a module. A step that cannot be followed leaves an ancestor.
        ends = (_module_at(value, steps[:count], paths) for value in roots[root] for count in range(len(steps), -1, -1))
        found[name] = next((path for path in ends if path is not None), found[""])
    return found


def _module_at(value: Any, steps: list[str], paths: Mapping[int, str]) -> str | None:
    for step in steps:
        while isinstance(value, torch._dynamo.OptimizedModule):
            value = value._orig_mod
        if isinstance(value, dict):
            value = value.get(step, value.get(int(step)) if step.isdecimal() else None)
        elif isinstance(value, list | tuple) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = getattr(value, step, None)
    return paths.get(id(value))
