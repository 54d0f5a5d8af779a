"""What `explain` says of the regions that run eager: a line for each cause, at the innermost module that has it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from respool._accelerate.advice import Cause, advice_on, fallback_message, library_of

MAX_LINES = 8


def ancestors(path: str) -> Iterator[str]:
    """The paths of the modules around a module or a method, from the innermost."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def name_in(title: str, path: str) -> str:
    """A number alone, as in a Sequential, would not read as a name."""
    return f"{title}.{path}" if path[:1].isdigit() else path or title


class Fallbacks:
    def __init__(self, title: str, regions: Mapping[str, Cause], eager: Collection[str], has_parts: bool) -> None:
        """`regions` are all that have been called, by their paths."""
        self._title, self._regions, self._has_parts = title, regions, has_parts
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path in eager:
            # A reason names what changes by its path from the region, which ends alike for all of them.
            reason = re.sub(r"self[\w.\[\]'\"]*\.|\d+", "", regions[path]["reason"])
            alike[reason, regions[path]["where"]].append(path)
        self._groups = list(alike.values())

    def advice(self) -> dict[str, str]:
        return {path: advice for paths in self._groups for advice in [self._advice_on(paths)] for path in paths}

    def lines(self) -> list[str]:
        lines, given = [], set[str]()
        for paths in self._groups[:MAX_LINES]:
            innermost = _innermost(paths)
            region, advice = self._regions[innermost[0]], self._advice_on(paths)
            outer = [name_in(self._title, path) for path in paths if path not in innermost]
            them = "it" if len(innermost) == 1 else "them"
            around = f"So does {outer[0]}." if len(outer) == 1 else f"So do the {len(outer)} modules around {them}."
            lines.append(
                fallback_message(
                    name_in(self._title, innermost[0]),
                    region["reason"],
                    region["where"],
                    "" if advice in given else advice,
                    len(innermost) - 1,
                    around if outer else "",
                )
            )
            given.add(advice)
        if len(self._groups) > MAX_LINES:
            lines.append(f"{len(self._groups) - MAX_LINES} more causes are in to_dict().")
        return lines

    def _advice_on(self, paths: list[str]) -> str:
        chooses_arguments = any(map(self._is_called_by_program, paths))
        cause = self._regions[_innermost(paths)[0]]
        return advice_on(cause, chooses_arguments=chooses_arguments, has_parts=self._has_parts)

    def _is_called_by_program(self, path: str) -> bool:
        caller = next((self._regions[outer] for outer in ancestors(path) if outer in self._regions), None)
        return caller is None or not library_of(caller["first_line"])


def _innermost(paths: list[str]) -> list[str]:
    """A method, whose path ends in "()", stands around its module's submodules."""
    around = {outer for path in paths if not path.endswith("()") for outer in ancestors(path)}
    return [path for path in paths if (next(ancestors(path)) if path.endswith("()") else path) not in around]
