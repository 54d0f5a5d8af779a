"""The `respool` command. Each subcommand imports what it needs, so that `--help` does not wait for torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from respool._cli.report import add_commands
from respool._cli.run import add_command
from respool._loader.key import EngineUnavailable
from respool._reports.report import ReportError

DONE, FAILED, BAD_INPUT = 0, 1, 2  # argparse itself exits with 2 on bad usage


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return DONE if args.run(args) else FAILED
    except EngineUnavailable as error:
        print(f"respool: {error}", file=sys.stderr)
        return FAILED
    except ReportError as error:
        print(f"respool: {error}", file=sys.stderr)
        return BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="respool",
        description="Run an unmodified PyTorch model at the speed of its GPU, with the same bits as eager.",
        epilog="Exit status: 0 done, 1 a failed comparison, check or build, 2 bad input or usage.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser("demo", help="run a built-in model eagerly and with respool, and compare")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU, else cpu")
    demo.add_argument(
        "--out", type=_report_path, default="respool-demo.md", help="the Markdown report (default: %(default)s)"
    )
    demo.set_defaults(run=_demo, parser=demo)

    add_command(commands, _report_path)
    add_commands(commands, _report_path)

    doctor = commands.add_parser("doctor", help="show versions, devices and caches, and the fix for each problem")
    doctor.set_defaults(run=_doctor)

    build = commands.add_parser("build", help="build the engine for this torch ahead of the first use")
    build.add_argument("--force", action="store_true", help="build even if there is an engine for this torch")
    build.set_defaults(run=_build)
    return parser


def _report_path(text: str) -> Path:
    path = Path(text)
    try:
        if path.is_dir():
            raise argparse.ArgumentTypeError(f"{path} is a folder: expected a file name")
        if not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {path}: {error.strerror}") from error
    return path


def _demo(args: argparse.Namespace) -> bool:
    from respool._loader.load import load

    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or torch's profiler logs an error where there is no GPU
    load()  # any build happens here, outside the timed warm-up

    import torch

    from respool._cli.demo import run_demo

    if args.device == "cuda" and not torch.cuda.is_available():
        args.parser.error("--device cuda: torch sees no GPU (`respool doctor` says more)")
    result = run_demo(torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu")))
    print(result.text())
    page = args.out.with_suffix(".profile.html")
    try:
        args.out.write_text(result.markdown(), encoding="utf-8")
        result.profile.save(page)
    except OSError as error:
        args.parser.error(f"cannot write {error.filename or args.out}: {error.strerror}")
    print(f"\nThe report is in {args.out}, and its profile by module also in {page}.")
    if result.failure:
        print(f"respool: {result.failure}", file=sys.stderr)
    return result.failure is None


def _doctor(args: argparse.Namespace) -> bool:
    from respool._cli.doctor import diagnose

    diagnosis = diagnose()
    print(diagnosis)
    return not diagnosis.problems


def _build(args: argparse.Namespace) -> bool:
    from respool._loader.load import build_if_missing, load

    build_if_missing(force=args.force)
    print(load().__file__)
    return True
