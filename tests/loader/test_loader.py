"""The loader and the engine cache, on a package whose engine is a few lines of C++ with no torch in it."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import respool
from respool._loader import load as loader_load
from respool._loader.build import find_compiler
from respool._loader.bundle import Bundle, find_bundle
from respool._loader.cache import ensure_engine
from respool._loader.cache_paths import cache_root, engines_dir
from respool._loader.key import EngineUnavailable, TorchBuild, check_supported, engine_key, supported_torch
from respool._loader.libstdcxx import loaded_libstdcxx

TORCH = TorchBuild("2.11.0+cu130", "0123456789abcdef", debug=False, cxx11_abi=True, root=Path("/nowhere"))

MODULE_SOURCE = """
#include <Python.h>
#include "engine/answer.h"
static int fill(PyObject* module) { return PyModule_AddIntConstant(module, "answer", answer()); }
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void*)fill}, {0, nullptr}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_engine", nullptr, 0, nullptr, slots};
PyMODINIT_FUNC PyInit__engine() { return PyModuleDef_Init(&definition); }
"""

BUILD_IN_ANOTHER_PROCESS = f"""
import sys
from pathlib import Path, PosixPath
from respool._loader.bundle import Bundle
from respool._loader.cache import ensure_engine
from respool._loader.key import TorchBuild
print(ensure_engine(Bundle.read(Path(sys.argv[1])), {TORCH!r}))
"""


class Package:
    """A tiny installed respool, with an empty cache and a compiler that notes each call."""

    def __init__(self, folder, monkeypatch):
        self.root, self.calls, self.monkeypatch = folder / "_native", folder / "calls", monkeypatch
        self.write("src/frontend/bindings/module.cpp", MODULE_SOURCE)
        self.write("src/engine/answer.h", "int answer();")
        self.write("src/engine/answer.cpp", "int answer() { return ANSWER; }")
        self.write("librespool_core.a", "!<arch>\n")
        manifest = dict(source_hash="aaaa", compile_flags=["-fPIC", "-DANSWER=42"], link_flags=[], libraries=["m"])
        self.write("build.json", json.dumps(manifest))
        self.bundle = Bundle.read(self.root)
        self.key = engine_key(TORCH, self.bundle.source_hash)

        self.calls.touch()
        compiler = folder / "compiler"
        compiler.write_text(f'#!/bin/sh\necho "$*" >> "{self.calls}"\nexec {shlex.join(find_compiler())} "$@"\n')
        compiler.chmod(0o755)
        monkeypatch.setenv("CXX", str(compiler))
        monkeypatch.setenv("RESPOOL_CACHE_DIR", str(folder / "cache"))
        monkeypatch.delenv("RESPOOL_ENGINE", raising=False)
        monkeypatch.setattr(loader_load, "find_bundle", lambda: self.bundle)
        monkeypatch.setattr(loader_load, "supported_torch", lambda: TORCH)
        monkeypatch.setitem(sys.modules, "respool._engine", None)
        self.forget()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def forget(self):
        """Put the loader back as a new process finds it."""
        self.monkeypatch.setattr(loader_load, "_engine", None)
        self.monkeypatch.setattr(loader_load, "_failure", None)

    def build(self):
        return ensure_engine(self.bundle, TORCH)

    def start_build_process(self):
        command = [sys.executable, "-c", BUILD_IN_ANOTHER_PROCESS, str(self.root)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    @property
    def links(self):
        return self.calls.read_text().count("-shared")

    @property
    def compilations(self):
        return self.calls.read_text().count(" -c ")


@pytest.fixture
def package(tmp_path, monkeypatch):
    return Package(tmp_path, monkeypatch)


def test_a_rebuilt_engine_takes_along_the_libraries_that_the_package_carries(package):
    package.write("src/engine/answer.cpp", "int carried(); int answer() { return carried(); }")
    package.write("carried/source", "int carried() { return 7; }")
    command = [*find_compiler(), "-shared", "-fPIC", "-Wl,-soname,libcarried.so.1", "-o", "libcarried.so.1"]
    subprocess.run([*command, "-xc++", "source"], cwd=package.root / "carried", check=True)
    package.build()
    (package.root / "carried/libcarried.so.1").unlink()
    assert loader_load.load().answer == 7


@pytest.mark.parametrize("version", ["2.10.0", "2.11.0", "2.13.1+cpu", "2.16.0+cu132", "2.16.0a0+git1234"])
def test_supported_versions_get_keys_that_name_them(version):
    torch = TORCH._replace(version=version)
    check_supported(torch)
    assert engine_key(torch, "aaaa").startswith(f"torch{version.partition('+')[0]}-")


@pytest.mark.parametrize("version", ["2.9.1", "2.2.0", "2.17.0", "3.11.0", "unknown"])
def test_other_versions_are_refused_with_the_fix(version):
    with pytest.raises(EngineUnavailable, match=f"torch {version} is not supported.*2.10 to 2.16.*pip install"):
        check_supported(TORCH._replace(version=version))


@pytest.mark.parametrize(("change", "reason"), [(dict(debug=True), "debug build"), (dict(cxx11_abi=False), "ABI")])
def test_builds_with_another_abi_are_refused(change, reason):
    with pytest.raises(EngineUnavailable, match=reason):
        check_supported(TORCH._replace(**change))


def test_a_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(EngineUnavailable, match="free-threaded.*Use the default build"):
        supported_torch()


def test_a_newer_python_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EngineUnavailable, match="Python 3.15 is not.*3.14 or older"):
        patch.setattr(sys, "version_info", (3, 15, 0, "final", 0))
        supported_torch()


def test_a_missing_torch_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(EngineUnavailable, match="torch cannot be imported.*pip install"):
        supported_torch()


def test_the_version_is_checked_before_any_engine_is_opened(package, monkeypatch):
    monkeypatch.setenv("RESPOOL_ENGINE", str(package.build()))
    monkeypatch.setattr(loader_load, "supported_torch", supported_torch)
    monkeypatch.setattr("torch.__version__", "2.9.1")
    with pytest.raises(EngineUnavailable, match="torch 2.9.1 is not supported"):
        loader_load.load()
    assert sys.modules["respool._engine"] is None


def test_the_key_follows_torch_and_sources_but_not_paths_or_back_ends():
    key = engine_key(TORCH, "aaaa")
    assert f"{sys.version_info.major}{sys.version_info.minor}" in key.partition("cpython")[2]
    assert engine_key(TORCH._replace(version="2.11.0+cpu", root=Path("/elsewhere")), "aaaa") == key
    assert engine_key(TORCH._replace(version="2.11.1"), "aaaa") != key
    assert engine_key(TORCH._replace(commit="fedcba9876543210"), "aaaa") != key
    assert engine_key(TORCH, "bbbb") != key


def test_the_cache_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("RESPOOL_CACHE_DIR", "")
    assert cache_root() == Path("/home/someone/.cache/respool")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache_root() == Path("/xdg/respool")
    monkeypatch.setenv("RESPOOL_CACHE_DIR", "/chosen")
    assert engines_dir() == Path("/chosen/engines")


def test_the_first_use_builds_and_later_ones_do_not(package, capsys):
    assert loader_load.load_existing() is None
    engine = loader_load.load()
    assert (engine.__name__, engine.answer) == ("respool._engine", 42)
    assert Path(engine.__file__).parent == engines_dir() / package.key
    assert loader_load.load() is engine
    output = capsys.readouterr()
    assert output.out == ""
    assert "building the engine for torch 2.11.0" in output.err and "[2/2]" in output.err

    package.forget()
    assert loader_load.load().answer == 42
    assert package.links == 1
    assert capsys.readouterr().err == ""


def test_the_engine_in_the_wheel_needs_no_compiler(package, monkeypatch):
    (package.root / "engines").mkdir()
    shutil.move(package.build().parent, package.root / "engines" / package.key)
    monkeypatch.setenv("CXX", "no-such-compiler")
    loader_load.build_if_missing()
    assert loader_load.load().__file__ == str(package.bundle.prebuilt_engine(package.key))


def test_an_engine_in_the_wheel_that_does_not_load_is_rebuilt(package, capsys):
    package.write(f"engines/{package.key}/_engine.so", "not a library")
    assert loader_load.load().answer == 42
    assert "came with the package does not load" in capsys.readouterr().err


def test_without_a_compiler_the_engines_in_the_wheel_are_named(package, monkeypatch):
    for version in ("2.12.1", "2.10.0"):
        package.write(f"engines/{engine_key(TORCH._replace(version=version), 'aaaa')}/_engine.so", "")
    monkeypatch.setenv("CXX", "")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(EngineUnavailable, match=r"apt install g\+\+.*other builds of torch: 2.10.0, 2.12.1\.$"):
        loader_load.load()


def use_a_newer_libstdcxx(package, symbol, version):
    """Give the compiler a libstdc++ with a version of a symbol that the process's lacks, and use the symbol."""
    package.write("newer/source", f'extern "C" void {symbol}() {{}}')
    package.write("newer/versions", f"{version} {{ {symbol}; }};")
    command = [
        *find_compiler(),
        "-shared",
        "-fPIC",
        "-nostdlib",
        "-Wl,-soname,libstdc++.so.6,--version-script=versions",
    ]
    subprocess.run([*command, "-o", "libstdc++.so", "-xc++", "source"], cwd=package.root / "newer", check=True)
    source = f'extern "C" void {symbol}(); void (*volatile used)() = {symbol}; int answer() {{ return used ? 7 : 0; }}'
    package.write("src/engine/answer.cpp", source)
    package.bundle.link_flags.append(f"-L{package.root / 'newer'}")


def test_a_rebuilt_engine_binds_to_the_libstdcxx_of_the_process(package):
    import torch  # noqa: F401

    assert loaded_libstdcxx().is_file()
    use_a_newer_libstdcxx(package, "_ZSt9terminatev", "GLIBCXX_3.4.99")
    assert loader_load.load().answer == 7


@pytest.mark.parametrize(
    ("symbol", "is_from_elsewhere"),
    [("_ZSt9terminatev", True), ("_ZNSt6future4moreEv", False), ("_ZNKSt6future4moreEv", False), ("__cxa_more", False)],
)
def test_an_old_libstdcxx_is_named_and_no_rebuild_advised(package, monkeypatch, symbol, is_from_elsewhere):
    import torch  # noqa: F401

    use_a_newer_libstdcxx(package, symbol, "GLIBCXX_3.4.99")
    if is_from_elsewhere:
        monkeypatch.setattr("respool._loader.build.loaded_libstdcxx", lambda: None)
    with pytest.raises(EngineUnavailable, match="is too old.*conda install") as failure:
        loader_load.load()
    assert f"{loaded_libstdcxx()} is too old" in str(failure.value)
    assert "respool build" not in str(failure.value)


def test_force_builds_again(package):
    package.build()
    loader_load.build_if_missing()
    assert package.links == 1
    loader_load.build_if_missing(force=True)
    assert package.links == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda engine: os.truncate(engine, engine.stat().st_size // 2),
        lambda engine: engine.unlink(),
        lambda engine: engine.with_name("sha256").unlink(),
        lambda engine: (shutil.rmtree(engine.parent), engine.parent.write_text("a file")),
    ],
    ids=["truncated", "no engine", "no digest", "not a folder"],
)
def test_a_damaged_entry_is_rebuilt(package, capsys, damage):
    damage(package.build())
    assert loader_load.load().answer == 42
    assert package.links == 2
    assert "is damaged" in capsys.readouterr().err


def test_what_a_killed_build_left_is_cleared(package):
    (engines_dir() / f"{package.key}.building").mkdir(parents=True)
    (engines_dir() / f"{package.key}.building" / "7.o").write_text("half an object")
    entry = package.build().parent
    assert sorted(path.name for path in entry.iterdir()) == ["_engine.so", "sha256"]
    assert sorted(path.name for path in engines_dir().iterdir()) == [package.key, f"{package.key}.lock"]


def test_two_processes_on_an_empty_cache_build_once(package):
    engines_dir().mkdir(parents=True)
    with (engines_dir() / f"{package.key}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # held until both have found the cache empty
        processes = [package.start_build_process() for _ in range(2)]
        first_lines = [process.stderr.readline() for process in processes]
    paths = [process.communicate(timeout=120)[0].strip() for process in processes]
    assert all("waiting for another process" in line for line in first_lines)
    assert paths == [str(engines_dir() / package.key / "_engine.so")] * 2
    assert package.links == 1


def test_a_compile_error_stops_the_build_and_is_tried_once(package, monkeypatch):
    monkeypatch.setenv("RESPOOL_BUILD_JOBS", "1")
    package.write("src/engine/answer.cpp", "#error this torch lacks something")
    for _ in range(2):
        with pytest.raises(EngineUnavailable, match="(?s)failed.*this torch lacks something.*respool build"):
            loader_load.load()
    assert package.compilations == 1
    assert "answer.cpp" in (engines_dir() / f"{package.key}.log").read_text()
    assert not any(path.is_dir() for path in engines_dir().iterdir())


def test_an_engine_that_builds_but_does_not_load_is_not_built_again(package):
    package.write("src/engine/answer.cpp", "")
    for _ in range(2):
        package.forget()
        with pytest.raises(EngineUnavailable, match="does not load.*answer.*respool build --force"):
            loader_load.load()
    assert package.links == 1


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (dict(CXX="no-such-compiler"), "CXX is 'no-such-compiler', which was not found"),
        (dict(CXX="", PATH=""), r"needs a C\+\+20 compiler.*apt install g\+\+"),
        (dict(RESPOOL_BUILD_JOBS="0"), "RESPOOL_BUILD_JOBS is '0'"),
        (dict(RESPOOL_BUILD_JOBS="many"), "RESPOOL_BUILD_JOBS is 'many'"),
        (dict(RESPOOL_CACHE_DIR=f"{__file__}/cache"), "Set RESPOOL_CACHE_DIR to a writable folder"),
        (dict(RESPOOL_ENGINE="missing.so"), "RESPOOL_ENGINE is missing.so, which does not load"),
    ],
)
def test_a_bad_environment_is_named(package, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(EngineUnavailable, match=message):
        loader_load.load()
    assert package.compilations == 0


def test_missing_python_headers_are_named(package, monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(EngineUnavailable, match=r"needs Python.h.*apt install python3\.\d+-dev"):
        loader_load.load()


def test_respool_engine_loads_exactly_that_file(package, monkeypatch, tmp_path):
    chosen = shutil.copy(package.build(), tmp_path / "mine.so")
    monkeypatch.setenv("RESPOOL_ENGINE", str(chosen))
    assert loader_load.load().__file__ == str(chosen)


def test_the_bundle_is_found_in_any_folder_of_the_package(package, monkeypatch, tmp_path):
    monkeypatch.setattr(respool, "__path__", [str(tmp_path / "checkout")])
    with pytest.raises(EngineUnavailable, match="nothing built.*pip install"):
        find_bundle()
    respool.__path__.append(str(tmp_path))
    assert find_bundle() == package.bundle
    package.write("build.json", "{")
    with pytest.raises(EngineUnavailable, match="build.json cannot be read.*Install respool again"):
        find_bundle()
