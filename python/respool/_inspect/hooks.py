"""Hooks in Dynamo and Inductor. They add two kinds of record to torch's trace log, which src/report reads."""

import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from respool._common.locks import ForkSafeLock
from respool._common.patches import Patches
from respool._inspect import facts

FORMAT_VERSION = 1
NODES, LOWERING = "respool_nodes", "respool_lowering"


@dataclass
class _Lowering:
    graph: Any
    launches: list[facts.Facts] = field(default_factory=list)
    fusions: list[facts.Facts] = field(default_factory=list)
    refusals: list[tuple[Any, str, tuple[Any, ...]]] = field(default_factory=list)


class _Thread(threading.local):
    lowering: _Lowering | None = None


_lock = ForkSafeLock()
_watchers: list[Callable[[Exception], None]] = []
_patches = Patches()
_hooked: set[str] = set()
_nodes: dict[str, list[facts.Facts]] = {}  # by compile id: a backward graph is lowered much later
_thread = _Thread()


@contextlib.contextmanager
def watching(on_failure: Callable[[Exception], None]) -> Iterator[None]:
    """The hooks that `hook_dynamo` and `hook_inductor` add stay while any thread is inside this."""
    with _lock:
        _watchers.append(on_failure)
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(on_failure)
            if not _watchers:
                _patches.undo()
                _hooked.clear()
                _nodes.clear()


def hook_dynamo() -> None:
    with _lock, _harmless():
        if _is_due("dynamo"):
            from torch._dynamo.output_graph import OutputGraph

            _patches.wrap(OutputGraph, "call_user_compiler", _call_user_compiler)


def hook_inductor() -> None:
    with _lock, _harmless():
        if _is_due("inductor"):
            from torch._inductor.codegen.wrapper import PythonWrapperCodegen
            from torch._inductor.graph import GraphLowering
            from torch._inductor.scheduler import Scheduler, WhyNoFuse, fusion_log

            _patches.wrap(PythonWrapperCodegen, "generate_kernel_call", _generate_kernel_call)
            _patches.wrap(Scheduler, "codegen_extern_call", _codegen_extern_call)
            _patches.wrap(GraphLowering, "compile_to_module", _compile_to_module)
            _patches.wrap(fusion_log, "debug", _log_fusion)
            _patches.wrap(WhyNoFuse, "__call__", _why_no_fuse)


def live_lowering() -> Any:
    """The GraphLowering that this thread is compiling, if any."""
    return _thread.lowering.graph if _thread.lowering else None


def saved_lowering(code_path: str) -> str:
    """What was found when a module in Inductor's cache was generated, or nothing."""
    try:
        return _beside(code_path).read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return ""


def emit(name: str, text: str, **metadata: object) -> None:
    torch._logging._internal.trace_structured(
        "artifact", lambda: {"name": name, "encoding": "json", **metadata}, payload_fn=lambda: text
    )


def as_json(content: facts.Facts) -> str:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def _is_due(part: str) -> bool:
    if not _watchers or part in _hooked:
        return False
    _hooked.add(part)
    return True


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for on_failure in list(_watchers):
            on_failure(error)


def _compile_id() -> str:
    return str(torch._guards.CompileContext.current_compile_id())


def _beside(code_path: str) -> Path:
    return Path(code_path).with_suffix(f".respool{FORMAT_VERSION}.json")


def _call_user_compiler(original: Any, output_graph: Any, graph_module: Any, *args: Any, **kwargs: Any) -> Any:
    with _harmless():
        nodes = _nodes[_compile_id()] = facts.dynamo_nodes(graph_module)
        emit(NODES, as_json({**facts.compiled_function(output_graph), "nodes": nodes}))
    return original(output_graph, graph_module, *args, **kwargs)


def _compile_to_module(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _thread.lowering  # autotuning compiles graphs of its own
    lowering = _thread.lowering = _Lowering(graph)
    try:
        module = original(graph, *args, **kwargs)
        with _harmless():
            _publish(lowering, module.__file__)
        return module
    finally:
        _thread.lowering = outer


def _publish(lowering: _Lowering, code_path: str) -> None:
    graph = lowering.graph
    text = as_json({
        "nodes": _nodes.get(_compile_id(), []),
        "launches": lowering.launches,
        "buffers": facts.buffers(graph),
        "fusions": [*lowering.fusions, *facts.refusals(graph.scheduler, lowering.refusals)],
    })  # fmt: skip
    emit(LOWERING, text, file=code_path)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=os.path.dirname(code_path), delete=False) as file:
        file.write(text)
    os.chmod(file.name, os.stat(code_path).st_mode)
    os.replace(file.name, _beside(code_path))


def _generate_kernel_call(original: Any, wrapper: Any, kernel_name: str, *args: Any, **kwargs: Any) -> Any:
    if lowering := _thread.lowering:
        with _harmless():
            graph = torch._inductor.virtualized.V.graph
            # The C++ back end collects nodes, and makes one kernel of them when another kind of node comes.
            group = getattr(graph.scheduler.backends.get(torch.device("cpu")), "kernel_group", None)
            nodes = getattr(group, "scheduled_nodes", None) or [graph.scheduler.current_node]
            if nodes[0] is not None:
                lowering.launches.append({**facts.launch(graph, kernel_name, nodes), "bytes": facts.moved_bytes(nodes)})
    return original(wrapper, kernel_name, *args, **kwargs)


def _codegen_extern_call(original: Any, scheduler: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    lowering = _thread.lowering
    before = len(lowering.launches) if lowering else 0
    result = original(scheduler, node, *args, **kwargs)
    if lowering and len(lowering.launches) == before:  # else it is a user's Triton kernel, or a subgraph
        with _harmless():
            is_copy = isinstance(node.node, torch._inductor.ir.DeviceCopy)
            if name := "aten.copy_" if is_copy else getattr(node.node, "python_kernel_name", None):
                lowering.launches.append(facts.launch(torch._inductor.virtualized.V.graph, name, [node]))
    return result


def _log_fusion(original: Any, message: object, *args: Any, **kwargs: Any) -> Any:
    """In torch 2.10 the function that fuses two nodes is a local one, so its message is all that can be hooked."""
    if message == "fusing %s with %s" and (lowering := _thread.lowering):
        lowering.fusions.append({"first": args[0], "second": args[1], "fused": True})
    # The log keeps naming Inductor's line, above this function and its wrapper.
    return original(message, *args, **{**kwargs, "stacklevel": kwargs.get("stacklevel", 1) + 2})


def _why_no_fuse(original: Any, why: Any, reason: str, *args: Any) -> Any:
    if lowering := _thread.lowering:
        lowering.refusals.append((why, reason, args))
    return original(why, reason, *args)
