"""accelerate, explain, restore and register_key."""

import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn

from respool._accelerate import collectives, methods, triton_launches
from respool._accelerate.advice import Cause, advice_on, fallback_message, warn_of_gradients
from respool._accelerate.budget import (
    Amount,
    Device,
    Request,
    attach,
    budgets_of,
    create,
    detach,
    kept_budget,
    refuse_meta,
)
from respool._accelerate.explain import Explanation
from respool._accelerate.explain_fallbacks import name_in
from respool._common.arguments import check_choice, name_of
from respool._common.precisions import PRECISIONS
from respool._devices.rules import Rules, remove
from respool._loader.load import EngineUnavailable, engine, is_disabled
from respool._model import entries, threads

_Target = TypeVar("_Target")
_Key = TypeVar("_Key", bound=Callable[[], object])

_keys: list[Callable[[], object]] = []


class FallbackError(RuntimeError):
    """Under `fallback="error"`: some part of the model would run eager."""


def accelerate(
    target: _Target,
    precision: Literal["exact", "strict", "fast"] = "exact",
    *,
    budget: Amount | None = None,
    host_budget: Amount | None = None,
    device: Device | None = None,
    device_explicit: bool = False,
    fallback: Literal["eager", "error"] = "eager",
    background: bool | None = None,
) -> _Target:
    """Makes a module, the modules of a pipeline, or a function replay once it has been called a few times.

    A module or a pipeline is changed in place and returned; a function gets a wrapper. "strict" or "fast" becomes the
    precision of its plans' matmuls and attention, and of the named kernels during its calls. "exact" gives the
    untouched model's bits, under any policy.
    With `fallback="error"`, what would run eager raises FallbackError. Otherwise a call with gradients on warns, once.

    With a `budget` (bytes, "6GB", "80%" or "auto"), the model computes on `device` in that much memory, and the weights
    that do not fit are streamed. At most `host_budget` is pinned for that. Either of those two implies "auto".

    With `device_explicit`, its calls and its `generate()` run with no default device, as under `default_device(None)`.

    With `background`, plans are made on another thread while the calls go on. That is the default on CUDA without a
    budget, unless RESPOOL_BACKGROUND says otherwise. Without it, a call waits for its plan.
    """
    check_choice("precision", precision, PRECISIONS)
    check_choice("fallback", fallback, ("eager", "error"))
    if not (background is None or isinstance(background, bool)):
        raise TypeError(f"background must be True, False or None, not {name_of(background)}")
    models = entries.models_in(target)
    if models is None and (not callable(target) or isinstance(target, type)):
        raise TypeError(f"respool.accelerate takes a torch.nn.Module, a pipeline or a function, not {name_of(target)}")
    wants_budget = not (budget is None and host_budget is None and device is None)
    request = Request.of(budget, host_budget, device) if wants_budget else None
    if request and models is None:
        raise TypeError(f"a budget is for the weights of a torch.nn.Module or a pipeline, not for {name_of(target)}")
    if is_disabled():
        return target
    rules = Rules.of(device_explicit)
    if request and models:
        return rules.apply(_accelerate_within(request, target, models, fallback, precision))

    problem = _engine_problem(fallback)
    if models is None:
        function = target.__wrapped__ if isinstance(target, entries.AcceleratedFunction) else target
        session = None if problem else new_session(None, "", fallback, precision, background)
        wrapper = entries.AcceleratedFunction(cast(Callable[..., Any], function), session)
        if problem:
            entries.unavailable[wrapper] = problem
        return cast(_Target, rules.apply(wrapper))
    for name, model in models.items():
        if problem:
            entries.unavailable[model] = problem
        else:
            install(model, name, fallback, kept_budget(model), precision, background)
    return rules.apply(target)


def _accelerate_within(
    request: Request, target: _Target, models: dict[str, nn.Module], fallback: str, precision: str
) -> _Target:
    refuse_meta(models.values())
    native = create(request, target, list(models.values()))
    try:
        attach(native, list(models.values()))
        for name, model in models.items():
            install(model, name, fallback, native, precision)
    except BaseException:
        restore(target)
        raise
    _follow_model(target)
    return target


def _follow_model(target: Any) -> None:
    """A pipeline of transformers' moves its inputs to the device that it has noted."""
    if entries.is_transformers_pipeline(target) and not hasattr(target.model, "hf_device_map"):
        target.device = target.model.device


def install(
    model: nn.Module, name: str, fallback: str, budget: Any, precision: str = "exact", background: bool | None = None
) -> None:
    session = new_session(model, name, fallback, precision, background)
    if budget is not None:
        if model not in budget.front.homes:
            attach(budget, [model])  # a wrapper around a model that has one
        session.budget = budget
    entries.install(model, session)
    methods.install(model)


def explain(target: object) -> Explanation:
    """What replays, what does not and why, and what it gained. Print it, or call `to_dict()`."""
    if inspect.ismethod(target):  # such as `model.generate`, or a method that was decorated
        is_models = entries.models_in(target.__self__) and not isinstance(target.__func__, entries.AcceleratedFunction)
        target = target.__self__ if is_models else target.__func__
    parts = _parts("explain", target)
    problem = next((entries.unavailable[part] for part in parts if part in entries.unavailable), None)
    regions = [(path, entry.is_root, entry.describe()) for path, entry in entries.named_entries(target)]
    models = [part for part in parts if isinstance(part, nn.Module)]
    budgets = budgets_of(models)
    own = {module for model in models for module in model.modules()} if budgets else set()
    is_shared = any(model not in own for budget in budgets for model in budget.front.homes)
    named: Mapping[str, object] = entries.models_in(target) or {"": target}
    usage = [budget.describe() for budget in budgets]
    return Explanation(entries.title_of(target), regions, problem, usage, named, is_shared)


def restore(target: _Target) -> _Target:
    """Undoes `accelerate` and frees its plans. Returns the module or the pipeline, or the original function.

    Weights under a budget go back to where they were, or to the CPU if that device has no room for them.
    """
    parts = _parts("restore", target)
    had_budget = bool(budgets_of(part for part in parts if isinstance(part, nn.Module)))
    for part in parts:
        entries.unavailable.pop(part, None)
        if isinstance(part, nn.Module):
            entries.remove(part)
            methods.remove(part)
            detach(part)
        elif isinstance(part, entries.AcceleratedFunction):
            part.entry = None
    remove(target)
    if had_budget:
        _follow_model(target)
    torch.cuda.empty_cache()  # does nothing if CUDA is not in use
    return cast(_Target, target.__wrapped__) if isinstance(target, entries.AcceleratedFunction) else target


def register_key(key: _Key) -> _Key:
    """Adds the value of `key()` to the guards of every plan, for state that respool cannot see. Returns `key`."""
    if not callable(key):
        raise TypeError(f"respool.register_key takes a function without arguments, not {name_of(key)}")
    try:
        inspect.signature(key).bind()
    except TypeError as error:
        raise TypeError(
            f"respool.register_key takes a function without arguments, not {name_of(key)}: {error}"
        ) from None
    except ValueError:
        pass  # a built-in function that does not tell its signature
    if key not in _keys:
        _keys.append(key)
    return key


def _parts(caller: str, target: object) -> list[object]:
    if (models := entries.models_in(target)) is not None:
        return list(models.values())
    if not callable(target):
        raise TypeError(f"respool.{caller} takes what respool.accelerate returned, not {name_of(target)}")
    return [target] if isinstance(target, entries.AcceleratedFunction) else []


def _engine_problem(fallback: str) -> str | None:
    try:
        engine()
    except EngineUnavailable as error:
        message = f"respool: the model runs eager: {error}"
        if fallback == "error":
            raise FallbackError(message) from error
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return str(error)
    return None


def new_session(
    model: nn.Module | None, name: str, fallback: str, precision: str, background: bool | None = None
) -> Any:
    root = weakref.ref(model) if model is not None else lambda: None  # the model owns its session

    def path_of(part: object) -> str:
        owner = root()
        modules = owner.named_modules(prefix=name) if owner is not None else ()
        path = next((path for path, module in modules if module is part), "")
        return name_in(entries.title_of(owner if path else part), path)

    def raise_error(part: object, cause: Cause) -> None:
        advice = advice_on(cause, chooses_arguments=True, has_parts=isinstance(part, nn.Module))
        raise FallbackError("respool: " + fallback_message(path_of(part), cause["reason"], cause["where"], advice))

    number = None if precision == "exact" else PRECISIONS.index(precision)
    on_fallback = raise_error if fallback == "error" else None
    triton_launches.install(engine())
    collectives.install(engine())
    session = engine().Session(_keys, entries.install_entries, threads.is_alone, on_fallback, number)
    if not on_fallback:
        session.on_gradients = lambda part, cause: warn_of_gradients(path_of(part), cause)
    session.background = _background_by_environment() if background is None else background
    return session


def _background_by_environment() -> bool | None:
    value = os.environ.get("RESPOOL_BACKGROUND", "").strip()
    check_choice("RESPOOL_BACKGROUND", value, ("", "0", "1"))
    return value == "1" if value else None
