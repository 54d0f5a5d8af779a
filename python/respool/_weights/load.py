"""load_weights and check_meta."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from respool._accelerate.api import install
from respool._accelerate.budget import Amount, Request, attach, create, kept_budget
from respool._common.arguments import name_of
from respool._devices.rules import Rules
from respool._loader import load as loader_load
from respool._model.tensor_slots import Role, Slot, dressed_as, is_plain, slots_of
from respool._weights import aliases, conventions
from respool._weights.checkpoint import Checkpoint, Path, Rename
from respool._weights.errors import CheckpointError
from respool._weights.load_hooks import Filling, LoadHooks, Outcome, undone_on_error
from respool._weights.meta import originals_in
from respool._weights.progress import ProgressBar

_Model = TypeVar("_Model", bound=nn.Module)
_Report = Callable[[int, int], object]
_Loaded = tuple[Tensor, bool, bool]  # as in src/engine/weights/loading.h

_META = torch.device("meta")
_RING_BYTES = 32 << 20  # a power of two, to which torch rounds pinned memory
_THREADS = min(16, max(2, len(os.sched_getaffinity(0))))


def load_weights(
    model: _Model,
    path: Path,
    device: torch.device | str | int | None = None,
    budget: Amount | None = None,
    host_budget: Amount | None = None,
    *,
    strict: bool = True,
    mmap: bool = False,
    rename: Rename | None = None,
    progress: bool | Callable[[int, int], object] | None = None,
) -> _Model:
    """Loads a safetensors, GGUF or torch.save file, a sharded index or a Hugging Face folder into `model`.

    Each tensor keeps its dtype, strides and ties, but in a meta model the layers that `from_pretrained` keeps in
    float32 get that. Views and load hooks act as under `load_state_dict`. With a `device`, the whole model ends up
    there. With `strict=False`, what the checkpoint lacks stays as it is. `progress` is whether to draw a bar (by
    default on a terminal), or a function of the bytes done and in all. After any exception the model is as it was.
    It returns the model.

    `rename` gives the model's name for each stored one, or None to leave that tensor out. A common prefix is found
    without it. GGUF's blocks and scaled FP8 are unpacked where the model's parameter is a float that can hold them.

    With `mmap`, tensors on the CPU map the file instead of reading it, so it must not change while they live.
    With a `budget` or a `host_budget` the model is also accelerated within it, and is never whole on the device.
    With a `host_budget`, the weights that exceed both stay in the file. A model that has a budget keeps it.
    """
    _check_model("load_weights", model)
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True, False, None or a function of (done, total), not {name_of(progress)}")
    request = None if budget is None and host_budget is None else Request.of(budget, host_budget, device)
    load = _Load(model, path, strict, rename)
    kept = kept_budget(model) if not request else None
    native = create(request, model, [model]) if request and not loader_load.is_disabled() else kept
    if kept and device is not None and _resolve(device) != kept.front.device:
        raise ValueError(f"the model has a budget on {kept.front.device}. To load it to {device}, restore it first.")
    rules = Rules.kept_by(model) if native and not kept else None
    load.warn()

    with ExitStack() as stack:
        if progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
            progress = stack.enter_context(closing(ProgressBar(f"Loading {type(model).__name__}")))
        report = progress if callable(progress) else None
        load.within(native, report) if native else load.to(device, report, bool(mmap))

    if native:
        attach(native, [model], native.front.device)
    if rules:
        install(model, "", "eager", native)
        rules.apply(model)
    torch.clear_autocast_cache()
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not native and any(map(load.has_moved, module.parameters())):
            module.flatten_parameters()  # as after `.to()`: cuDNN wants them in one block
    return model


def check_meta(model: nn.Module, path: Path | None = None, *, rename: Rename | None = None) -> list[str]:
    """One line for each tensor on the meta device that keeps `model` from running. Empty when it can run.

    With a `path`, only those that loading this checkpoint, with this `rename`, would leave there.
    """
    _check_model("check_meta", model)
    if path is None:
        slots = slots_of(model)
        meta = [slot for slot in slots if slot.tensor.is_meta]
        mixed = any(slot.is_parameter and not slot.tensor.is_meta for slot in slots)
        cause = "while other parameters have values" if mixed else "and no checkpoint was loaded"
    else:
        load = _Load(model, path, strict=False, rename=rename)
        meta = load.unfilled()
        cause = f"and {load.path} does not hold it"
    return [
        f"{'parameter' if slot.is_parameter else 'attribute' if slot.role == Role.ATTRIBUTE else 'buffer'} {slot.name} "
        f"is on the meta device, {cause if slot.role < Role.UNSAVED else 'and checkpoints do not hold it'}"
        for slot in meta
    ]


class _Load:
    """A checkpoint that has been opened and checked against a model. The model changes last of all."""

    def __init__(self, model: nn.Module, path: Path, strict: bool, rename: Rename | None) -> None:
        self._engine = loader_load.load()
        self._model = model = conventions.unwrapped(model)
        self._strict = bool(strict)
        self._checkpoint = checkpoint = Checkpoint(path, rename)
        self.path = checkpoint.path
        self._optional = conventions.may_be_missing(model)
        self._harmless = conventions.may_be_unused(model)
        self._moved: set[int] = set()
        originals = originals_in(model)
        slots, entries = slots_of(model), model.state_dict(keep_vars=True)
        if not LoadHooks(model, []).see_all_keys:  # such hooks may be there to deal with a prefix
            checkpoint.drop_prefix(model, entries)
        self.slots, unsaved = self._split_as_saved(slots, entries, set(checkpoint.names()))
        self.slots += [slot for slot in unsaved if is_plain(slot.tensor)]
        self._others = [slot for slot in unsaved if not is_plain(slot.tensor)]
        self._originals = [(original, copy) for _, original, copy in originals]
        storages = {slot.tensor.untyped_storage() for slot in self.slots} if originals else set()
        self.slots += [
            Slot(name, copy, Role.ATTRIBUTE) for name, _, copy in originals if copy.untyped_storage() in storages
        ]
        self.slots += aliases.find(self.slots)

        state = {slot.name: slot.tensor for slot in self.slots if slot.role < Role.UNSAVED}
        translation = checkpoint.convert(model, state)
        self.slots += translation.parts
        conventions.widen(model, self.slots, {*checkpoint.names(), *translation.renamed.values()})
        self._hooks = LoadHooks(model, self.slots)
        self._hooks.defer(self.slots)
        self._keys = self._hooks.keys_for(checkpoint.names(), translation.renamed)
        base_model = conventions.base_model(model)
        self.native = self._engine.Load(checkpoint.native, self.slots, translation.renamed, base_model, self._strict)

    def unfilled(self) -> list[Slot]:
        keys = set(self._keys.values())
        handed = {slot.tensor.untyped_storage() for slot in self.slots if slot.name in keys}
        slots = (self.slots[index] for index in self.native.unfilled())
        return [slot for slot in slots if slot.name and slot.tensor.untyped_storage() not in handed]

    def has_moved(self, tensor: Tensor) -> bool:
        return id(tensor) in self._moved

    def _split_as_saved(
        self, slots: list[Slot], entries: dict[str, Any], stored: set[str]
    ) -> tuple[list[Slot], list[Slot]]:
        """The saved slots and the others. The state dict has the last word, since hooks rename and drop entries."""
        by_name = {slot.name: slot for slot in slots}
        by_tensor = {id(slot.tensor): slot for slot in slots}
        saved = []
        for name, tensor in entries.items():
            if id(tensor) not in by_tensor or not is_plain(tensor):
                raise self._checkpoint.error(name, f"{_obstacle(tensor)}. Load it with load_state_dict")
            if name in by_name and by_name[name].tensor is tensor:
                slot = by_name.pop(name)
            else:
                slot = replace(by_tensor[id(tensor)], name=name, can_untie=False)
            slot.role = Role.OPTIONAL_STATE if self._optional.search(name) else Role.STATE
            saved.append(slot)
        # load_state_dict also takes an entry that the model's own state dict leaves out.
        for name in sorted(stored.intersection(by_name).difference(slot.name for slot in saved)):
            if by_name[name].role == Role.STATE:
                if not is_plain(tensor := by_name[name].tensor):
                    raise self._checkpoint.error(name, f"{_obstacle(tensor)}. Load it with load_state_dict")
                saved.append(by_name.pop(name))
        return saved, [replace(slot, role=max(slot.role, Role.UNSAVED)) for slot in by_name.values()]

    def _warn_of_unused(self, names: list[str], stacklevel: int) -> None:
        if unused := [name for name in names if not self._harmless.search(name)]:
            warnings.warn(f"respool: {self.path}: the model has no place for {_listing(unused)}", stacklevel=stacklevel)

    def warn(self) -> None:
        if not self._hooks.exist:  # which have a say in this
            self._warn_of_unused(self.native.unused(), stacklevel=4)
        for index in self.native.untied():
            warnings.warn(
                f"respool: {self.path}: {self.slots[index].name} is tied in the model, but is stored with values of "
                "its own. It is untied.",
                stacklevel=3,
            )

    def to(self, device: torch.device | str | int | None, report: _Report | None, mmap: bool) -> None:
        target = _resolve(device) if device is not None else _home(self.slots)
        ring = _ring([target] + [slot.tensor.device for slot in self.slots if device is None])
        moves_all, handed = device is not None, set(self._keys)
        loaded, stored = self.native.read(str(target), moves_all, ring, _THREADS, report, None, mmap, handed)
        self._finish(loaded, stored, target, moves_all, None)

    def within(self, budget: Any, report: _Report | None) -> None:
        from_file = budget.front.leaves_in_file
        loaded, stored = self.native.read("cpu", True, _ring([]), _THREADS, report, budget, from_file, set(self._keys))
        self._finish(loaded, stored, torch.device("cpu"), False, budget)

    def _finish(
        self, loaded: list[_Loaded], stored: dict[str, Tensor], device: torch.device, moves_all: bool, budget: Any
    ) -> None:
        # A tensor that gets new memory needs no copy of its values.
        replaced = {id(slot.own) for slot, (_, _, is_rebound) in zip(self.slots, loaded, strict=True) if is_rebound}
        replaced -= {id(slot.own) for slot, (_, is_written, _) in zip(self.slots, loaded, strict=True) if is_written}
        tensors = [slot.own for slot in self.slots] + [original for original, _ in self._originals]
        with undone_on_error(self._model, tensors, replaced) if self._hooks.exist else nullcontext():
            self._commit(loaded, device if moves_all else None)
            loaded.clear()
            if self._hooks.exist:
                self._run_hooks(stored, device, budget)
                if moves_all and any(s.tensor.device not in (device, _META) for s in _registered(self._model)):
                    self._model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))

    def _commit(self, loaded: list[_Loaded], device: torch.device | None) -> None:
        untied = set(self.native.untied())
        writes: list[tuple[Tensor, Tensor]] = []
        rebinds: list[tuple[Tensor, Tensor]] = []
        stores: list[tuple[Any, str, Tensor]] = []
        for index, (slot, (contents, is_written, is_rebound)) in enumerate(zip(self.slots, loaded, strict=True)):
            if is_written:
                writes.append((slot.own, contents))
            if index in untied:
                stores.append((slot.table, slot.key, dressed_as(slot.own, contents)))
            elif is_rebound:
                rebinds.append((slot.own, contents))
        if device is not None:
            stores += [(slot.table, slot.key, slot.tensor.to(device)) for slot in self._others]
        self._engine.commit(self._with_originals(rebinds), stores, writes)
        # A tie may count its writes apart.
        written = {tensor.untyped_storage() for tensor, _ in writes}
        torch.autograd.graph.increment_version([s.own for s in self.slots if s.own.untyped_storage() in written])

    def _with_originals(self, rebinds: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        self._moved.update(id(tensor) for tensor, _ in rebinds)
        return rebinds + [pair for pair in self._originals if self.has_moved(pair[1]) or not pair[1].is_meta]

    def _run_hooks(self, stored: dict[str, Tensor], device: torch.device, budget: Any) -> None:
        def arrive(rebinds: list[tuple[Tensor, Tensor]]) -> None:
            if budget:
                budget.offload([contents for _, contents in rebinds], [])
            self._engine.commit(self._with_originals(rebinds), [])

        unread = {*self.native.kept(), *self.native.unfilled()}
        filling = Filling(self.slots, unread, device, arrive)
        lacking = [s.name for i, s in enumerate(self.slots) if i in unread and s.is_read and s.role == Role.STATE]
        rest = Outcome(lacking, [name for name in self.native.unused() if name not in self._keys], [])
        narrow = {
            key.rpartition(".")[0]
            for name, tensor in stored.items()
            for key in (name, self._keys[name])  # transformers renames a weight, but not a scale that has no place
            if tensor.element_size() == 1
        }
        state = {self._keys[name]: stored.pop(name) for name in list(stored)}
        missing, unexpected, errors = self._hooks.run(state, rest, self._strict, filling.prepare)
        for error in errors:
            raise CheckpointError(f"respool: {self.path}: {error}")
        for key in unexpected:
            module, _, name = key.rpartition(".")
            if "scale" in name and module in narrow:
                raise self._checkpoint.error(
                    key, "it is the scale of quantised values, and the model has no place for it"
                )
        if self._strict:
            found = filling.names()  # also through a tie
            if missing := [key for key in missing if key not in found and not self._optional.search(key)]:
                lack = f"it lacks the model's {_listing(missing)}. Pass strict=False to load the rest"
                raise CheckpointError(f"respool: {self.path}: {lack}")
            if meta := [slot.name for slot in slots_of(self._model) if slot.tensor.is_meta]:
                cause = "is still on the meta device after its load hooks. Build the model as usual"
                raise CheckpointError(f"respool: {self.path}: the model's {_listing(meta)} {cause}")
        self._warn_of_unused(unexpected, stacklevel=6)


def _registered(model: nn.Module) -> list[Slot]:
    return [slot for slot in slots_of(model) if slot.role != Role.ATTRIBUTE]


def _listing(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"respool.{caller} takes a torch.nn.Module, not {name_of(model)}")


def _obstacle(value: object) -> str:
    if not isinstance(value, Tensor) or is_plain(value):
        return "the model computes this entry of its state dict"
    if nn.parameter.is_lazy(value):
        return "the model's is lazy and has no shape yet"
    return f"the model's is not a plain strided tensor ({type(value).__name__}, {value.layout}, {value.dtype})"


def _resolve(device: torch.device | str | int) -> torch.device:
    """Gives a bare "cuda" the index of the current device, and starts the device."""
    resolved = torch.empty(0, device=torch.device(device)).device
    if resolved.type == "meta":
        raise ValueError("respool.load_weights needs a device that holds values, not 'meta'")
    return resolved


def _home(slots: list[Slot]) -> torch.device:
    """Where meta tensors go: beside the other parameters, else beside the buffers, else to the default device."""
    real = [slot for slot in slots if not slot.tensor.is_meta and slot.role != Role.ATTRIBUTE]
    parameters = {slot.tensor.device for slot in real if slot.is_parameter}
    anywhere = {slot.tensor.device for slot in real}
    devices = parameters or anywhere - {torch.device("cpu")} or anywhere
    if len(devices) > 1 and any(slot.tensor.is_meta for slot in slots):
        raise ValueError(f"respool.load_weights needs a device: the model is on {', '.join(sorted(map(str, devices)))}")
    default = torch.get_default_device()
    return devices.pop() if devices else _resolve("cpu" if default.type == "meta" else default)


def _ring(devices: list[torch.device]) -> Tensor:
    if gpu := next((device for device in devices if device.type == "cuda"), None):
        with suppress(RuntimeError), torch.cuda.device(gpu):  # pageable memory is only slower
            return torch.empty(_RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.empty(_RING_BYTES, dtype=torch.uint8, device="cpu")
