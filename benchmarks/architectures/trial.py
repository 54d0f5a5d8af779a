"""One architecture, accelerated, beside an untouched copy."""

import contextlib
import copy
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

import respool
from benchmarks.architectures.catalog import ARCHITECTURES, Draw
from respool._common.measure import snapshot, timed_call

# Each level of modules that cannot replay takes a few calls to hand over to the next.
MOST_WARM_UP_CALLS = 30
# Of calls at sizes that each come once, at least all but one of the last few must replay whole.
NEW_SIZES = 12
JUDGED_SIZES = 6


@dataclasses.dataclass
class Result:
    bits: str  # "equal", "differ", or "eager varies" if eager does not repeat its own
    whole: bool
    at_new_sizes: bool
    share: float
    eager_ms: float
    respool_ms: float
    fallback: str
    explanation: str


@contextlib.contextmanager
def _without_initialisers() -> Iterator[None]:
    slow = ("normal_", "trunc_normal_", "kaiming_normal_", "kaiming_uniform_", "xavier_uniform_")
    with mock.patch.multiple(torch.nn.init, **dict.fromkeys(slow, lambda tensor, *args, **kwargs: tensor)):
        yield


def _randomise(model: torch.nn.Module) -> None:
    """Fills every weight, at a scale that keeps a signal alive. A library's own zeros would hide whole branches."""
    for name, weight in model.named_parameters():
        fan_in = weight[0].numel() if weight.dim() > 1 else 1
        if fan_in > 1:
            weight.uniform_(-1, 1).mul_((3 / fan_in) ** 0.5)
        elif "bias" in name.rpartition(".")[2]:
            weight.uniform_(-0.1, 0.1)
        else:
            weight.uniform_(0.8, 1.2)


def _calibrate(model: torch.nn.Module, run: Callable[[], object]) -> None:
    """Gives the batch norms the statistics of one input, without which a deep network forgets its input."""

    def adopt(norm: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        norm.running_mean.uniform_(-0.1, 0.1).add_(arguments[0].mean())
        norm.running_var.uniform_(0.8, 1.2).mul_(arguments[0].var())

    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(adopt) for norm in norms]
    if hooks:
        run()
    for hook in hooks:
        hook.remove()


def _leaves(value: object) -> Iterator[object]:
    """Every tensor and plain value of an output, those inside a cache too."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | type):
        yield from _leaves(vars(value))
    else:
        yield value


def _bits(output: object) -> list[object]:
    return [snapshot(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in _leaves(output)]


class Trial:
    """Every call is on inputs that no earlier call had, and is compared with eager."""

    @torch.no_grad()
    def __init__(self, name: str, device: torch.device) -> None:
        architecture = ARCHITECTURES[name]
        dtype = torch.bfloat16 if device.type == "cuda" and architecture.takes_bfloat16 else torch.float32
        torch.manual_seed(0)
        with device, _without_initialisers():
            model, make_inputs = architecture.build()
        _randomise(model.to(device))
        torch.nn.Module.to(model, dtype).eval()  # diffusers' own `to` warns about every cast
        self._device = device
        self._inputs = (make_inputs(Draw(seed, device, dtype)) for seed in itertools.count())
        self._grown = (make_inputs(Draw(growth, device, dtype, growth)) for growth in itertools.count(1))
        _calibrate(model, lambda: getattr(model, architecture.method)(**next(self._inputs)))
        self._plain = getattr(copy.deepcopy(model), architecture.method)
        self._check_outputs()
        self._model = respool.accelerate(model, background=False)
        self._fast = getattr(model, architecture.method)
        self._verdicts: set[str] = set()

    def _check_outputs(self) -> None:
        """Equal bits would prove little of outputs that are NaN or constant."""
        first, second = (self._plain(**next(self._inputs)) for _ in range(2))
        if not all(leaf.isfinite().all() for leaf in _leaves(first) if isinstance(leaf, torch.Tensor)):
            raise ValueError("eager's outputs are not finite")
        if _bits(first) == _bits(second):
            raise ValueError("eager's outputs do not depend on the inputs")

    def _summary(self) -> dict[str, Any]:
        return respool.explain(self._model).to_dict()

    def _timed(self, model: Callable[..., object], inputs: dict[str, Any]) -> tuple[float, list[object]]:
        outputs = []
        seconds = timed_call(lambda **arguments: outputs.append(model(**arguments)), inputs, self._device)
        return 1000 * seconds, _bits(outputs)

    def _compare(self, inputs: dict[str, Any]) -> tuple[float, float]:
        """Makes one call on each side, and returns eager's time and respool's."""
        eager_ms, expected = self._timed(self._plain, inputs)
        respool_ms, actual = self._timed(self._fast, inputs)
        if actual != expected:
            repeats = all(self._timed(self._plain, inputs)[1] == expected for _ in range(3))
            self._verdicts.add("differ" if repeats else "eager varies")
        return eager_ms, respool_ms

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Stops short of a whole model's first replay, which times its graphs and should have the device to itself."""
        for _ in range(MOST_WARM_UP_CALLS):
            self._compare(next(self._inputs))
            summary = self._summary()
            modes = [region["mode"] for region in summary["regions"]]
            if (summary["plans"] and modes == ["warming"]) or set(modes) <= {"graph", "steps"}:
                break

    def _replays_at_new_sizes(self) -> bool:
        counts = []
        for inputs in itertools.islice(self._grown, NEW_SIZES):
            self._compare(inputs)
            counts.append(self._summary()["replayed_calls"])
        return counts[-1] - counts[-1 - JUDGED_SIZES] >= JUDGED_SIZES - 1

    @torch.inference_mode()
    def measure(self, calls: int) -> Result:
        replayed_before = self._summary()["replayed_calls"]
        samples = [(*self._compare(next(self._inputs)), self._summary()["replayed_op_share"]) for _ in range(calls)]
        eager_ms, respool_ms, share = (statistics.median(column) for column in zip(*samples, strict=True))
        summary = self._summary()
        fallbacks = (f"{each['module'] or 'model'}: {each['reason']}" for each in summary["regions"] if each["reason"])
        whole = summary["replayed_calls"] - replayed_before > calls // 2
        at_new_sizes = whole and self._replays_at_new_sizes()
        return Result(
            bits=min(self._verdicts, default="equal"),
            whole=whole,
            at_new_sizes=at_new_sizes,
            share=share,
            eager_ms=eager_ms,
            respool_ms=respool_ms,
            fallback=next(fallbacks, ""),
            explanation=str(respool.explain(self._model)),
        )


_waiting: list[Trial] = []  # a worker process's trial, between `prepare` and `measure`


def prepare(name: str, device: torch.device) -> None:
    trial = Trial(name, device)
    trial.warm_up()
    _waiting.append(trial)


def measure(calls: int) -> Result:
    return _waiting.pop().measure(calls)
