"""Load the C++ engine that fits the running torch, building it first if there is none."""

import functools
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from respool._common.locks import ForkSafeLock
from respool._common.paths import PACKAGE_ROOT
from respool._loader.build import progress
from respool._loader.bundle import find_bundle
from respool._loader.cache import cached_engine, ensure_engine
from respool._loader.key import EngineUnavailable, engine_key, supported_torch
from respool._loader.libstdcxx import load_advice

__all__ = ["EngineUnavailable", "build_if_missing", "engine", "load", "load_existing"]

_MODULE_NAME = "respool._engine"

_lock = ForkSafeLock()
_engine: ModuleType | None = None
_failure: str | None = None  # kept so that a process tries a failing build once, not once a model


@functools.cache
def engine() -> ModuleType:
    """The engine, loaded, tested and ready to record. Raises EngineUnavailable."""
    import torch

    module = load()
    if problem := module.self_test():
        raise EngineUnavailable(f"recording does not work with torch {torch.__version__}: {problem}")
    # The first match decides, and packages are often installed below the standard library.
    folders = [(os.path.dirname(torch.__file__), True), (PACKAGE_ROOT, True)]
    folders += [(folder, False) for folder in site.getsitepackages()]
    folders += [(sysconfig.get_path("stdlib"), True)]
    module.set_library_folders([(folder + os.sep, is_library) for folder, is_library in folders] + [("<frozen", True)])
    return module


def load() -> ModuleType:
    """The engine, or EngineUnavailable with the cause and the fix. Both outcomes are remembered."""
    global _engine, _failure
    with _lock:
        if _failure is not None:
            raise EngineUnavailable(_failure)
        if _engine is None:
            try:
                _engine = _import_existing() or _import_cached(ensure_engine(find_bundle(), supported_torch()))
            except EngineUnavailable as error:
                _failure = str(error)
                raise
        return _engine


def load_existing() -> ModuleType | None:
    """As load(), but None where that would have to build."""
    global _engine
    with _lock:
        if _engine is None:
            _engine = _import_existing()
        return _engine


def build_if_missing(*, force: bool = False) -> None:
    """Do the slow part of load() ahead of time, without loading anything."""
    if os.environ.get("RESPOOL_ENGINE") and not force:
        return
    torch, bundle = supported_torch(), find_bundle()
    if force or not bundle.prebuilt_engine(engine_key(torch, bundle.source_hash)).is_file():
        ensure_engine(bundle, torch, force=force)


def _import_existing() -> ModuleType | None:
    # An engine built for another torch aborts while loading, so the version is checked before anything else.
    torch = supported_torch()
    if chosen := os.environ.get("RESPOOL_ENGINE"):
        try:
            return _import(Path(chosen).absolute())
        except ImportError as error:
            advice = load_advice(error, f"Build it for torch {torch.version} and this Python, or unset RESPOOL_ENGINE.")
            raise EngineUnavailable(f"RESPOOL_ENGINE is {chosen}, which does not load ({error}). {advice}") from error

    bundle = find_bundle()
    key = engine_key(torch, bundle.source_hash)
    if cached := cached_engine(key):
        return _import_cached(cached)
    if (prebuilt := bundle.prebuilt_engine(key)).is_file():
        try:
            return _import(prebuilt)
        except ImportError as error:
            advice = load_advice(error, "One that is built here may.")
            progress(f"the engine that came with the package does not load here ({error}). {advice}")
    return None


def _import_cached(path: Path) -> ModuleType:
    try:
        return _import(path)
    except ImportError as error:
        advice = load_advice(error, "Run `respool build --force`.")
        raise EngineUnavailable(f"the engine in {path.parent} does not load ({error}). {advice}") from error


def _import(path: Path) -> ModuleType:
    return import_extension(_MODULE_NAME, path)


def import_extension(name: str, path: Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    sys.modules[name] = module
    return module


def is_disabled() -> bool:
    return os.environ.get("RESPOOL_DISABLE", "0") not in ("", "0")
