"""What a model of transformers or diffusers knows about its own checkpoints."""

import re
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec

import torch
from torch import nn

from respool._model.tensor_slots import Role, Slot, by_storage, view_on

_BASE_CLASSES = (("transformers.modeling_utils", "PreTrainedModel"), ("diffusers.models.modeling_utils", "ModelMixin"))
_HALVES = (torch.float16, torch.bfloat16)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile and DistributedDataParallel, unless those have load hooks."""
    while "_orig_mod" in model._modules or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        loaders = (model.load_state_dict, model._load_from_state_dict)
        is_overridden = any(not str(getattr(loader, "__module__", "")).startswith("torch.") for loader in loaders)
        if is_overridden or model._load_state_dict_pre_hooks or model._load_state_dict_post_hooks:
            break
        model = model.get_submodule("_orig_mod" if "_orig_mod" in model._modules else "module")
    return model


def library_of(model: nn.Module) -> str | None:
    """The package whose `from_pretrained` would load it."""
    for path, name in _BASE_CLASSES:
        if isinstance(model, getattr(sys.modules.get(path), name, ())):
            return path.partition(".")[0]
    return None


def widen(model: nn.Module, slots: list[Slot], stored: set[str]) -> None:
    """A model without values is to get float32 where `from_pretrained` gives it, since those layers need the range."""
    is_kept = _kept_in_float32(model)
    if not is_kept or not any(slot.is_parameter and slot.tensor.is_meta for slot in slots):
        return
    for storage, group in by_storage(slots).items():
        first = group[0].tensor
        names = [slot.name for slot in group if slot.role < Role.UNSAVED and (first.is_meta or slot.name in stored)]
        is_bound = any(s.tensor.dtype != first.dtype or (s.is_aliased and not first.is_meta) for s in group)
        if not is_bound and any(is_kept(name, first.dtype) for name in names):
            wide = torch.UntypedStorage(2 * storage.nbytes(), device="meta")
            for slot in group:
                slot.stands_for, slot.tensor = slot.tensor, view_on(wide, slot.tensor, torch.float32)


def _kept_in_float32(model: nn.Module) -> Callable[[str, torch.dtype], bool] | None:
    """Tells whether `from_pretrained` keeps the tensor of a name in float32, when it is asked for a dtype."""
    library = library_of(model)
    usual = list(getattr(model, "_keep_in_fp32_modules", None) or ()) if library else []
    strict = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ()) if library else []
    if not usual and not strict:
        return None
    if library == "diffusers":
        return lambda name, dtype: dtype in _HALVES and not set(usual).isdisjoint(name.split("."))
    # Until version 5 a pattern stood for whole parts of a name.
    form = "{}" if find_spec("transformers.core_model_loading") else r"(^|\.){}($|\.)"
    globs = {torch.float16: usual + strict, torch.bfloat16: strict}
    return lambda name, dtype: any(re.search(form.format(g.replace("*", ".*")), name) for g in globs.get(dtype, ()))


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
