"""Where respool keeps what it builds. The kernel cache, in C++, follows the same rule."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("RESPOOL_CACHE_DIR"):
        return Path(chosen).absolute()
    if xdg := os.environ.get("XDG_CACHE_HOME"):
        return Path(xdg, "respool").absolute()
    return Path(os.path.expanduser("~"), ".cache", "respool").absolute()


def engines_dir() -> Path:
    return cache_root() / "engines"
