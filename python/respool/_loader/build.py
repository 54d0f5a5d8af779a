"""Compile the engine for one torch: offline, with nothing but a C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from respool._common.host_memory import host_memory
from respool._loader.bundle import Bundle
from respool._loader.key import EngineUnavailable, TorchBuild
from respool._loader.libstdcxx import loaded_libstdcxx

_BYTES_PER_JOB = 2 << 30  # what a compiler takes to read torch's headers, with some room
# With fewer jobs it is quicker to compile each folder as one file, which reads torch's headers once.
_JOBS_FOR_SINGLE_FILES = 8
_ERROR_LINES = 12


def progress(message: str) -> None:
    print(f"respool: {message}", file=sys.stderr, flush=True)


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = shlex.split(chosen)
        except ValueError as error:
            raise EngineUnavailable(f"CXX is {chosen!r}, which is not a command ({error}).") from error
        if not shutil.which(command[0]):
            raise EngineUnavailable(f"CXX is {chosen!r}, which was not found. Set it to a C++20 compiler, or unset it.")
        return command
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise EngineUnavailable(
        "building the engine for this torch needs a C++20 compiler, and none was found. "
        "Install one (`apt install g++`) or set CXX, then run `respool build`."
    )


def find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise EngineUnavailable(
            f"building the engine needs Python.h, which is not in {folder}. Install Python's headers "
            f"(`apt install python{sysconfig.get_python_version()}-dev`), then run `respool build`."
        )
    return folder


def find_cuda_headers(torch: TorchBuild) -> list[Path]:
    """The folder of CUDA's headers, if there is one. From torch 2.13 on, graphs need them."""
    homes = [os.environ.get("CUDA_HOME"), torch.root.parent / "triton/backends/nvidia", "/usr/local/cuda"]
    folders = [Path(home, "include") for home in homes if home]
    return [folder for folder in folders if (folder / "crt/host_defines.h").is_file()][:1]


def job_count() -> int:
    if chosen := os.environ.get("RESPOOL_BUILD_JOBS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise EngineUnavailable(f"RESPOOL_BUILD_JOBS is {chosen!r}: expected a whole number, 1 or more.")
        return int(chosen)
    return max(1, min(len(os.sched_getaffinity(0)), host_memory().total // _BYTES_PER_JOB))


def build_engine(bundle: Bundle, torch: TorchBuild, output: Path, log: Path) -> None:
    """Write the engine to `output`. If the compiler fails, its command and all it printed go to `log`."""
    try:
        compiler, jobs = find_compiler(), job_count()
    except EngineUnavailable as error:
        if not (releases := bundle.prebuilt_releases()):
            raise
        raise EngineUnavailable(
            f"{error} The package's own engines are for other builds of torch: {', '.join(releases)}."
        ) from None
    command = [*compiler, *bundle.compile_flags, f"-I{bundle.source_root}"]
    torch_headers = [torch.root / "include", torch.root / "include/torch/csrc/api/include"]
    for folder in (*torch_headers, find_python_headers(), *find_cuda_headers(torch)):
        command += ["-isystem", str(folder)]

    sources = [source.relative_to(bundle.source_root) for source in bundle.engine_sources()]
    if not sources or not bundle.core_library.is_file():
        raise EngineUnavailable(f"{bundle.root} lacks the core library or the engine's sources. Install respool again.")
    units: dict[str, list[Path]] = {}
    for source in sources:
        units.setdefault(str(source) if jobs >= _JOBS_FOR_SINGLE_FILES else source.parts[0], []).append(source)
    objects = [output.with_name(f"{index}.o") for index in range(len(units))]
    compilations = {}
    for (name, (*others, last)), target in zip(units.items(), objects, strict=True):
        included = [flag for source in others for flag in ("-include", str(bundle.source_root / source))]
        compilations[name] = [*command, *included, "-c", str(bundle.source_root / last), "-o", str(target)]
    link = [*compiler, "-shared", *bundle.link_flags, *map(str, objects), str(bundle.core_library)]
    link += [str(shutil.copy(library, output.parent)) for library in bundle.carried_libraries()]
    link += ["-Wl,-rpath,$ORIGIN"]
    # Ahead of the compiler's own, whose newer versions of the same symbols this process may not have.
    if libstdcxx := loaded_libstdcxx():
        link += [str(libstdcxx)]
    link += [f"-L{torch.root / 'lib'}", *(f"-l{name}" for name in bundle.libraries), "-o", str(output)]

    progress(f"building the engine for torch {torch.version}, once: {len(units)} parts, {jobs} at a time")
    start = time.monotonic()
    try:
        _compile_all(compilations, jobs)
        _run(link)
    except subprocess.CalledProcessError as failure:
        log.write_text(f"{shlex.join(failure.cmd)}\n{failure.output}")
        raise EngineUnavailable(
            f"building the engine for torch {torch.version} failed: {compiler[0]} exited with {failure.returncode}.\n"
            f"{_first_errors(failure.output)}\nThe full output is in {log}. "
            "Set CXX to a C++20 compiler (g++ 12 or newer), or RESPOOL_BUILD_JOBS=1 if memory ran out, "
            "then run `respool build`."
        ) from None
    for target in objects:
        target.unlink()
    progress(f"built the engine in {time.monotonic() - start:.0f} s")


def _compile_all(commands: dict[str, list[str]], jobs: int) -> None:
    stop = threading.Event()

    def compile_one(command: list[str]) -> bool:
        if stop.is_set():
            return False
        try:
            _run(command)
        except BaseException:
            stop.set()
            raise
        return True

    with ThreadPoolExecutor(jobs) as pool:
        try:
            names = {pool.submit(compile_one, command): name for name, command in commands.items()}
            for done, future in enumerate(as_completed(names), start=1):
                if future.result():
                    progress(f"[{done}/{len(names)}] {names[future]}")
        finally:
            stop.set()  # after Ctrl-C, leaving the pool would otherwise start every queued file


def _run(command: list[str]) -> None:
    subprocess.run(
        command,
        check=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _first_errors(output: str) -> str:
    lines = output.splitlines()
    first = next((index for index, line in enumerate(lines) if "error" in line), 0)
    return "\n".join(f"  {line[:300]}" for line in lines[first : first + _ERROR_LINES])
