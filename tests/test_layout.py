"""Holds the includes and the imports to the tables in docs/architecture.md."""

import ast
import fnmatch
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAX_UNITS = 25
CPP, PYTHON = (".h", ".cpp", ".cuh"), (".py",)


def read_tables():
    """Each folder, and the folders that it may use."""
    row = r"^\| `((?:src|include|python)/\S*)` \|[^|]*\|([^|]*)\|$"
    rows = re.findall(row, (ROOT / "docs/architecture.md").read_text(), re.M)
    uses = {folder.rstrip("/"): re.findall(r"`(\S+?)`", names) for folder, names in rows}

    def resolve(folder, name):
        """A name is looked for below the folder, and then further and further up. It may hold a `*`."""
        if name == "core":
            return [other for other in uses if re.match("src/(?!engine|frontend|libtorch|report)", other)]
        for parent in Path(folder, name[0]).parents:
            if found := fnmatch.filter(uses, (parent / name).as_posix()):
                return found
        raise AssertionError(f"{folder} may use {name}, which is not in the tables")

    return {folder: {to for name in names for to in resolve(folder, name)} - {folder} for folder, names in uses.items()}


ALLOWED = read_tables()


def sources(folder, suffixes):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes and "_native" not in path.parts]


def folder_of(path):
    return path.parent.relative_to(ROOT).as_posix()


def includes_of(path):
    return re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.M)


def imports_of(path):
    """The packages of respool that a module imports, also inside its functions. `import respool` loads none."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            if "." in name and (folder := "/".join(["python", *name.split(".")[:2]])) in ALLOWED:
                yield folder


def test_the_tables_have_every_folder_and_no_circle():
    found = {
        folder_of(path)
        for path in sources("src", (*CPP, ".html")) + sources("include", CPP) + sources("python", PYTHON)
    }
    assert found == set(ALLOWED)
    graphlib.TopologicalSorter(ALLOWED).prepare()


def test_includes_keep_to_the_tables():
    uses = [
        (path, folder_of(root / name))
        for path in sources("src", CPP) + sources("include", CPP)
        for name in includes_of(path)
        for root in (ROOT / "src", ROOT / "include")
        if (root / name).is_file()
    ]
    assert uses
    assert [(path, used) for path, used in uses if used not in ALLOWED[folder_of(path)] | {folder_of(path)}] == []


def test_imports_keep_to_the_tables():
    uses = [(path, used) for path in sources("python", PYTHON) for used in imports_of(path)]
    assert uses
    assert [(path, used) for path, used in uses if used not in ALLOWED[folder_of(path)] | {folder_of(path)}] == []


@pytest.mark.parametrize(
    ("headers", "folders"),
    [
        ("(ATen|c10|torch)/", {"engine", "frontend", "libtorch"}),
        ("pybind11/|Python.h|torch/csrc/autograd/python", {"frontend", "report_module"}),
    ],
    ids=["torch", "python"],
)
def test_only_some_folders_include(headers, folders):
    users = [path for path in sources("src", CPP) if any(re.match(headers, name) for name in includes_of(path))]
    assert {path.relative_to(ROOT).parts[1] for path in users} == folders


def test_no_folder_has_too_many_units():
    units = {path.with_suffix("") for path in sources("src", CPP) + sources("python", PYTHON)}
    assert {folder: count for folder, count in Counter(map(folder_of, units)).items() if count > MAX_UNITS} == {}
