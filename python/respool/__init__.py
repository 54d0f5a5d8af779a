"""Record a PyTorch model's forward pass, fuse its light ops and replay it, with the same bits as eager."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from respool._api import FallbackError, accelerate, explain, register_key, restore
    from respool._explain import Explanation

__all__ = ["Explanation", "FallbackError", "accelerate", "explain", "register_key", "restore"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in __all__:
        raise AttributeError(f"module 'respool' has no attribute {name!r}")
    value = getattr(import_module("respool._explain" if name == "Explanation" else "respool._api"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
