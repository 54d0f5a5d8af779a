"""Which torch builds are supported, and the name of the engine that fits one.

The CMake build runs this file before the package is installed, so it imports nothing from respool.
"""

import re
import runpy
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

OLDEST_TORCH = (2, 10)
NEWEST_TORCH = (2, 16)
NEWEST_PYTHON = (3, 14)


class EngineUnavailable(RuntimeError):
    """The C++ engine cannot be loaded. The message gives the cause and the fix."""


class TorchBuild(NamedTuple):
    version: str
    commit: str
    debug: bool
    cxx11_abi: bool
    root: Path

    @property
    def release(self) -> str:
        """The version less its "+cu130" or "+cpu": one engine serves all builds of a release."""
        return self.version.partition("+")[0]


def supported_torch() -> TorchBuild:
    """Import torch and describe it, or raise EngineUnavailable if no engine can be built for it."""
    check_python()
    try:
        import torch
    except (ImportError, OSError) as error:
        raise EngineUnavailable(f"torch cannot be imported ({error}). Run `{_install_command()}`.") from error
    build = TorchBuild(
        version=str(torch.__version__),
        commit=torch.version.git_version,
        debug=torch.version.debug,
        cxx11_abi=torch.compiled_with_cxx11_abi(),
        root=Path(torch.__file__).parent,
    )
    check_supported(build)
    return build


def unpacked_torch(root: Path) -> TorchBuild:
    """As supported_torch(), for the files of an official wheel, which all have the C++11 ABI. Imports nothing."""
    facts = runpy.run_path(str(root / "version.py"))
    build = TorchBuild(facts["__version__"], facts["git_version"], facts["debug"], cxx11_abi=True, root=root)
    check_supported(build)
    return build


def check_supported(torch: TorchBuild) -> None:
    match = re.match(r"(\d+)\.(\d+)", torch.version)
    if not match or not OLDEST_TORCH <= (int(match[1]), int(match[2])) <= NEWEST_TORCH:
        raise EngineUnavailable(
            f"torch {torch.version} is not supported: respool needs {_dotted(OLDEST_TORCH)} to "
            f"{_dotted(NEWEST_TORCH)}. Run `{_install_command()}`."
        )
    if torch.debug or not torch.cxx11_abi:
        kind = "is a debug build" if torch.debug else "was built with the pre-C++11 library ABI"
        raise EngineUnavailable(
            f"torch {torch.version} {kind}, which the engine cannot link to. Install an official build of torch."
        )


def check_python() -> None:
    """The guards read the interpreter's bytecode and objects, and rely on its lock."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise EngineUnavailable(
            "this is a free-threaded build of Python, and respool needs the GIL. Use the default build of Python."
        )
    if (version := sys.version_info[:2]) > NEWEST_PYTHON:
        raise EngineUnavailable(
            f"Python {_dotted(version)} is not supported: respool cannot yet follow its bytecode. "
            f"Use Python {_dotted(NEWEST_PYTHON)} or older."
        )


def platform_key(torch: TorchBuild) -> str:
    return f"torch{torch.release}-{torch.commit[:10]}-{sysconfig.get_config_var('SOABI')}"


def engine_key(torch: TorchBuild, source_hash: str) -> str:
    """Name an engine by torch build, Python ABI and sources: no path or compiler, so it can move between machines."""
    return f"{platform_key(torch)}-{source_hash}"


def release_in_key(key: str) -> str:
    return key.removeprefix("torch").partition("-")[0]


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _install_command() -> str:
    major, minor = NEWEST_TORCH
    return f"pip install 'torch>={_dotted(OLDEST_TORCH)},<{major}.{minor + 1}'"
