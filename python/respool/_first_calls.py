"""`respool run --profile`: profiles the first call of each model, and saves the reports at the end."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from respool import _profile, _reports


class FirstCallProfiles:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._reports: dict[int, tuple[str, _reports.Report]] = {}
        self._problems: list[str] = []

    def take(self, number: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        title = type(module).__name__
        try:
            with _silenced():
                self._reports[number] = title, _profile.profile(module, *args, **kwargs)
        except Exception as error:  # if the fault is the call's, the script's own call raises it next
            self._problems.append(f"{title} was not profiled: {type(error).__name__}: {error}".splitlines()[0])

    def save(self, calls_of: Callable[[int], int]) -> list[str]:
        """The model that was called most gets the path itself. Returns lines for the summary."""
        lines = list(self._problems)
        counts: Counter[str] = Counter()
        for place, number in enumerate(sorted(self._reports, key=calls_of, reverse=True)):
            title, report = self._reports[number]
            counts[title] += 1
            tag = title if counts[title] == 1 else f"{title}{counts[title]}"
            path = _reports.with_tag(self._path, tag) if place else self._path
            try:
                report.save(path)
                lines.append(f"the profile of {title} is in {path}.")
            except OSError as error:
                lines.append(f"cannot write {path}: {error.strerror}")
        return lines


class _OthersOnly:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """What a forward prints belongs in the script's output once."""
    with contextlib.redirect_stdout(_OthersOnly(sys.stdout)):
        yield
