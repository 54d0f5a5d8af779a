"""The named kernels and the families, numbered as the engine knows them."""

from collections.abc import Callable

from torch import Tensor

from respool.kernels import _definitions

# `register` adds to these.
families = ["native", "kitchen", "triton", "pytorch"]

KERNELS: list["Kernel"] = []


class Kernel:
    def __init__(self, definition: Callable[..., Tensor], parameters: str) -> None:
        self.number = len(KERNELS)
        self.name = definition.__name__
        self.parameters = parameters  # of its operator, after x
        self.definition = definition
        self.definition_in_place = _definitions.in_place(definition)
        KERNELS.append(self)


RMS_NORM = Kernel(_definitions.rms_norm, "Tensor? weight, float eps")
LAYER_NORM_MODULATE = Kernel(
    _definitions.layer_norm_modulate,
    "Tensor scale, Tensor? shift, Tensor? weight, Tensor? bias, float eps, SymInt[]? segments",
)
RMS_NORM_MODULATE = Kernel(
    _definitions.rms_norm_modulate, "Tensor scale, Tensor? shift, Tensor? weight, float eps, SymInt[]? segments"
)
SCALE_SHIFT = Kernel(_definitions.scale_shift, "Tensor scale, Tensor? shift, SymInt[]? segments")
GATED_RESIDUAL = Kernel(_definitions.gated_residual, "Tensor update, Tensor gate, SymInt[]? segments")
SWIGLU = Kernel(_definitions.swiglu, "Tensor up")
GEGLU = Kernel(_definitions.geglu, "Tensor up, str approximate")
ROPE = Kernel(_definitions.rope, "Tensor cos, Tensor? sin, bool interleaved")
RMS_NORM_ROPE = Kernel(
    _definitions.rms_norm_rope, "Tensor? weight, Tensor cos, Tensor? sin, bool interleaved, float eps"
)
GROUP_NORM_SILU = Kernel(_definitions.group_norm_silu, "int groups, Tensor? weight, Tensor? bias, float eps")
