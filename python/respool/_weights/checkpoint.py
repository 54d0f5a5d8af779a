"""Opens a checkpoint, and gives its tensors the model's names."""

import errno
import os
from collections.abc import Callable

from torch import Tensor, nn

from respool._common.arguments import name_of
from respool._loader.load import load
from respool._weights import conventions
from respool._weights.conversions import Translation, translate
from respool._weights.errors import CheckpointError
from respool._weights.pickles import Unpickler

Path = str | os.PathLike[str]
Rename = Callable[[str], str | None]


class Checkpoint:
    def __init__(self, path: Path, rename: Rename | None) -> None:
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function of a stored name, not {name_of(rename)}")
        self._unpickler = Unpickler()  # which must live while tensors are read
        self.native = load().Checkpoint(_existing(path), self._unpickler)
        self.path = os.fsdecode(self.native.path())
        if rename is not None:
            self.native.rename({old: new for old in self.names() if (new := _renamed(old, rename)) is not None})
            if not self.names():
                raise CheckpointError(f"respool: {self.path}: rename has left out every tensor. Does it return a name?")

    def names(self) -> list[str]:
        return list(self.native.shapes())

    def error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"respool: {self.path}: tensor {name}: {cause}")

    def drop_prefix(self, model: nn.Module, state: dict[str, Tensor]) -> None:
        shapes = self.native.shapes()
        if state.keys().isdisjoint(shapes) and translate(model, state, shapes).is_empty():
            self.native.descend_to(list(state), conventions.base_model(model))

    def convert(self, model: nn.Module, state: dict[str, Tensor]) -> Translation:
        translation = translate(model, state, self.native.shapes())
        for name, conversion in translation.refused.items():
            raise self.error(name, f"it needs transformers' conversion {conversion}. Load it with from_pretrained")
        self.native.chunk(translation.chunks)
        return translation


def _renamed(stored: str, rename: Rename) -> str | None:
    name: object = rename(stored)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"rename must return a name or None, but for {stored!r} it returned {name_of(name)}")
    if name == "":
        raise ValueError(f"rename returned an empty name for {stored!r}. Return None to leave a tensor out")
    return name


def _existing(path: Path) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a file or a folder, not {name_of(path)}")
    expanded = os.path.expanduser(path)
    try:
        os.stat(expanded)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        advice = "No such file or folder (for a model on the Hub, pass what huggingface_hub.snapshot_download returns)"
        raise FileNotFoundError(errno.ENOENT, advice, expanded) from None
    return os.fsencode(expanded)
