"""Puts the engine's entries on modules and around functions, finds them again, and takes them off."""

import functools
import importlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from respool._loader.load import engine

# nn.Module.__call__ calls this attribute in place of its own code, and leaves it out of pickles and copies.
SLOT = "_compiled_call_impl"

# Why a model that `accelerate` was given has no entries.
unavailable: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

# Every module and function wrapper that has been given a root entry.
accelerated: weakref.WeakSet[Any] = weakref.WeakSet()


class AcceleratedFunction:
    """What `accelerate` returns for a function. Without an entry it only calls the function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], session: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self.entry = engine().Entry(function, session, True, None) if session else None
        accelerated.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.entry or self.__wrapped__)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        return AcceleratedFunction, (self.__wrapped__, None)


def entry_of(module: nn.Module) -> Any:
    entry = vars(module).get(SLOT)
    return entry if type(entry).__module__ == "respool._engine" else None


def _walk(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module with its path and its entry, or None. A root holds the entries of submodules that gave up."""
    detached_entries: dict[int, Any] = {}
    for path, module in model.named_modules(prefix=prefix):
        if (entry := entry_of(module)) is not None:
            for root in (entry, *entry.methods.values()):
                detached_entries |= {id(detached.module): detached for detached in root.detached_entries}
        yield path, module, entry or detached_entries.get(id(module))


@functools.cache
def _hide_entries_from_torchscript() -> None:
    """torch.jit.script would take an entry for an attribute of the model's, and fail on its type."""
    importlib.import_module("torch.jit._recursive").ignored_attributes.append(SLOT)


def install(model: nn.Module, session: Any) -> None:
    remove(model)
    _hide_entries_from_torchscript()
    _add_entry(model, session, is_root=True)
    install_entries(model, session)
    accelerated.add(model)


def install_entries(model: nn.Module, session: Any) -> None:
    """Gives an entry to each submodule without one. The engine calls this before it lets submodules take over."""
    for _, module, entry in _walk(model):
        if entry is None:
            _add_entry(module, session, is_root=False)


def _add_entry(module: nn.Module, session: Any, *, is_root: bool) -> None:
    vars(module)[SLOT] = engine().Entry(module, session, is_root, vars(module).get(SLOT))


def remove(model: nn.Module) -> None:
    for module in model.modules():
        remove_own(module)


def remove_own(module: nn.Module) -> None:
    if (entry := entry_of(module)) is None:
        return
    if entry.inner is None:
        del vars(module)[SLOT]
    else:
        vars(module)[SLOT] = entry.inner


def drop_plans(target: object, matches: Callable[[dict[str, Any]], bool]) -> None:
    """Starts each region afresh that has such a plan. A call in progress finishes with the old entry."""
    for path, entry in list(named_entries(target)):
        if not any(map(matches, entry.describe()["plans"])):
            continue
        if isinstance(target, AcceleratedFunction):
            target.entry = engine().Entry(target.__wrapped__, entry.session, True, None)
        elif path.endswith("()"):
            if (owner := entry_of(entry.module)) is not None:
                owner.methods.clear()
        else:
            vars(entry.module)[SLOT] = engine().Entry(entry.module, entry.session, entry.is_root, entry.inner)


def models_in(target: object) -> dict[str, nn.Module] | None:
    """A module itself, or a pipeline's modules by name. None for anything else."""
    if isinstance(target, nn.Module):
        return {"": target}
    if isinstance(target, type):
        return None
    components = vars(target) if is_transformers_pipeline(target) else getattr(target, "components", None)
    if not isinstance(components, dict):
        return None
    return {name: part for name, part in components.items() if isinstance(part, nn.Module)}


def is_transformers_pipeline(target: object) -> bool:
    return isinstance(target, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ()))


def title_of(target: object) -> str:
    return str(getattr(target, "__name__", type(target).__name__))


def named_entries(target: object) -> Iterator[tuple[str, Any]]:
    """Each entry with its module's path, parents first."""
    if isinstance(target, AcceleratedFunction) and target.entry is not None:
        yield "", target.entry
    for name, model in (models_in(target) or {}).items():
        for path, _, entry in _walk(model, name):
            yield from with_methods(path, entry)


def with_methods(path: str, entry: Any) -> Iterator[tuple[str, Any]]:
    """A module's entry, if it has one, and those of its methods, whose paths end in "()"."""
    if entry is not None:
        yield path, entry
        yield from ((f"{path}.{name}()".lstrip("."), method) for name, method in list(entry.methods.items()))
