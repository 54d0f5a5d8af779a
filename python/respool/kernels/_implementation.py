"""A registered implementation, and the trial that it has to pass on the first call of each signature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from respool.kernels._catalog import Kernel
from respool.kernels._definitions import like

# Two kernels that round as often as each other differ by chance on one sample.
_STRICT_MARGIN = 1.05
_FAST_TOLERANCE = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-5, torch.float64: 1e-12}


@dataclass(frozen=True)
class Implementation:
    kernel: Kernel
    function: Callable[..., Tensor]
    family: str
    precision: str
    dtypes: tuple[torch.dtype, ...]
    capability: tuple[int, int] | None = None
    hip: bool = False
    approximate_on: tuple[tuple[int, int], ...] = ()
    supports: Callable[..., bool] | None = None

    def run(self, arguments: tuple[Any, ...]) -> Tensor:
        x, result = arguments[0], self.function(*arguments)
        if not isinstance(result, Tensor) or _form(result) != _form(x):
            raise RuntimeError(
                f"respool.kernels.{self.kernel.name}: the {self.family} family returned "
                f"{_form(result) if isinstance(result, Tensor) else type(result).__name__}, but x is {_form(x)}"
            )
        return like(x, result)

    def trial(self, precision: str, arguments: tuple[Any, ...]) -> bool | None:
        """Whether the implementation meets the class on these arguments. None if it does not take them."""
        expected = self.kernel.definition(*arguments)
        if expected.numel() == 0 or (self.supports is not None and not self.supports(*arguments)):
            return None
        result = self.run(arguments)
        if torch.equal(_bytes(result), _bytes(expected)):
            return True
        finite = expected.isfinite()
        if precision == "exact" or not torch.equal(result.isfinite(), finite):
            return False

        def distance(a: Tensor, b: Tensor | int) -> float:
            wide = a.to(torch.promote_types(a.dtype, torch.float32))
            return float(torch.linalg.vector_norm(torch.where(finite, wide - b, 0), dtype=torch.float64))

        if precision == "fast":
            return distance(result, expected) <= _FAST_TOLERANCE[result.dtype] * distance(expected, 0)
        truth = self.kernel.definition(*(_widest(a) if isinstance(a, Tensor) else a for a in arguments))
        return distance(truth, result) <= _STRICT_MARGIN * distance(truth, expected)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def _widest(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
