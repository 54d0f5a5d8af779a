"""inspect_compile. Python collects torch's trace log; src/report reads it, joins its records and writes the folder."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from respool._inspect.log import Log, recording
from respool._inspect.results import NAMES, CompiledFrame, CompiledGraph, CompileReport
from respool._reports import folders


class Inspection:
    """What torch.compile has made inside `inspect_compile`. Print it for a summary."""

    def __init__(self, folder: Path, log: Log) -> None:
        self.folder = folder
        self._log = log
        self._is_open = True
        self._report: CompileReport | None = None
        self._results: tuple[list[CompiledFrame], list[CompiledGraph]] | None = None

    @property
    def frames(self) -> list[CompiledFrame]:
        """Each function that Dynamo compiled or tried to, whether or not that gave a graph."""
        return self._read()[0]

    @property
    def graphs(self) -> list[CompiledGraph]:
        """In order of compilation."""
        return self._read()[1]

    def __str__(self) -> str:
        report = self._current()
        return report.render("text").rstrip("\n") if report else f"respool: {self._log.path} could not be read."

    def _current(self) -> CompileReport | None:
        return CompileReport([self._log.path]) if self._is_open else self._report

    def _read(self) -> tuple[list[CompiledFrame], list[CompiledGraph]]:
        if self._results is None or self._is_open:
            report = self._current()
            self._results = report.results(self.folder, self._log.lowerings) if report else ([], [])
        return self._results

    def _finish(self) -> None:
        self._is_open, self._results = False, None
        try:
            self._report = CompileReport([self._log.path], list(self._log.problems))
            self._report.write(self.folder)
        except Exception as error:
            self._log.fail(error)
        for problem in self._log.problems:
            warnings.warn(
                f"respool: the inspection in {self.folder} is incomplete: {problem}", RuntimeWarning, stacklevel=4
            )


@contextlib.contextmanager
def inspect_compile(folder: str | os.PathLike[str], *, keep_lowerings: bool = False) -> Iterator[Inspection]:
    """Records all that torch.compile does inside it, in any thread, and writes it to `folder`: see its index.html.

    With `keep_lowerings`, each graph that Inductor lowered holds on to its `GraphLowering`.
    """
    wanted = Path(folder).absolute()
    place = folders.claim(wanted, NAMES)
    log = Log(place / NAMES.first, keep_lowerings)
    found = Inspection(place, log)
    try:
        with recording(log):
            if place != wanted:
                message = f"respool: the inspection goes to {place}, since it would replace files in {wanted}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            yield found
    finally:
        found._finish()
