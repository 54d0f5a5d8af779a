"""`explain(model).save(folder)`. The engine plans each tape again, and lists it after each pass."""

import re
from collections.abc import Mapping
from pathlib import Path

from respool._model.entries import named_entries
from respool._reports import folders

_NAMES = folders.Names("explanation.txt", ("plans",), ".respool-plans.json")


def save(parts: Mapping[str, object], summary: str, wanted: Path) -> Path:
    files: dict[str, str] = {}
    lines: list[str] = []
    entries = [(name, *found) for name, part in parts.items() for found in named_entries(part)]
    for name, inner, entry in entries:
        path = ".".join(filter(None, (name, inner)))
        for listing in entry.list_plans():
            folder = f"plans/{len(lines)}_{re.sub(r'[^A-Za-z0-9_.]', '_', path)[:100] or 'model'}"
            lines.append(f"{folder}: {path or 'the whole call'}")
            files |= {f"{folder}/{name}": text for name, text in listing}
    place = folders.claim(wanted, _NAMES)
    for name, text in files.items():
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        with (place / name).open("x", encoding="utf-8") as file:
            file.write(text)
    (place / _NAMES.first).write_text("\n".join([summary, "", *lines, ""]), encoding="utf-8", errors="replace")
    folders.remember(place, _NAMES, files)
    return place
