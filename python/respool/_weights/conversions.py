"""From version 5 on, transformers keeps checkpoints as they were published, and has rules to fit them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from respool._model.tensor_slots import Role, Slot
from respool._weights.conventions import base_model, library_of

_Sources = dict[str, str]  # by stored name, the converter's pattern that it matches


@dataclass
class Translation:
    renamed: dict[str, str] = field(default_factory=dict)  # from a stored name to the model's, or to a part's
    parts: list[Slot] = field(default_factory=list)  # the views of parameters that stored tensors fill
    chunks: dict[str, tuple[int, list[str]]] = field(default_factory=dict)  # as in src/weights/checkpoint.h
    refused: dict[str, str] = field(default_factory=dict)  # by stored name: the conversion that it would need

    def is_empty(self) -> bool:
        return not (self.renamed or self.parts or self.chunks or self.refused)


def translate(model: nn.Module, state: dict[str, Tensor], shapes: dict[str, list[int]]) -> Translation:
    """`shapes` are those of the stored tensors."""
    translation = Translation()
    if library_of(model) != "transformers":
        return translation
    try:
        loading = import_module("transformers.core_model_loading")
    except ModuleNotFoundError:
        return translation
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: defaultdict[str, _Sources] = defaultdict(dict)
    for stored in shapes:
        name, pattern = loading.rename_source_key(stored, renamings, converters, base_model(model), state)
        if name in state and pattern is None:
            translation.renamed[stored] = name
        elif name in state:
            groups[name][stored] = pattern
    for name, sources in groups.items():
        converter = converter_of[next(iter(sources.values()))]
        is_one_rule = all(pattern in converter.source_patterns for pattern in sources.values())
        if not is_one_rule or not _Conversion(translation, converter, name, state[name], sources, shapes).plan():
            translation.refused[next(iter(sources))] = " and ".join(type(op).__name__ for op in converter.operations)
    return translation


@dataclass
class _Conversion:
    """One converter's work on one tensor of the model's, as views: nothing is converted in memory."""

    translation: Translation
    converter: Any
    name: str
    whole: Tensor
    sources: _Sources
    shapes: dict[str, list[int]]

    def plan(self) -> bool:
        """Adds it to the translation. False if it is not understood."""
        operations = self.converter.operations
        if any(type(op).__module__ != "transformers.core_model_loading" for op in operations):
            return False
        steps = [(type(op).__name__, getattr(op, "dim", 0)) for op in operations]
        match steps, len(self.converter.source_patterns), len(self.converter.target_patterns):
            case [("Chunk", dim)], 1, _ if not getattr(operations[0], "num_shards_attribute", None):
                return self._chunk(dim)
            case [("Concatenate", dim)], _, 1:
                return self._concatenate(dim)
            case [("Transpose", _)], 1, 1:
                return self._transpose(operations[0])
            case ([("MergeModulelist", 0)], 1, 1) | ([("MergeModulelist", 0), ("Concatenate", 1)], _, 1):
                return all(map(self._stack, self.sources))
        return False

    def _fill(self, name: str, part: Tensor, is_tile: bool = False) -> None:
        self.translation.parts.append(Slot(name, part, Role.STATE, is_parameter=True, is_tile=is_tile))

    def _chunk(self, dim: int) -> bool:
        stored, *others = self.sources
        rank, targets = len(self.shapes[stored]), self.converter.target_patterns
        before, first, after = self.name.partition(targets[0])
        if others or not first or not -rank <= dim < rank:
            return False
        self.translation.chunks[stored] = (dim % rank, [before + target + after for target in targets])
        return True

    def _concatenate(self, dim: int) -> bool:
        patterns, rank = self.converter.source_patterns, self.whole.dim()
        order = sorted(self.sources, key=lambda stored: (patterns.index(self.sources[stored]), _numbers_in(stored)))
        if not -rank <= dim < rank or any(len(self.shapes[stored]) != rank for stored in order):
            return False
        sizes = [self.shapes[stored][dim] for stored in order]
        if sum(sizes) != self.whole.shape[dim]:
            return set(self.sources.values()) != set(patterns) and self.name not in self.sources  # then it is missing
        for stored, part in zip(order, self.whole.detach().split_with_sizes(sizes, dim), strict=True):
            self._fill(self._label(stored), part, is_tile=self.whole.is_contiguous())
        return True

    def _transpose(self, operation: Any) -> bool:
        stored, *others = self.sources
        dims, rank = (operation.dim0, operation.dim1), self.whole.dim()
        if others or not all(-rank <= dim < rank for dim in dims):
            return False
        if getattr(operation, "check_dims", False) and self.shapes[stored] == list(self.whole.shape):
            self.translation.renamed[stored] = self.name
        else:
            self._fill(self._label(stored), self.whole.detach().transpose(*dims))
        return True

    def _stack(self, stored: str) -> bool:
        """An expert goes to its place in the stack of all experts."""
        numbers = re.findall(r"(?<=\.)\d+(?=\.)", stored)
        patterns, whole = self.converter.source_patterns, self.whole.detach()
        if not numbers or whole.dim() < 2 or int(numbers[-1]) >= len(whole) or whole.shape[1] % len(patterns):
            return False
        self._fill(stored, whole[int(numbers[-1])].chunk(len(patterns))[patterns.index(self.sources[stored])])
        return True

    def _label(self, stored: str) -> str:
        """A name for a part. It is not the whole's, so that neither the engine nor a hook takes one for the other."""
        if stored != self.name:
            return stored
        self.translation.renamed[stored] = f"{stored} (as stored)"
        return self.translation.renamed[stored]


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]
