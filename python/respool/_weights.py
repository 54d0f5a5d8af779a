"""load_weights and check_meta."""

import errno
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from respool import _budget, _conventions, _device_rules, _loader
from respool._api import _name, install
from respool._progress import ProgressBar
from respool._slots import Role, Slot, dressed_as, is_plain, slots_of

_Model = TypeVar("_Model", bound=nn.Module)
_Report = Callable[[int, int], object]
_Path = str | os.PathLike[str]

_RING_BYTES = 32 << 20  # a power of two, to which torch rounds pinned memory
_THREADS = min(16, max(2, len(os.sched_getaffinity(0))))


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read, or does not fit the model. The model is as it was."""


def load_weights(
    model: _Model,
    path: _Path,
    device: torch.device | str | int | None = None,
    budget: _budget.Amount | None = None,
    host_budget: _budget.Amount | None = None,
    *,
    strict: bool = True,
    mmap: bool = False,
    progress: bool | Callable[[int, int], object] | None = None,
) -> _Model:
    """Loads a safetensors file, a sharded index or a Hugging Face folder into `model`, and returns it.

    Each tensor keeps its dtype, strides and ties. With a `device`, the whole model ends up there. With `strict=False`,
    what the checkpoint lacks stays as it is. `progress` is whether to draw a bar (by default on a terminal), or a
    function of the bytes done and the bytes in all. After any exception the model is as it was.

    With `mmap`, tensors on the CPU map the file instead of reading it, so it must not change while they live.
    With a `budget` or a `host_budget` the model is also accelerated within it, and is never whole on the device.
    With a `host_budget`, the weights that exceed both stay in the file. A model that has a budget keeps it.
    """
    _check_model("load_weights", model)
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True, False, None or a function of (done, total), not {_name(progress)}")
    request = None if budget is None and host_budget is None else _budget.Request.of(budget, host_budget, device)
    load = _Load(model, path, strict)
    kept = _budget.kept_budget(model) if not request else None
    native = _budget.create(request, model, [model]) if request and not _loader.is_disabled() else kept
    if kept and device is not None and _resolve(device) != kept.front.device:
        raise ValueError(f"the model has a budget on {kept.front.device}. To load it to {device}, restore it first.")
    rules = _device_rules.Rules.kept_by(model) if native and not kept else None
    load.warn()

    with ExitStack() as stack:
        if progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
            progress = stack.enter_context(closing(ProgressBar(f"Loading {type(model).__name__}")))
        report = progress if callable(progress) else None
        load.within(native, report) if native else load.to(device, report, bool(mmap))

    if native:
        _budget.attach(native, [model], native.front.device)
    if rules:
        install(model, "", "eager", native)
        rules.apply(model)
    torch.clear_autocast_cache()
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not native:
            module.flatten_parameters()  # as after `.to()`: cuDNN wants them in one block
    return model


def check_meta(model: nn.Module, path: _Path | None = None) -> list[str]:
    """One line for each tensor on the meta device that keeps `model` from running. Empty when it can run.

    With a `path`, only those that loading this checkpoint would leave there.
    """
    _check_model("check_meta", model)
    if path is None:
        slots = slots_of(model)
        meta = [slot for slot in slots if slot.tensor.is_meta]
        mixed = any(slot.is_parameter and not slot.tensor.is_meta for slot in slots)
        cause = "while other parameters have values" if mixed else "and no checkpoint was loaded"
    else:
        load = _Load(model, path, strict=False)
        meta = [load.slots[index] for index in load.native.unfilled()]
        cause = f"and {load.path} does not hold it"
    return [
        f"{'parameter' if slot.is_parameter else 'attribute' if slot.role == Role.ATTRIBUTE else 'buffer'} {slot.name} "
        f"is on the meta device, {cause if slot.role < Role.UNSAVED else 'and checkpoints do not hold it'}"
        for slot in meta
    ]


class _Load:
    """A checkpoint that has been opened and checked against a model. The model changes last of all."""

    def __init__(self, model: nn.Module, path: _Path, strict: bool) -> None:
        self._engine = _loader.load()
        self._model = model = _conventions.unwrapped(model)
        checkpoint = self._engine.Checkpoint(_existing(path))
        self.path = os.fsdecode(checkpoint.path())
        self.slots, unsaved = self._split_as_saved(slots_of(model))
        self.slots += [slot for slot in unsaved if is_plain(slot.tensor)]
        self._others = [slot for slot in unsaved if not is_plain(slot.tensor)]

        state = {slot.name: slot.tensor for slot in self.slots if slot.role < Role.UNSAVED}
        translation = _conventions.translate(model, state, checkpoint.names())
        for name, conversion in translation.refused.items():
            raise self._error(name, f"it needs transformers' conversion {conversion}. Load it with from_pretrained")
        self.slots += [Slot(name, part, Role.STATE, is_parameter=True) for name, part in translation.parts.items()]
        base_model = _conventions.base_model(model)
        self.native = self._engine.Load(checkpoint, self.slots, translation.renamed, base_model, bool(strict))

    def _error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"respool: {self.path}: tensor {name}: {cause}")

    def _split_as_saved(self, slots: list[Slot]) -> tuple[list[Slot], list[Slot]]:
        """The saved slots and the others. The state dict has the last word, since hooks rename and drop entries."""
        by_name = {slot.name: slot for slot in slots}
        by_tensor = {id(slot.tensor): slot for slot in slots}
        optional = _conventions.may_be_missing(self._model)
        saved = []
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if id(tensor) not in by_tensor or not is_plain(tensor):
                raise self._error(name, f"{_obstacle(tensor)}. Load it with load_state_dict")
            if name in by_name and by_name[name].tensor is tensor:
                slot = by_name.pop(name)
            else:
                slot = replace(by_tensor[id(tensor)], name=name, can_untie=False)
            slot.role = Role.OPTIONAL_STATE if optional.search(name) else Role.STATE
            saved.append(slot)
        return saved, [replace(slot, role=max(slot.role, Role.UNSAVED)) for slot in by_name.values()]

    def warn(self) -> None:
        harmless = _conventions.may_be_unused(self._model)
        if unused := [name for name in self.native.unused() if not harmless.search(name)]:
            more = f" and {len(unused) - 4} more" if len(unused) > 4 else ""
            warnings.warn(
                f"respool: {self.path}: the model has no place for {', '.join(unused[:4])}{more}", stacklevel=3
            )
        for index in self.native.untied():
            warnings.warn(
                f"respool: {self.path}: {self.slots[index].name} is tied in the model, but is stored with values of "
                "its own. It is untied.",
                stacklevel=3,
            )

    def to(self, device: torch.device | str | int | None, report: _Report | None, mmap: bool) -> None:
        target = _resolve(device) if device is not None else _home(self.slots)
        ring = _ring([target] + [slot.tensor.device for slot in self.slots if device is None])
        loaded = self.native.read(str(target), device is not None, ring, _THREADS, report, None, mmap)
        self._commit(loaded, target if device is not None else None)

    def within(self, budget: Any, report: _Report | None) -> None:
        loaded = self.native.read("cpu", True, _ring([]), _THREADS, report, budget, budget.front.has_host_budget)
        self._commit(loaded, None)

    def _commit(self, loaded: list[Tensor | None], device: torch.device | None) -> None:
        untied = set(self.native.untied())
        rebinds: dict[int, tuple[Tensor, Tensor]] = {}
        stores: list[tuple[Any, str, Tensor]] = []
        for index, (slot, contents) in enumerate(zip(self.slots, loaded, strict=True)):
            if contents is None or (slot.table is None and slot.role != Role.ATTRIBUTE):
                continue
            if index in untied:
                stores.append((slot.table, slot.key, dressed_as(slot.tensor, contents)))
            else:
                rebinds[id(slot.tensor)] = (slot.tensor, contents)
        if device is not None:
            stores += [(slot.table, slot.key, slot.tensor.to(device)) for slot in self._others]
        self._engine.commit(list(rebinds.values()), stores)


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"respool.{caller} takes a torch.nn.Module, not {_name(model)}")


def _obstacle(value: object) -> str:
    if not isinstance(value, Tensor) or is_plain(value):
        return "the model computes this entry of its state dict"
    if nn.parameter.is_lazy(value):
        return "the model's is lazy and has no shape yet"
    return f"the model's is not a plain strided tensor ({type(value).__name__}, {value.layout}, {value.dtype})"


def _existing(path: _Path) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a file or a folder, not {_name(path)}")
    expanded = os.path.expanduser(path)
    if not os.path.exists(expanded):
        advice = "No such file or folder (for a model on the Hub, pass what huggingface_hub.snapshot_download returns)"
        raise FileNotFoundError(errno.ENOENT, advice, expanded)
    return os.fsencode(expanded)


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
