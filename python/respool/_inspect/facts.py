"""What Dynamo's graphs and Inductor's lowerings know, and torch's trace log does not, as plain data."""

import functools
import inspect
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch

Facts = dict[str, Any]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MAX_REFUSALS = 5000
# What Dynamo's name for an object has besides the attributes that lead to it.
_DETOURS = frozenset({"_modules", "_orig_mod", "__dict__"})


def dynamo_nodes(graph_module: Any) -> list[Facts]:
    """The nodes of a subgraph, such as a branch of `torch.cond`, have its name in front of theirs."""
    graphs = [
        (path, part.graph) for path, part in graph_module.named_modules() if isinstance(part, torch.fx.GraphModule)
    ]
    return [
        {
            "name": f"{path}.{node.name}".lstrip("."),
            "target": getattr(node.target, "__name__", str(node.target)),
            **_site(node),
        }
        for path, graph in graphs
        for node in graph.nodes
        if node.op.startswith("call_")
    ]


def compiled_function(output_graph: Any) -> Facts:
    """The function's name and line, and the variable that holds its module."""
    code, variables = output_graph.root_tx.f_code, output_graph.root_tx.f_locals
    owner = code.co_varnames[0] if code.co_argcount else ""
    if code.co_filename.startswith(_TORCH) and "fn" in code.co_freevars:  # how Dynamo wraps what it would skip
        owner, wrapped = "fn", variables["fn"]
        code = getattr(inspect.unwrap(getattr(wrapped, "forward", wrapped)), "__code__", code)
    elif "self" in variables:
        owner = "self"
    module = variables.get(owner)
    if getattr(forward := getattr(type(module), "forward", None), "__code__", None) is code:  # it may be a decorator's
        code = getattr(inspect.unwrap(cast(Any, forward)), "__code__", code)
    facts = {"function": code.co_name, "where": f"{code.co_filename}:{code.co_firstlineno}"}
    return facts | (
        {"owner": owner, "module_type": type(module).__name__} if isinstance(module, torch.nn.Module) else {}
    )


def launch(graph: Any, name: str, nodes: Iterable[Any]) -> Facts:
    """A call of a kernel, in the function that is being generated, that does the work of some scheduler nodes."""
    parts = [part for node in nodes for part in node.get_nodes()]
    origins = {origin for part in parts for origin in _origins(part) if origin.op == "call_function"}
    return {
        "name": name,
        "function": graph.wrapper_code.launcher_fn_name or "",
        "nodes": [part.get_name() for part in parts],
        "ops": [_op(origin) for origin in sorted(origins)],
    }


def moved_bytes(nodes: Iterable[Any]) -> int:
    return sum(int(node.get_read_write_buffers_sizes()) for node in nodes)


def buffers(graph: Any) -> list[Facts]:
    outputs = set(graph.get_output_names())
    kinds = dict.fromkeys(graph.graph_inputs, "input")
    for name in graph.name_to_buffer:
        kinds[name] = "output" if name in outputs else "fused" if name in graph.removed_buffers else "temporary"
    layouts = {name: getattr(graph.try_get_buffer(name), "layout", None) for name in kinds}
    return [
        {
            "name": name,
            "kind": kinds[name],
            "dtype": str(layout.dtype).removeprefix("torch."),
            "shape": [str(size) for size in layout.size],
            "bytes": _count(graph, layout.size) * layout.dtype.itemsize,
        }
        for name, layout in layouts.items()
        if isinstance(layout, torch._inductor.ir.Layout)
    ]


def refusals(scheduler: Any, attempts: Iterable[tuple[Any, str, tuple[Any, ...]]]) -> Iterator[Facts]:
    """The last reason for each pair of nodes that stayed apart."""
    final = {part.get_name(): node.get_name() for node in scheduler.nodes for part in node.get_nodes()}

    def ended_in(why: Any, side: int) -> str | None:
        name = getattr(why, f"name{side}", None) or getattr(why, f"node{side}").get_name()
        first = re.match(r".*?op\d+", name)
        return final.get(first[0]) if first else None

    last = {(ended_in(why, 1), ended_in(why, 2)): (reason, args) for why, reason, args in attempts}
    apart = [(pair, why) for pair, why in last.items() if all(pair) and pair[0] != pair[1]]
    for (first, second), (reason, args) in apart[:_MAX_REFUSALS]:
        yield {"first": first, "second": second, "fused": False, "reason": reason % args}


def _count(graph: Any, sizes: Iterable[Any]) -> int:
    """At the sizes that it was compiled for; 0 if those depend on data."""
    environment = graph.sizevars.shape_env
    hints = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    count = 1
    for size in sizes:
        if getattr(size, "free_symbols", None):
            size = size.xreplace(hints)
        count *= 0 if getattr(size, "free_symbols", None) else int(size)
    return count


def _origins(part: Any) -> Iterable[Any]:
    """An extern kernel's origins include what made its inputs."""
    own = (getattr(part.node, name, None) for name in ("fx_node", "origin_node") if part.is_extern())
    exact = [node for node in own if node is not None and node.op == "call_function" and _site(node)]
    return exact[:1] or list(getattr(part.node, "origins", []))


def _op(node: Any) -> Facts:
    made_from = node.meta.get("from_node") if "fwd_nn_module_stack" not in node.meta else None
    is_ours = isinstance(node.target, torch._ops.OpOverload)
    return {
        "name": node.name,
        "target": str(node.target) if is_ours else getattr(node.target, "__name__", ""),
        "origin": made_from[0].name if made_from else "",
        "is_view": node.target.is_view if is_ours else node.name.startswith("getitem"),
        **_site(node),
    }


def _site(node: Any) -> Facts:
    """Nothing for a node that a pass made without saying for what."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack and not node.stack_trace:
        return {}
    module = _path_in(next(reversed(stack.values()))[0]) if stack else ""
    return {"module": module, "where": _line_in(node.stack_trace or "")}


@functools.lru_cache(maxsize=4096)
def _path_in(source: str) -> str:
    """`getattr(L['self']._modules['layers'], '0')` is `self.layers.0`."""
    root = re.search(r"\b[LG]\[", source)
    steps = re.findall(r"""[^][.(),'" ]+""", source[root.end() if root else 0 :])
    return ".".join(step for step in steps if step not in _DETOURS)


@functools.lru_cache(maxsize=4096)
def _line_in(stack_trace: str) -> str:
    """The innermost line of the model's own code, or else the innermost line."""
    lines = [f"{file}:{line}" for file, line in re.findall(r'File "([^"]+)", line (\d+)', stack_trace)]
    return next((line for line in reversed(lines) if not line.startswith(_TORCH)), lines[-1] if lines else "")
