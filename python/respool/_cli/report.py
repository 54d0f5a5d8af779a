"""`respool report` and `respool diff`."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from respool._cli import inspect as cli_inspect
from respool._reports.report import GROUPINGS, MIN_PERCENTAGE, NO_LIMIT, Layout, Report, compare, read, render

_OUTPUTS = {
    "json": "the report as JSON, which `respool report` and `respool diff` read",
    "md": "the tables as Markdown",
    "html": "a self-contained page with a module chart, a timeline and a table",
    "csv": "a row for each op",
    "trace": "a trace that Perfetto opens",
}


def add_commands(commands: Any, output_path: Callable[[str], Path]) -> None:
    report = commands.add_parser(
        "report", help="show a respool report, a torch.profiler trace, a Tenstorrent CSV or a TORCH_TRACE log"
    )
    report.add_argument("files", nargs="+", metavar="FILE", help="plain or gzipped")
    for kind, description in _OUTPUTS.items():
        report.add_argument(f"--{kind}", type=output_path, metavar="OUT", help=f"write {description}")
    report.add_argument("--folder", type=Path, metavar="DIR", help="write a TORCH_TRACE log's graphs, code and index")
    _add_selection(report)
    report.add_argument("--full", action="store_true", help="show all of a profile's tables, and not one screen")
    report.add_argument("--print-signposts", action="store_true", help="list the signposts too")
    report.add_argument(
        "--group-by",
        choices=GROUPINGS,
        default=GROUPINGS[0],
        help="sum by op, by op and the memory of its first input, or by kind of op (default: %(default)s)",
    )
    report.set_defaults(run=_report, parser=report)

    diff = commands.add_parser("diff", help="show what got slower between two reports, by module")
    diff.add_argument("before", metavar="A")
    diff.add_argument("after", metavar="B")
    diff.add_argument(
        "--fail-over",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 if a section, or a module that is shown, takes more than this much longer",
    )
    _add_selection(diff)
    diff.set_defaults(run=_diff)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--start-signpost", default="", metavar="NAME", help="start after the first signpost of this name")
    add("--end-signpost", default="", metavar="NAME", help="end before the next signpost of this name")
    add("--ignore-signposts", action="store_true", help="take the whole file as one section")
    add("--tracing-mode", action="store_true", help="keep a CSV's rows in their order, whatever their timestamps")
    add("--id-range", type=_id_range, default=(0, NO_LIMIT), metavar="A-B", help="such as 5-10, 31- or -12")
    add("--no-merge-devices", action="store_true", help="count each device's row of a CSV, not the longest")
    add("--no-host-ops", action="store_true", help="leave out a CSV's host ops")
    add("--depth", type=_depth, default=NO_LIMIT, metavar="N", help="show N levels of modules")
    add(
        "--min-percentage",
        type=_percentage,
        default=MIN_PERCENTAGE,
        metavar="PERCENT",
        help="show only rows, or changes, of this share of the device time (default: %(default)s)",
    )


def _percentage(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage of 0 or more, such as 2.5, not {text!r}")
    return value


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, not {text!r}")
    return min(int(text), NO_LIMIT)


def _id_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{0,9})-(\d{0,9})", text.replace(",", ""))
    if match and any(match.groups()):
        first, last = int(match[1] or 0), int(match[2] or NO_LIMIT)
        if first <= last:
            return first, last
    raise argparse.ArgumentTypeError(f"expected a rising range of ids such as 5-10, 31- or -12, not {text!r}")


def _read(args: argparse.Namespace, paths: list[str], layout: Layout | None = None) -> Report:
    return read(
        paths,
        layout,
        start_signpost=args.start_signpost,
        end_signpost=args.end_signpost,
        ignore_signposts=args.ignore_signposts,
        tracing_mode=args.tracing_mode,
        merge_devices=not args.no_merge_devices,
        host_ops=not args.no_host_ops,
        id_range=args.id_range,
        depth=args.depth,
    )


def _report(args: argparse.Namespace) -> bool:
    outputs = {kind: path for kind in _OUTPUTS if (path := getattr(args, kind))}
    taken = {os.path.realpath(file) for file in args.files}
    for kind, path in outputs.items():
        if os.path.realpath(path) in taken:
            args.parser.error(f"--{kind} {path} would overwrite an input or another output")
        taken.add(os.path.realpath(path))
    if logs := cli_inspect.logs_in(args.files):
        _show(cli_inspect.report(args, logs, outputs))
        return True
    if args.folder:
        args.parser.error("--folder is for a log of torch.compile")
    layout = Layout(args.min_percentage, args.group_by, args.print_signposts)
    report = _read(args, args.files, layout)
    for kind, path in outputs.items():
        try:
            path.write_text(render(report, kind), encoding="utf-8")
        except OSError as error:
            args.parser.error(f"cannot write {path}: {error.strerror}")
    _show(f"{report.full() if args.full or layout != Layout() else report}\n")  # those flags are for the full tables
    return True


def _diff(args: argparse.Namespace) -> bool:
    before, after = _read(args, [args.before]), _read(args, [args.after])
    text, failed = compare(before, after, args.fail_over, args.min_percentage)
    _show(text)
    return not failed


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
