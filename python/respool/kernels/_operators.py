"""Registers each named kernel and its in-place form as torch.ops.respool.NAME.

A compiler sees one opaque operator, so the policy and its precision hold under torch.compile. Where gradients are
needed, the operator turns into its definition, which autograd can differentiate.
"""

from typing import Any

import torch
from torch import Tensor

from respool.kernels import _dispatch
from respool.kernels._catalog import KERNELS, Kernel
from respool.kernels._definitions import needs_grad

_library = torch.library.Library("respool", "DEF")


def _with_tuples(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(tuple(a) if isinstance(a, list) else a for a in arguments)


def _register(kernel: Kernel, *, in_place: bool) -> None:
    name = kernel.name + "_" * in_place
    schema = "(Tensor(a!) x, {}) -> ()" if in_place else "(Tensor x, {}) -> Tensor"
    _library.define(name + schema.format(kernel.parameters), tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.respool, name).default

    def run(*arguments: Any) -> Tensor | None:
        result = _dispatch.run(kernel, _with_tuples(arguments), in_place)
        return None if in_place else result

    def run_with_autograd(*arguments: Any) -> Any:
        if needs_grad(arguments):
            return run(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    def describe_result(*arguments: Any) -> Tensor | None:
        kernel.definition(*_with_tuples(arguments))  # for its checks
        return None if in_place else torch.empty_like(arguments[0])

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, run_with_autograd, "Autograd")
    torch.library.register_fake(operator, describe_result, lib=_library)


for _kernel in KERNELS:
    _register(_kernel, in_place=False)
    _register(_kernel, in_place=True)
