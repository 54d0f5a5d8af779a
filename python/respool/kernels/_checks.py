"""What the named kernels ask of their arguments. Each error names the kernel and both sides."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Checks:
    """Holds the other arguments of one call against its `x`."""

    def __init__(self, kernel: str, x: Tensor, *, rank: int = 1) -> None:
        self.prefix = f"respool.kernels.{kernel}: "
        self.x = x
        self._is_tensor("x", x)
        if x.dtype not in FLOATS:
            raise TypeError(f"{self.prefix}x is {x.dtype}, but must be float16, bfloat16, float32 or float64")
        if x.dim() < rank:
            raise self.error(f"x has shape {tuple(x.shape)}, but needs at least {rank} dimensions")

    def error(self, text: str) -> ValueError:
        return ValueError(self.prefix + text)

    def mismatch(self, name: str, tensor: Tensor, advice: str) -> ValueError:
        return self.error(f"{name} has shape {tuple(tensor.shape)}, but x has shape {tuple(self.x.shape)}: {advice}")

    def operand(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
        self._is_tensor(name, tensor)
        x = self.x
        if tensor.device != x.device:
            raise self.error(f"{name} is on {tensor.device}, but x is on {x.device}")
        # The two 16-bit types in one call are a model that was cast by half.
        if tensor.dtype not in dtypes or (tensor.dtype != x.dtype and tensor.itemsize == x.itemsize == 2):
            raise TypeError(f"{self.prefix}{name} is {tensor.dtype}, but x is {x.dtype}")

    def shaped(
        self, name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
    ) -> None:
        if tensor is None:
            return
        self.operand(name, tensor, dtypes)
        if tuple(tensor.shape) != tuple(shape):
            raise self.mismatch(name, tensor, f"expected {tuple(shape)}")

    def spread(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        """`tensor` expands to `shape`. Dimensions cannot be left out: (batch, width) could pass for (tokens, width)."""
        fits = tensor.dim() in (1, len(shape)) and tensor.shape[-1] == shape[-1]
        if not fits or any(size != 1 and size != full for size, full in zip(tensor.shape[:-1], shape, strict=False)):
            raise self.mismatch(name, tensor, f"expected {tuple(shape)}, with 1 in place of any size but the last")

    def rows(self, segments: Sequence[int] | None, **tensors: Tensor | None) -> None:
        """Tensors with a row for each token, or for each segment."""
        shape = list(self.x.shape)
        if segments is not None:
            shape[-2] = self._count(segments)
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            self.operand(name, tensor)
            self.spread(name, tensor, shape)
            if segments is not None and (tensor.dim() < 2 or tensor.shape[-2] != shape[-2]):
                raise self.mismatch(name, tensor, f"expected a row for each of its {shape[-2]} segments")

    def given(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self._is_tensor(name, tensor)

    def number(self, name: str, value: object, *types: type) -> None:
        if isinstance(value, bool) or not isinstance(value, types):
            raise TypeError(f"{self.prefix}{name} is a {type(value).__name__}, but must be {types[0].__name__}")

    def _count(self, segments: Sequence[int]) -> int:
        for length in segments:
            self.number("a length in segments", length, int, torch.SymInt)
        if self.x.dim() >= 2 and segments and all(length >= 0 for length in segments):
            tokens = self.x.shape[-2]
            if sum(segments) == tokens:
                return len(segments)
            if len(segments) == 1 and segments[0] > 0 and tokens % segments[0] == 0:
                return tokens // segments[0]
        raise self.error(
            f"segments is {tuple(segments)}, but x has shape {tuple(self.x.shape)}: expected one length that "
            "divides its tokens, which are the last dimension but one, or lengths that add up to them"
        )

    def _is_tensor(self, name: str, value: object) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.prefix}{name} is a {type(value).__name__}, but must be a tensor")
