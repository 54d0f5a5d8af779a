"""The process's libstdc++. A conda environment brings its own, which is often older than the system's compiler."""

import re
from pathlib import Path

_MAPPED = re.compile(r"/.*/libstdc\+\+\.so[.\d]*$", re.MULTILINE)
_LACKS = re.compile(r"version `(GLIBCXX|CXXABI)_[\d.]+' not found|undefined symbol: (_Z(T[VIS])?N?K?R?S[tdios]|__cxa_)")


def loaded_libstdcxx() -> Path | None:
    """The one that torch has brought in, and that an engine will get too."""
    try:
        found = _MAPPED.search(Path("/proc/self/maps").read_text(errors="surrogateescape"))
    except OSError:
        return None
    return Path(found[0]) if found else None


def load_advice(error: ImportError, otherwise: str) -> str:
    """What to do about an extension that does not load. Building it again does not add to an old libstdc++."""
    if not _LACKS.search(str(error)):
        return otherwise
    return (
        f"{loaded_libstdcxx() or 'The libstdc++ that Python finds'} is too old for the compiler that built it. "
        "Update libstdc++: in a conda environment, run `conda install -c conda-forge libstdcxx-ng`."
    )
