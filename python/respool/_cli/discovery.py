"""Finds the models that a program calls without grad, and accelerates them."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from respool._accelerate.api import accelerate, explain
from respool._accelerate.budget import Request, create, join
from respool._accelerate.explain import headline
from respool._common.locks import ForkSafeLock
from respool._loader.load import engine, is_disabled
from respool._model import entries

_MAX_MODELS_SHOWN = 6


@dataclass(frozen=True)
class _Model:
    title: str
    module: weakref.ref[nn.Module]  # a script that deletes a model counts on getting its memory back
    session: Any


class Discovery:
    """Finds the process's models from its construction on. The models on one device share one budget."""

    def __init__(self, precision: Any, budget: str | None, host_budget: str | None) -> None:
        self._precision = precision
        self._sizes = (budget, host_budget) if budget or host_budget else None
        self._models: list[_Model] = []
        self._budgets: dict[torch.device, Any] = {}
        # Each part of a model that has gone under a budget and has not been called yet, and that model.
        self._placed: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lock = ForkSafeLock()
        if is_disabled():
            return
        self._is_in_call = engine().calls.is_in_call
        self._watch_calls()
        if self._sizes:
            self._watch_moves()

    def number_of(self, module: nn.Module) -> int | None:
        """The number of the module's model. None if the script has accelerated that itself, or is tracing it."""
        if (entry := entries.entry_of(module)) is None or _is_traced():
            return None
        return next((number for number, model in enumerate(self._models) if model.session is entry.session), None)

    def calls_of(self, number: int) -> int:
        return int(self._models[number].session.calls)

    def summary(self) -> list[str]:
        called = sorted((model for model in self._models if model.session.calls), key=lambda m: -m.session.calls)
        lines = []
        for model in called[:_MAX_MODELS_SHOWN]:
            session, module = model.session, model.module()
            if module is not None and (entry := entries.entry_of(module)) and entry.session is session:
                lines += [line.removeprefix("respool: ") for line in str(explain(module)).splitlines()]
            else:
                lines.append(headline(model.title, session.replayed_calls, session.calls, session.last_share))
        if len(called) > _MAX_MODELS_SHOWN:
            lines.append(f"{len(called) - _MAX_MODELS_SHOWN} more models were called less often.")
        return list(dict.fromkeys(lines)) or [
            "no model was accelerated. That takes a call under torch.no_grad() or torch.inference_mode()."
        ]

    def _watch_calls(self) -> None:
        """Only a module without an entry of its own finds the attribute of its class."""
        is_in_call, placed = self._is_in_call, self._placed

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_compiling() or (torch.is_grad_enabled() and not placed) or is_in_call()):
                self._meet(module)
                if (entry := entries.entry_of(module)) is not None:
                    return entry(*args, **kwargs)
            return module._call_impl(*args, **kwargs)

        nn.Module._compiled_call_impl = call

    def _meet(self, module: nn.Module) -> None:
        if _is_traced():
            return
        with self._lock:
            owner = self._placed[module]() if module in self._placed else None
            if owner is None and (torch.is_grad_enabled() or module in self._seen or not _is_model(module)):
                return
            model = module if owner is None else owner
            for part in model.modules():
                self._seen.add(part)
                self._placed.pop(part, None)
            device = next(model.parameters()).device
            if self._sizes and (device.type == "cuda" or not torch.cuda.is_available()):
                self._put_under_budget(model, device)
            accelerate(model, self._precision)
            session = entries.entry_of(model).session
            session.on_gradients = None  # a script may train what it has evaluated
            self._models.append(_Model(type(model).__name__, weakref.ref(model), session))

    def _watch_moves(self) -> None:
        """A model that is too large must never be whole on the GPU, so its way there leads under the budget."""
        plain_to, plain_cuda = nn.Module.to, nn.Module.cuda

        @functools.wraps(plain_to)
        def to(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
            device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
            if device is None or not self._takes_move(module, device):
                return plain_to(module, *args, **kwargs)
            layout: dict[str, Any] = {} if memory_format is None else {"memory_format": memory_format}
            return self._place(plain_to(module, dtype=dtype, **layout), device)

        @functools.wraps(plain_cuda)
        def cuda(module: nn.Module, /, device: Any = None) -> nn.Module:
            target = torch.device("cuda" if device is None else device)
            return self._place(module, target) if self._takes_move(module, target) else plain_cuda(module, device)

        nn.Module.to, nn.Module.cuda = to, cuda  # type: ignore[method-assign, assignment]

    def _takes_move(self, module: nn.Module, device: torch.device) -> bool:
        if device.type != "cuda" or not torch.cuda.is_available() or self._is_in_call() or not _is_model(module):
            return False
        return any(parameter.is_cpu for parameter in module.parameters())

    def _place(self, model: nn.Module, device: torch.device) -> nn.Module:
        with self._lock:
            self._put_under_budget(model, torch.empty(0, device=device).device)
            self._placed.update(dict.fromkeys(model.modules(), weakref.ref(model)))
        return model

    def _put_under_budget(self, model: nn.Module, device: torch.device) -> None:
        assert self._sizes
        if device not in self._budgets:
            self._budgets[device] = create(Request.of(*self._sizes, device), model, [model])
        join(self._budgets[device], model)


def _is_traced() -> bool:
    """What a tracer or a graph capture runs is no call of a model."""
    return bool(
        engine().calls.is_under_an_observer()
        or is_fx_symbolic_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _is_model(module: nn.Module) -> bool:
    """What is compiled or scripted is left alone, and so is what another offloader keeps on the meta device."""
    if hasattr(module, "_orig_mod") or isinstance(module, torch.jit.ScriptModule):
        return False
    parameters = list(module.parameters())
    return bool(parameters) and not any(p.is_meta or nn.parameter.is_lazy(p) for p in parameters)
