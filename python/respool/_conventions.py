"""What a model of transformers or diffusers knows about its own checkpoints."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from torch import Tensor, nn


@dataclass
class Translation:
    renamed: dict[str, str] = field(default_factory=dict)  # from a stored name to the model's
    parts: dict[str, Tensor] = field(default_factory=dict)  # by stored name: the view of a parameter that it fills
    refused: dict[str, str] = field(default_factory=dict)  # by stored name: the conversion that it would need


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile and DistributedDataParallel."""
    while "_orig_mod" in model._modules or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.get_submodule("_orig_mod" if "_orig_mod" in model._modules else "module")
    return model


def base_model(model: nn.Module) -> str:
    prefix = getattr(model, "base_model_prefix", "")
    return prefix if isinstance(prefix, str) else ""


def may_be_missing(model: nn.Module) -> re.Pattern[str]:
    return _any_of([r"(^|\.)num_batches_tracked$"], getattr(model, "_keys_to_ignore_on_load_missing", None))


def may_be_unused(model: nn.Module) -> re.Pattern[str]:
    """Tables that older versions of a model saved."""
    known = [r"(^|\.)(position_ids|inv_freq|num_batches_tracked)$"]
    return _any_of(known, getattr(model, "_keys_to_ignore_on_load_unexpected", None))


def _any_of(ours: list[str], theirs: Iterable[str] | None) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in (*ours, *(theirs or ()))))


def translate(model: nn.Module, state: dict[str, Tensor], stored_names: list[str]) -> Translation:
    """From version 5 on, transformers keeps checkpoints as they were published, and has rules to fit them."""
    translation = Translation()
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return translation
    try:
        loading = import_module("transformers.core_model_loading")
    except ModuleNotFoundError:
        return translation
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = base_model(model)
    for stored in stored_names:
        name, pattern = loading.rename_source_key(stored, renamings, converters, prefix, state)
        if name not in state:
            continue
        if pattern is None:
            translation.renamed[stored] = name
        elif (part := _part_of(state[name], stored, converter_of[pattern], pattern)) is not None:
            translation.parts[stored] = part
        else:
            translation.refused[stored] = " and ".join(type(op).__name__ for op in converter_of[pattern].operations)
    return translation


def _part_of(whole: Tensor, stored: str, converter: Any, pattern: str) -> Tensor | None:
    """Where a stored expert goes in the stack of all experts. None for any other conversion."""
    steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
    numbers = re.findall(r"(?<=\.)\d+(?=\.)", stored)
    pieces = len(converter.source_patterns)
    stacked = steps == [("MergeModulelist", 0)] and pieces == 1
    stacked_and_joined = steps == [("MergeModulelist", 0), ("Concatenate", 1)]
    if not (stacked or stacked_and_joined) or len(converter.target_patterns) != 1 or not numbers:
        return None
    if whole.dim() < 2 or int(numbers[-1]) >= len(whole) or whole.shape[1] % pieces:
        return None
    piece: int = converter.source_patterns.index(pattern)
    return whole.detach()[int(numbers[-1])].chunk(pieces)[piece]
