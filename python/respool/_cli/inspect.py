"""`respool report` on a log of TORCH_TRACE, or on the folder of an inspection."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from respool._inspect.results import NAMES, CompileReport
from respool._reports import folders
from respool._reports.report import ReportError, _call, native


def logs_in(paths: list[str]) -> list[Path]:
    """Nothing unless the paths stand for logs of torch.compile."""
    found = [_logs_at(Path(path)) for path in paths]
    if any(found) and not all(found):
        raise ReportError(f"{paths[found.index([])]} cannot be in one report with a log of torch.compile")
    return [log for logs in found for log in logs]


def report(args: argparse.Namespace, logs: list[Path], outputs: Mapping[str, Path]) -> str:
    for kind, path in outputs.items():
        if kind not in ("json", "md", "html"):
            args.parser.error(f"--{kind} is for profiles. A log of torch.compile has --json, --md, --html and --folder")
        if path.exists() and any(map(path.samefile, logs)):
            args.parser.error(f"--{kind} {path} would overwrite an input")
    compiles = CompileReport(logs)
    text = compiles.render("text")
    try:
        for kind, path in outputs.items():
            path.write_text(compiles.render(kind), encoding="utf-8")
        if args.folder:
            text += f"\nIts files are in {_write_folder(compiles, logs, args.folder)}.\n"
    except OSError as error:
        args.parser.error(f"cannot write {error.filename}: {error.strerror}" if error.filename else str(error.strerror))
    return text


def _write_folder(compiles: CompileReport, logs: list[Path], wanted: Path) -> Path:
    folder = folders.claim(wanted, NAMES, spared=logs)
    compiles.write(folder)
    (folder / NAMES.first).unlink()
    return folder


def _logs_at(path: Path) -> list[Path]:
    if path.is_dir():
        candidates = sorted([*path.glob("*.log"), *path.glob("*.log.gz")])
    else:
        candidates = [path.with_name(NAMES.first) if path.name in NAMES.others else path]
    # A pipe can be read only once.
    return [log for log in candidates if log.is_file() and _call(native().is_compile_log, bytes(log))]
