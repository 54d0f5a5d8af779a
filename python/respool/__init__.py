"""Record a PyTorch model's forward pass, fuse its light ops and replay it, with the same bits as eager."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from respool import kernels
    from respool._api import FallbackError, accelerate, explain, register_key, restore
    from respool._budget import BudgetError
    from respool._explain import Explanation
    from respool._holders import take
    from respool._memory import clear_memory
    from respool._meta import meta_init, to_meta
    from respool._weights import CheckpointError, check_meta, load_weights

__all__ = [
    "BudgetError",
    "CheckpointError",
    "Explanation",
    "FallbackError",
    "accelerate",
    "check_meta",
    "clear_memory",
    "explain",
    "kernels",
    "load_weights",
    "meta_init",
    "register_key",
    "restore",
    "take",
    "to_meta",
]

# The module of each name that is not in `_api`.
_HOMES = {
    "BudgetError": "_budget",
    "CheckpointError": "_weights",
    "Explanation": "_explain",
    "check_meta": "_weights",
    "clear_memory": "_memory",
    "load_weights": "_weights",
    "meta_init": "_meta",
    "take": "_holders",
    "to_meta": "_meta",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in __all__:
        raise AttributeError(f"module 'respool' has no attribute {name!r}")
    if name == "kernels":
        return import_module("respool.kernels")
    value = getattr(import_module("respool." + _HOMES.get(name, "_api")), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
