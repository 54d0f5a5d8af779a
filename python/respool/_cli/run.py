"""`respool run`: runs a script as Python would. The script imports torch, so its environment variables still count."""

import argparse
import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import respool
from respool._cli.import_hook import after_import
from respool._common import sizes
from respool._common.precisions import PRECISIONS
from respool._loader.key import EngineUnavailable
from respool._loader.load import is_disabled
from respool._reports.report import format_of, with_tag

_RUNNERS = {__file__, runpy.run_path.__code__.co_filename}  # whose frames stand above the script's


def add_command(commands: Any, output_path: Callable[[str], Path]) -> None:
    run = commands.add_parser(
        "run",
        help="run an unmodified script, and accelerate the models that it calls without grad",
        usage="respool run [options] (script.py | -m module) [argument ...]",
        allow_abbrev=False,  # or one of the script's arguments could be refused as ambiguous
    )
    add = run.add_argument
    add("--budget", type=_size, metavar="SIZE", help="device memory for all its models, such as 6GB, 80%% or auto")
    add("--host-budget", type=_size, metavar="SIZE", help="the most memory to pin for them")
    add("--precision", choices=PRECISIONS, default="exact", help="default: %(default)s")
    add("--profile", type=output_path, metavar="OUT", help="profile each model's own calls: .html, .json, .md or .csv")
    add("--audit-device", type=output_path, metavar="OUT", help="append the lines that rely on the default device")
    add("--inspect-compile", type=Path, metavar="DIR", help="write what torch.compile makes")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, as by python -m, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="the script, and its arguments")
    run.set_defaults(run=_run, parser=run)


def _size(text: str) -> str:
    try:
        sizes.parse("a size", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _run(args: argparse.Namespace) -> bool:
    is_module = args.module is not None
    words = args.module + args.script if is_module else args.script[args.script[:1] == ["--"] :]
    if not words:
        args.parser.error("expected a script, or -m and a module")
    if not is_module and not os.access(words[0], os.R_OK):
        args.parser.error(f"cannot read the script {words[0]}")
    tools = _Tools(args, words[0])
    sys.argv = words
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    atexit.register(tools.finish)  # which waits for the script's threads, and comes after its own exit handlers
    after_import("torch", tools.start)
    try:
        tools.kept = (
            runpy.run_module(words[0], run_name="__main__", alter_sys=True) if is_module else _execute(words[0])
        )
    except Exception as error:
        error = tools.error = error.with_traceback(_scripts_part(error.__traceback__))
        if isinstance(error, ImportError) and not error.__traceback__:
            atexit.unregister(tools.finish)
            args.parser.error(str(error))
        sys.excepthook(type(error), error, error.__traceback__)
        return False
    return True


def _execute(path: str) -> object:
    """For a plain file, runpy would give `sys.argv[0]` and `__file__` one value, and take `__main__` away again."""
    if pkgutil.get_importer(path):  # a folder or a zip file
        return runpy.run_path(path, run_name="__main__")
    loader = SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=loader.path, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True), vars(main))
    return main


def _scripts_part(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_code.co_filename in _RUNNERS:
        traceback = traceback.tb_next
    return traceback


class _Tools:
    """What the options ask for, from the script's import of torch until its end."""

    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self._args, self._name, self._process = args, name, os.getpid()
        self._rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
        self._open = ExitStack()
        self._summary: Callable[[], list[str]] = lambda: [f"{name} did not import torch."]
        self.kept: object = None  # the script's globals, so that its models can still be explained
        self.error: BaseException | None = None
        try:
            self._check_outputs()
        except (OSError, ValueError) as error:
            args.parser.error(
                f"cannot write {error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
            )

    def _check_outputs(self) -> None:
        """Also makes the paths absolute, since the script may change its folder."""
        args = self._args
        if args.profile:
            format_of(args.profile)
            args.profile = args.profile.absolute()
            if self._rank:
                args.profile = with_tag(args.profile, f"rank{self._rank}")
            _check_writable(args.profile)
        if args.audit_device:
            args.audit_device = args.audit_device.absolute()
            args.audit_device.open("ab").close()
        if args.inspect_compile:
            args.inspect_compile = args.inspect_compile.absolute() / (f"rank{self._rank}" if self._rank else "")
            args.inspect_compile.mkdir(parents=True, exist_ok=True)
            _check_writable(args.inspect_compile / "index.html")

    def start(self) -> None:
        from respool._cli.discovery import Discovery
        from respool._cli.run_profiles import RunProfiles

        args = self._args
        profiles = None
        try:
            if args.inspect_compile:
                self._open.enter_context(respool.inspect_compile(args.inspect_compile))
            if args.audit_device:
                label = f"{self._name}, rank {self._rank}" if self._rank else self._name
                self._open.enter_context(respool.audit_default_device(args.audit_device, label))
            found = Discovery(args.precision, args.budget, args.host_budget)
            if args.profile and not is_disabled():
                rank = int(self._rank) if self._rank and self._rank.isdecimal() else None
                profiles = RunProfiles(args.profile, rank, found.number_of)
        except EngineUnavailable as error:
            self._summary = list
            self._say([f"the script runs eager: {error}"])
        else:
            self._summary = lambda: found.summary() + (profiles.save(found.calls_of) if profiles else [])

    def finish(self) -> None:
        if os.getpid() != self._process:
            return
        try:
            self._say(self._summary())
        finally:
            self._open.__exit__(self.error and type(self.error), self.error, None)  # type: ignore[arg-type]

    def _say(self, lines: list[str]) -> None:
        prefix = f"respool: rank {self._rank}: " if self._rank else "respool: "
        if sys.__stderr__ and not sys.__stderr__.closed:
            print("".join(f"{prefix}{line}\n" for line in lines), end="", file=sys.__stderr__, flush=True)


def _check_writable(path: Path) -> None:
    existed = os.path.lexists(path)
    path.open("ab").close()
    if not existed:
        path.unlink()
