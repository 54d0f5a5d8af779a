"""Entries that stand in for a model's own during a profile, so that its plans and counters stay as they are."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch import nn

from respool._accelerate import budget
from respool._accelerate.api import new_session
from respool._accelerate.explain import Explanation
from respool._loader.load import engine
from respool._model.entries import SLOT, AcceleratedFunction, entry_of, models_in, with_methods
from respool._model.reach import FoundModule, Reach

_RUNS_BEFORE_A_PLAN = 3  # of a script at one size


class ShadowEntries:
    """What is accelerated is profiled as it was accelerated. If nothing is, all is profiled as if it were."""

    def __init__(self, target: Callable[..., Any], found: Reach) -> None:
        self._models, self._strays = _name_models(target, found.modules)
        self._target = target
        self._engine = engine()
        self._sessions: dict[Any, Any] = {}  # the shadows, by their originals
        self._added: list[tuple[dict[str, Any], Any]] = []  # the entries of modules that have none, and their places
        self._bystander = _default_session()  # for modules that are not accelerated beside some that are
        self._engine.profiling.set_phase(self._bystander, self._engine.profiling.Phase.EAGER)
        self._functions = [other for other in found.others if isinstance(other, AcceleratedFunction) and other.entry]
        self.is_plain = not self._functions and not any(entry_of(each.module) for each in found.modules)
        self.call = target

    def install(self, undo: contextlib.ExitStack) -> None:
        done: set[int] = set()
        for model in self._models.values():
            session = self._shadow_of(_default_session()) if self.is_plain else self._bystander
            session.budget = budget.kept_budget(model) if self.is_plain else None
            self._install(model, session, True, done, undo)
        for module in self._strays.values():
            self._install(module, self._bystander, True, done, undo)
        for function in self._functions:
            entry: Any = function.entry
            undo.callback(setattr, function, "entry", entry)
            function.entry = self._engine.Entry(function.__wrapped__, self._shadow_of(entry.session), True, None)
        if self.is_plain and models_in(self._target) is None and not self._is_method_of_model():
            self.call = AcceleratedFunction(self._target, self._shadow_of(_default_session()))
            self._functions.append(self.call)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Eager calls then take their usual time, and cannot be followed through the modules."""
        try:
            for attributes, entry in self._added:
                attributes[SLOT] = entry.inner
            yield
        finally:
            for attributes, entry in self._added:
                attributes[SLOT] = entry

    def set_phase(self, phase: Literal["EAGER", "WARMING", "SETTLED"]) -> None:
        for session in self._sessions.values():
            self._engine.profiling.set_phase(session, getattr(self._engine.profiling.Phase, phase))

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[nn.Module] = set()
        for name, model in (self._models | self._strays).items():
            for path, module in model.named_modules(seen, prefix=name):
                yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module  # torch.compile's

    def progress(self) -> tuple[int, ...]:
        """A value that stays the same over a call once warm-up is over."""
        regions = [region for _, _, region in self._regions()]
        plans = [plan["trusted"] for region in regions for plan in region["plans"]]
        runs = [min(script["runs"], _RUNS_BEFORE_A_PLAN) for region in regions for script in region["scripts"]]
        return sum(region["recordings"] for region in regions), len(plans), sum(plans), sum(runs)

    def has_unused_script(self) -> bool:
        """The call that compares a new script with the Python shows in no count."""
        return any(not script["runs"] for _, _, region in self._regions() for script in region["scripts"])

    def fallbacks(self) -> list[dict[str, str]]:
        regions = self._regions()
        if any(region["last_replayed"] and not path for path, _, region in regions):
            return []
        return [region for region in Explanation("", regions, None).to_dict()["regions"] if region["reason"]]

    def _regions(self) -> list[tuple[str, bool, dict[str, Any]]]:
        entries = [found for path, module in self.named_modules() for found in with_methods(path, entry_of(module))]
        for function in self._functions:
            entries.append(("" if function is self.call else getattr(function, "__name__", "function"), function.entry))
        return [(path, entry.is_root, entry.describe()) for path, entry in entries if entry is not None]

    def _is_method_of_model(self) -> bool:
        """Such as `generate`, which `accelerate(model)` leaves to Python. `forward` stands for the model's call."""
        owner = getattr(self._target, "__self__", None)
        return isinstance(owner, nn.Module) and getattr(self._target, "__name__", "") != "forward"

    def _shadow_of(self, session: Any) -> Any:
        if session not in self._sessions:
            self._sessions[session] = self._engine.profiling.shadow_of(session)
        return self._sessions[session]

    def _install(
        self, module: nn.Module, session: Any, is_root: bool, done: set[int], undo: contextlib.ExitStack
    ) -> None:
        if id(module) in done:
            return
        done.add(id(module))
        attributes = vars(module)
        inner = attributes.get(SLOT)
        undo.callback(*((attributes.__setitem__, SLOT, inner) if SLOT in attributes else (attributes.pop, SLOT, None)))
        if (entry := entry_of(module)) is not None:
            session, is_root, inner = self._shadow_of(entry.session), entry.is_root, entry.inner
        attributes[SLOT] = self._engine.Entry(module, session, is_root, inner)
        if entry is None and session.budget is None:
            self._added.append((attributes, attributes[SLOT]))
        for child in module.children():
            self._install(child, session, False, done, undo)


def _default_session() -> Any:
    return new_session(None, "", "eager", "exact")


def _name_models(target: object, found: list[FoundModule]) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """The outermost modules, of which a lone one needs no name, and those that they hold without registering them."""
    models, strays = models_in(target) or {}, dict[str, nn.Module]()
    known = {id(model) for model in models.values()} | {id(child) for each in found for child in each.module.children()}
    for name, module, is_held in found:
        if id(module) in known:
            continue
        while name in models or name in strays:
            name += "'"
        (strays if is_held else models)[name] = module
    return {"": next(iter(models.values()))} if len(models) == 1 else models, strays
