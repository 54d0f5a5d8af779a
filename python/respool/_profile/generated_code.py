"""A module that Inductor generated, run with a mark around each launch or without its CUDA graphs."""

import ast
import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_ENTER, _LEAVE, _DEPTH = "respool_enter", "respool_leave", "respool_depth"


class GeneratedCode:
    def __init__(self, graph: Any) -> None:
        """Takes a CompiledFxGraph."""
        self._graph = graph
        self._call, wrappers = _unwrap(graph.current_callable, graph.cache_key)
        self._globals: dict[str, Any] = self._call.__globals__ if self._call else {}
        self._runner = self._globals.get("runner")
        wrapped = getattr(self._runner, "partitions", [])
        self._partitions = [self._globals[f"partition_{index}"] for index in range(len(wrapped))]
        self._marked: dict[types.FunctionType, types.CodeType] = {}
        self.path: str = self._globals.get("__file__", "")
        self.is_captured = wrapped != self._partitions or any("cudagraphify" in name for name in wrappers)

    def add_marks(self, labels: Mapping[int, str]) -> None:
        """Compiles the module's functions again, with a signpost around the statement on each of these lines."""
        tree = ast.fix_missing_locations(_Marker(labels).visit(ast.parse(self._graph.source_code)))
        for code in _functions_in(compile(tree, self.path, "exec")):
            owner, _, name = code.co_qualname.rpartition(".")
            function = getattr(self._globals.get(owner), name, None) if owner else self._globals.get(name)
            if _ENTER in code.co_names and isinstance(function, types.FunctionType):
                self._marked[function] = code

    @contextlib.contextmanager
    def marked(self, signposts: Any) -> Iterator[None]:
        originals = {function: function.__code__ for function in self._marked}
        # The names stay, since another thread may be inside a marked function.
        self._globals.update({_ENTER: signposts.enter_signpost, _LEAVE: signposts.leave_signpost})
        try:
            for function, code in self._marked.items():
                function.__code__ = code
            yield
        finally:
            for function, code in originals.items():
                function.__code__ = code

    def run_without_capture(self, inputs: list[Any]) -> Any:
        from torch._inductor.utils import align_inputs_from_check_idxs

        call: Any = self._call
        if self._runner is not None:
            call = type(self._runner)(partitions=self._partitions).call
        return align_inputs_from_check_idxs(call, self._graph.inputs_to_check, self._graph.mutated_input_idxs)(inputs)


class _Marker(ast.NodeTransformer):
    def __init__(self, labels: Mapping[int, str]) -> None:
        self._labels = labels

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Expr | ast.Assign):
            return self.generic_visit(node)
        label = self._labels.get(node.lineno)
        if label is None or not isinstance(node.value, ast.Call):
            return node
        around = ast.parse(f"{_DEPTH} = {_ENTER}({label!r}); {_LEAVE}({_DEPTH})")
        enter, leave = ast.increment_lineno(around, node.lineno - 1).body
        return [enter, node, leave]


def _functions_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _functions_in(constant)


def _unwrap(call: Callable[..., Any], key: str) -> tuple[Any, list[str]]:
    """The generated function if any, and the names of Inductor's closures around it, which know it as `model`."""
    wrappers: list[str] = []
    while isinstance(call, types.FunctionType | types.MethodType):
        function: Any = getattr(call, "__func__", call)
        if key in function.__code__.co_filename:
            return function, wrappers
        wrappers.append(function.__code__.co_qualname)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "model" not in cells:
            break
        call = cells["model"].cell_contents
    return None, []
