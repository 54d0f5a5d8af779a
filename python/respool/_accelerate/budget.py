"""budget=, host_budget= and device=: puts models under a budget of the engine's, and takes them out again."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from respool._common import sizes
from respool._common.host_memory import default_pin_limit, host_memory
from respool._loader.load import engine
from respool._model.placement import move_special, tensors_of
from respool._model.tensor_slots import Role, slots_of

Amount = int | float | str
Device = torch.device | str | int

# "auto" leaves the rest of the free memory to what the program allocates outside the model's calls.
_AUTOMATIC_SHARE = 0.9
# What CUDA's libraries take differs a little from one process to the next.
_WITHIN_THE_MARGIN = 16 << 20
_RING_ONLY = 32 << 20  # what the uploader pins for itself

# The engine's budget of each model that was given one.
_budgets: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclass
class TestSettings:
    upload_delay: int = 0  # on the CPU, in microseconds
    pin_failure: int | None = None  # on the CPU: the bytes beyond which pinning fails
    reads_driver: bool = True
    seals_cpu: bool = False  # the CPU's weights are sealed and written back, as a GPU's are
    shares_memory: bool = False  # the device stands for an integrated GPU


testing = TestSettings()


class BudgetError(ValueError, RuntimeError):
    """The budget is too small. `minimum` is the count of bytes that is known to be needed."""

    minimum = 0


@dataclass(frozen=True)
class Request:
    budget: sizes.Size
    host_budget: sizes.Size | None
    device: Device | None

    @staticmethod
    def of(budget: Amount | None, host_budget: Amount | None, device: Device | None) -> "Request":
        size = sizes.AUTO if budget is None else sizes.parse("budget", budget)
        return Request(size, None if host_budget is None else sizes.parse("host_budget", host_budget), device)


class Budget:
    """Python's side of a budget of the engine's, which calls `on_shortfall` and `offload_new`."""

    def __init__(self, size: int, device: torch.device, *, is_automatic: bool, leaves_in_file: bool) -> None:
        self.size = size
        self.device = device
        self.is_automatic = is_automatic
        self.leaves_in_file = leaves_in_file  # the weights that are loaded and not pinned
        self.homes: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()  # of its models
        self._warned = False

    def on_shortfall(self, module: object, weights: int, activations: int, libraries: int) -> None:
        if self.is_automatic and activations:
            return  # the call has run, so the memory was there
        shares = {"weights": weights, "activations": activations, "CUDA's libraries": libraries}
        parts = ", ".join(f"{sizes.show(count)} for {name}" for name, count in shares.items() if count)
        minimum = sum(shares.values())
        message = (
            f"respool: budget {sizes.show(self.size)} is too small: {self._name_of(module)} needs a minimum of "
            f"{sizes.show(minimum, at_least=True)} ({parts})"
        )
        message += "." if activations else ", and more for activations, which its first call shows."
        if self.size < 1000:
            message += ' A number counts bytes: write a size such as "6GB".'
        if weights + activations > self.size:
            error = BudgetError(message)
            error.minimum = minimum
            raise error
        # The libraries' share is an estimate, which other processes can distort.
        if activations and minimum > self.size + _WITHIN_THE_MARGIN and not self._warned:
            self._warned = True
            warnings.warn(f"{message} It runs, but the driver may report that much.", RuntimeWarning, stacklevel=3)

    def offload_new(self, module: nn.Module, native: Any) -> None:
        """Weights that have come to the device since, such as a LoRA's."""
        found = tensors_of([*self.homes, module])
        weights = [tensor for tensor in found.weights if tensor.device == self.device]
        if self.device.type == "cpu":  # one that a collective took out of the budget stays out
            weights = [tensor for tensor in weights if tensor.untyped_storage().resizable()]
        native.offload(_pageable(weights, self.device), [])

    def _name_of(self, module: object) -> str:
        paths = (
            path for model in self.homes for path, part in model.named_modules() if part is module and part is not model
        )
        return next(paths, type(module).__name__)


def create(request: Request, owner: object, models: list[nn.Module]) -> Any:
    """A budget that has room for the models' weights. Nothing has been moved yet."""
    weights = tensors_of(models).weights
    device = _device_for(request.device, weights)
    is_integrated = device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)
    shares_memory = is_integrated or testing.shares_memory
    on_host, own = _bytes_on(torch.device("cpu"), weights), budgets_of(models)
    # The driver of an integrated GPU does not count the cache of files as free.
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" and not shares_memory else host_memory()
    if device.type == "cuda":
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) + _bytes_on(device, weights)
        free += sum(_held_by(native) for native in own if native.front.device == device)
    if device.type == "cpu" or shares_memory:
        free += on_host
    size = min(request.budget.within(total, int(free * _AUTOMATIC_SHARE)), total)
    held = on_host + _bytes_on(device, weights, paged=True)
    pin_limit = _pin_limit(request.host_budget, shares_memory, held, own)
    leaves_in_file = bool(request.host_budget) or _bytes_of(weights) > pin_limit
    front = Budget(size, device, is_automatic=request.budget == sizes.AUTO, leaves_in_file=leaves_in_file)
    native = engine().Budget(front, str(device), size, pin_limit, shares_memory, testing)
    native.check(owner, _pageable(weights, device))
    return native


def refuse_meta(models: Iterable[nn.Module]) -> None:
    for model in models:
        for slot in slots_of(model):
            if slot.tensor.is_meta and slot.role != Role.ATTRIBUTE:
                raise ValueError(
                    f"respool: {slot.name} is on the meta device, so it has no values to stream. "
                    "Load it with respool.load_weights(model, path, budget=...)."
                )


def attach(native: Any, models: list[nn.Module], home: torch.device | None = None) -> None:
    """Moves the models' weights under the budget, from any other. `restore` takes them `home`, or where they were."""
    front = native.front
    for model in models:
        homes = [_budgets[module].front.homes[module] for module in _owners(model)]
        front.homes[model] = next(iter(homes), home or _device_of(tensors_of([model]).weights, front.device))
    previous = {module: _budgets[module] for model in models for module in _owners(model)}
    _budgets.update(dict.fromkeys([*models, *previous], native))
    for module, old in previous.items():
        front.homes.setdefault(module, old.front.homes[module])
        if old is not native:
            _leave(old, module)
    for model in models:
        move_special(model, front.device, lambda arrived: native.offload(arrived, []))
    found = tensors_of(front.homes)
    native.offload(_pageable([tensor for tensor in found.weights if not tensor.is_meta], front.device), found.followers)


def join(native: Any, model: nn.Module) -> None:
    """Puts one more model under a budget, if that has room for its weights."""
    refuse_meta([model])
    native.check(model, _pageable(tensors_of([*native.front.homes, model]).weights, native.front.device))
    attach(native, [model])


def detach(model: nn.Module) -> None:
    """Makes the weights ordinary again, where they were before. If that device has no room, on the CPU."""
    for module in _owners(model):
        native = _budgets[module]
        home = native.front.homes[module]
        found = tensors_of([module])
        weights = [tensor for tensor in found.weights if tensor.device == native.front.device]
        native.close()
        if home.type == "cuda":
            torch.cuda.empty_cache()
            if (
                _bytes_on(native.front.device, weights, paged=True)
                > torch.cuda.mem_get_info(home)[0] * _AUTOMATIC_SHARE
            ):
                home = torch.device("cpu")
                warnings.warn(f"respool: {type(module).__name__} does not fit its GPU, and is on the CPU", stacklevel=3)
        move_special(module, home, lambda arrived: None)
        engine().release(weights, found.followers, str(home))
        for part in module.modules():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()
        del _budgets[module]
        _leave(native, module)


def budgets_of(models: Iterable[nn.Module]) -> list[Any]:
    """The engine's budgets that hold these models or parts of them."""
    return list({id(_budgets[module]): _budgets[module] for model in models for module in _owners(model)}.values())


def empty_arenas(is_chosen: Callable[[torch.device], bool]) -> None:
    """The next call of each model brings its weights back."""
    for native in budgets_of(list(_budgets)):
        if is_chosen(native.front.device):
            native.close()


def kept_budget(model: nn.Module) -> Any:
    """The budget that a model keeps when it is accelerated or loaded again without one, or None."""
    budgets = budgets_of([model])
    if len(budgets) > 1:
        raise ValueError(f"respool: the parts of {type(model).__name__} have budgets of their own. Give it one.")
    return budgets[0] if budgets else None


def _pin_limit(host_budget: sizes.Size | None, shares_memory: bool, held: int, replaced: list[Any]) -> int:
    """For weights of which `held` bytes are in the host's memory. The `replaced` budgets are about to unpin theirs."""
    if host_budget:
        available, total = host_memory()
        return min(host_budget.within(total, available // 2), total)
    if shares_memory:
        return _RING_ONLY
    others = (native for native in budgets_of(list(_budgets)) if native not in replaced)
    return default_pin_limit(held, sum(native.describe()["pinned_bytes"] for native in others))


def _pageable(weights: list[Tensor], device: torch.device) -> list[Tensor]:
    """On the CPU, weights in shared memory stay there, since torch sends them to other processes by that memory."""
    return [tensor for tensor in weights if not (device.type == "cpu" and tensor.is_cpu and tensor.is_shared())]


def _owners(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if module in _budgets] if _budgets else []


def _leave(native: Any, module: nn.Module) -> None:
    del native.front.homes[module]
    native.close()


def _held_by(native: Any) -> int:
    usage = native.describe()
    return int(usage["resident_bytes"] + usage["staging_bytes"])


def _bytes_on(device: torch.device, tensors: list[Tensor], *, paged: bool = False) -> int:
    is_paged = engine().is_paged
    return _bytes_of(tensor for tensor in tensors if tensor.device == device and is_paged(tensor) == paged)


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def _device_of(weights: list[Tensor], default: torch.device) -> torch.device:
    """The device of the largest tensor."""
    return max(weights, key=Tensor.numel).device if weights else default


def _device_for(named: Device | None, weights: list[Tensor]) -> torch.device:
    if named is None:
        gpus = {tensor.device for tensor in weights if tensor.device.type not in ("cpu", "meta")}
        if len(gpus) > 1:
            raise ValueError(f"a budget needs a device: the model is on {', '.join(sorted(map(str, gpus)))}")
        named = gpus.pop() if gpus else "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(named, bool) or not isinstance(named, Device):
        raise TypeError(f"device must be a string, an index or a torch.device, not {named!r}")
    try:
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    except RuntimeError as error:
        raise ValueError(f"{named!r} is not a device: {error}") from None
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise ValueError(f"a budget needs the CPU or a CUDA device, not {named!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device {named!r}: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.empty(0, device=device).device  # which gives a bare "cuda" its index, and starts it
