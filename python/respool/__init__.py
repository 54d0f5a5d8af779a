"""Record a PyTorch model's forward pass, fuse its light ops and replay it, with the same bits as eager."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from respool import kernels
    from respool._accelerate.acceleration import Acceleration
    from respool._accelerate.api import FallbackError, accelerate, explain, register_key, restore
    from respool._accelerate.budget import BudgetError
    from respool._accelerate.explain import Explanation
    from respool._accelerate.operators import vouch
    from respool._common.holders import take
    from respool._devices.audit import DeviceAudit, FactorySite, audit_default_device
    from respool._devices.default import default_device, keep_default_device
    from respool._inspect.api import Inspection, inspect_compile
    from respool._profile.api import Profiler, profile
    from respool._profile.signposts import label, signpost
    from respool._reports.report import Report
    from respool._weights.errors import CheckpointError
    from respool._weights.load import check_meta, load_weights
    from respool._weights.memory import clear_memory
    from respool._weights.meta import meta_init, to_meta

__all__ = [
    "Acceleration",
    "BudgetError",
    "CheckpointError",
    "DeviceAudit",
    "Explanation",
    "FactorySite",
    "FallbackError",
    "Inspection",
    "Profiler",
    "Report",
    "accelerate",
    "audit_default_device",
    "check_meta",
    "clear_memory",
    "default_device",
    "explain",
    "inspect_compile",
    "keep_default_device",
    "kernels",
    "label",
    "load_weights",
    "meta_init",
    "profile",
    "register_key",
    "restore",
    "signpost",
    "take",
    "to_meta",
    "vouch",
]

# The module of each name that is not in `_accelerate.api`.
_HOMES = {
    "Acceleration": "_accelerate.acceleration",
    "BudgetError": "_accelerate.budget",
    "CheckpointError": "_weights.errors",
    "DeviceAudit": "_devices.audit",
    "Explanation": "_accelerate.explain",
    "FactorySite": "_devices.audit",
    "Inspection": "_inspect.api",
    "Profiler": "_profile.api",
    "Report": "_reports.report",
    "audit_default_device": "_devices.audit",
    "check_meta": "_weights.load",
    "clear_memory": "_weights.memory",
    "default_device": "_devices.default",
    "inspect_compile": "_inspect.api",
    "keep_default_device": "_devices.default",
    "label": "_profile.signposts",
    "load_weights": "_weights.load",
    "meta_init": "_weights.meta",
    "profile": "_profile.api",
    "signpost": "_profile.signposts",
    "take": "_common.holders",
    "to_meta": "_weights.meta",
    "vouch": "_accelerate.operators",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in __all__:
        raise AttributeError(f"module 'respool' has no attribute {name!r}")
    if name == "kernels":
        return import_module("respool.kernels")
    value = getattr(import_module("respool." + _HOMES.get(name, "_accelerate.api")), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
