"""`respool doctor`: what is installed, what works, and the fix for what does not. It builds nothing."""

import importlib.metadata
import importlib.util
import os
import platform
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from respool._loader.build import find_compiler, find_python_headers
from respool._loader.cache_paths import engines_dir
from respool._loader.key import EngineUnavailable, supported_torch
from respool._loader.libstdcxx import loaded_libstdcxx
from respool._loader.load import is_disabled, load_existing


@dataclass
class Diagnosis:
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        facts = [f"{name:<14}{value}" for name, value in self.facts.items()]
        verdict = [f"problem: {problem}" for problem in self.problems] or ["No problems found."]
        return "\n".join([*facts, "", *verdict])


def diagnose() -> Diagnosis:
    found = Diagnosis()
    found.facts["respool"] = _installed_version()
    found.facts["python"] = f"{platform.python_version()} ({sys.executable})"
    if is_disabled():
        value = os.environ["RESPOOL_DISABLE"]
        found.problems.append(f"RESPOOL_DISABLE={value} turns accelerate() into a no-op. Unset it.")
    try:
        torch = supported_torch()
    except EngineUnavailable as error:
        found.problems.append(str(error))
        return found
    found.facts["torch"] = f"{torch.version} ({torch.root})"
    found.facts["libstdc++"] = str(loaded_libstdcxx() or "not found")

    gpus = _gpus()
    found.facts["GPUs"] = "; ".join(gpus) or "none that torch can use, so models replay on the CPU"
    if engine := _check_engine(found):
        _check_recording(found, engine)
        _check_cuda(found, engine, has_gpu=bool(gpus))
    _list_families(found, has_engine=engine is not None, has_gpu=bool(gpus))
    return found


def _installed_version() -> str:
    try:
        return importlib.metadata.version("respool")
    except importlib.metadata.PackageNotFoundError:
        return "a source tree, not installed"


def _gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [torch.cuda.get_device_properties(index) for index in range(count)]
    return [f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)" for gpu in devices]


def _check_engine(found: Diagnosis) -> ModuleType | None:
    try:
        engine = load_existing()
    except EngineUnavailable as error:
        found.facts["engine"] = "does not load"
        found.problems.append(str(error))
        return None
    found.facts["engine"] = str(engine.__file__) if engine else "not built"
    found.facts["engine cache"] = str(engines_dir())
    if engine:
        return engine

    found.problems.append(
        "there is no engine for this torch yet, so the first use would build it. Run `respool build`."
    )
    _check_writable(found, engines_dir())
    try:
        found.facts["compiler"] = shlex.join(find_compiler())
        find_python_headers()
    except EngineUnavailable as error:
        found.problems.append(str(error))
    return None


def _check_recording(found: Diagnosis, engine: ModuleType) -> None:
    reason = engine.self_test()
    found.facts["recording"] = "fails" if reason else "works"
    if reason:
        found.problems.append(f"models run eager on this torch: {reason}. Install an official release of torch.")


def _check_cuda(found: Diagnosis, engine: ModuleType, *, has_gpu: bool) -> None:
    status = engine.cuda_status()
    found.facts["CUDA driver"] = "found" if status["driver"] else "not found"
    found.facts["NVRTC"] = status["nvrtc"] or "not found"
    found.facts["CUDA fusion"] = "usable" if has_gpu and not status["problem"] else "not usable"
    found.facts["kernel cache"] = status["kernel_cache"]
    if not has_gpu:
        return
    if status["problem"]:
        found.problems.append(
            f"CUDA kernels cannot be fused: {status['problem']}. Install a CUDA build of torch, which brings NVRTC."
        )
    _check_writable(found, Path(status["kernel_cache"]))


def _list_families(found: Diagnosis, *, has_engine: bool, has_gpu: bool) -> None:
    from respool.kernels._adapters import PACKAGES

    obstacles = {"native": "" if has_engine else "needs the engine"}
    for family, package in PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            obstacles[family] = f"needs {package.replace('_', '-')}"
        else:
            obstacles[family] = obstacles["native"] if has_gpu else "needs a GPU"
    usable = ", ".join([*(family for family, obstacle in obstacles.items() if not obstacle), "pytorch"])
    others = "; ".join(f"{family} {obstacle}" for family, obstacle in obstacles.items() if obstacle)
    found.facts["families"] = f"{usable} ({others})" if others else usable


def _check_writable(found: Diagnosis, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        found.problems.append(f"{folder} cannot be written. Set RESPOOL_CACHE_DIR to a writable folder.")
