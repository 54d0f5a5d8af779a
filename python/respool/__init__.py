"""Record a PyTorch model's forward pass, fuse its light ops and replay it, with the same bits as eager."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from respool import kernels
    from respool._api import FallbackError, accelerate, explain, register_key, restore
    from respool._explain import Explanation
    from respool._holders import take

__all__ = ["Explanation", "FallbackError", "accelerate", "explain", "kernels", "register_key", "restore", "take"]

_HOMES = {"Explanation": "respool._explain", "take": "respool._holders"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in __all__:
        raise AttributeError(f"module 'respool' has no attribute {name!r}")
    if name == "kernels":
        return import_module("respool.kernels")
    value = getattr(import_module(_HOMES.get(name, "respool._api")), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
