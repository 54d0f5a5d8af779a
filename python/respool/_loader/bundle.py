"""The native files that an installed respool carries; cmake/wheel.cmake lays them out."""

import json
from dataclasses import dataclass
from pathlib import Path

import respool
from respool._common.paths import PACKAGE_ROOT
from respool._loader.key import EngineUnavailable, release_in_key

ENGINE_FILE = "_engine.so"


@dataclass(frozen=True)
class Bundle:
    root: Path
    source_hash: str
    compile_flags: list[str]
    link_flags: list[str]
    libraries: list[str]

    @classmethod
    def read(cls, root: Path) -> "Bundle":
        manifest = root / "build.json"
        try:
            return cls(root, **json.loads(manifest.read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise EngineUnavailable(f"{manifest} cannot be read ({error}). Install respool again.") from error

    @property
    def core_library(self) -> Path:
        return self.root / "librespool_core.a"

    @property
    def source_root(self) -> Path:
        return self.root / "src"

    def carried_libraries(self) -> list[Path]:
        """What the core was linked against where the package was built, and this machine may not have."""
        return sorted((self.root / "carried").glob("lib*"))

    def engine_sources(self) -> list[Path]:
        return sorted(self.source_root.rglob("*.cpp"))

    def prebuilt_engine(self, key: str) -> Path:
        return self.root / "engines" / key / ENGINE_FILE

    def prebuilt_releases(self) -> list[str]:
        """The releases of torch that the package has engines for."""
        return sorted(release_in_key(engine.parent.name) for engine in self.root.glob(f"engines/*/{ENGINE_FILE}"))


def find_bundle() -> Bundle:
    # An editable install spreads the package over the checkout and site-packages.
    for folder in respool.__path__:
        if (root := Path(folder, "_native")).is_dir():
            return Bundle.read(root)
    raise EngineUnavailable(
        f"respool was imported from {PACKAGE_ROOT}, a source tree with nothing built. "
        "Run `pip install .` in the checkout, or set RESPOOL_ENGINE to an engine built with CMake."
    )
