"""Measure one way to run one model in little memory. benchmarks.streaming forks a process for each."""

import hashlib
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import nn

import respool
from benchmarks import zoo
from respool._common.measure import device_name, snapshot, timed_call

WARM_UP_CALLS = 12
TIMING_SECONDS = 1

Model = Callable[..., object]


def without_the_driver() -> AbstractContextManager[object]:
    """Importing diffusers asks for a GPU, and so does torchao. That would start the driver, which a fork cannot use."""
    sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]
    return mock.patch("torch.cuda.is_available", return_value=True)


def wan_14b(device: str, dtype: torch.dtype, small: bool) -> zoo.Workload:
    """The zoo's step, with the architecture of Wan 2.1 14B."""
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(num_layers=1 if small else 40), zoo.wan(device, dtype, small)[1]


def realistic_values(count: int) -> torch.Tensor:
    """Normal, with scales that vary. Their exponents take as many bits as those of published checkpoints."""
    values, scales = torch.randn(2, count, generator=torch.Generator().manual_seed(0))
    return values.mul_(scales.mul_(0.35).exp_()).mul_(0.02).bfloat16()


def build(name: str, small: bool) -> zoo.Workload:
    """On the CPU. The weights are stretches of one seeded row, which is far quicker than drawing each."""
    with respool.meta_init():
        model, make_inputs = (zoo.MODELS | {"wan-14b": wan_14b})[name]("cpu", torch.bfloat16, small)
    weights = list(model.to(torch.bfloat16).parameters())
    pool = realistic_values(1 << 24)
    pool = pool.repeat(max(weight.numel() for weight in weights) // len(pool) + 2)

    def fill(index: int) -> None:
        values = pool[index * 997 :][: weights[index].numel()].view(weights[index].shape)
        torch.utils.swap_tensors(weights[index], nn.Parameter(values + 1 if values.dim() == 1 else values.clone()))

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, range(len(weights))))

    def inputs_on_gpu(seed: int) -> dict[str, Any]:
        """Copied, so that no kernel runs before the model's: CUDA's memory for the first one is then the model's."""
        return {name: value.cuda() if torch.is_tensor(value) else value for name, value in make_inputs(seed).items()}

    return model.eval(), inputs_on_gpu


def block_lists(model: nn.Module) -> list[str]:
    return [name for name, child in model.named_children() if isinstance(child, nn.ModuleList)]


def with_accelerate(model: nn.Module, allowed_bytes: int) -> Model:
    import accelerate

    blocks = [type(model.get_submodule(name)[0]).__name__ for name in block_lists(model)]
    memory = {0: allowed_bytes, "cpu": 1 << 50}
    placement = accelerate.infer_auto_device_map(model, max_memory=memory, no_split_module_classes=blocks)
    return accelerate.dispatch_model(model, placement, main_device=0)


def with_group_offload(model: Any, allowed_bytes: int) -> Model:
    model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1, use_stream=True, record_stream=False)
    return model


def with_mmgp(model: nn.Module, allowed_bytes: int) -> Model:
    from mmgp import offload

    budgets = {"transformer": allowed_bytes >> 20}
    offload.all({"transformer": model}, pinnedMemory=True, quantizeTransformer=False, budgets=budgets)
    return model


def with_flextensor(model: nn.Module, allowed_bytes: int) -> Model:
    warnings.simplefilter("ignore")  # its import gives pages of them
    import flextensor

    patterns = [f"{name}.*" for name in block_lists(model)]
    config = flextensor.OffloadConfig(include_patterns=patterns, profiling_iters=3)
    for name, part in model.named_children():
        if name not in block_lists(model):
            part.cuda()
    for weight in model.parameters(recurse=False):
        weight.data = weight.data.cuda()
    return flextensor.offload(model, config=config)


PEERS = {
    "accelerate": with_accelerate,
    "group offload": with_group_offload,
    "mmgp": with_mmgp,
    "FlexTensor": with_flextensor,
}


class DriverMemory:
    """The most that the driver reports beyond what it did at construction, read every millisecond while entered."""

    def __init__(self) -> None:
        self.bare = torch.cuda.mem_get_info()[0]
        self.peak = 0

    def read(self) -> int:
        used = self.bare - torch.cuda.mem_get_info()[0]
        self.peak = max(self.peak, used)
        return used

    def __enter__(self) -> None:
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._poll)
        self.thread.start()

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self.thread.join()

    def _poll(self) -> None:
        while not self.stop.wait(0.001):
            self.read()


def time_beside_the_link(run: Model, inputs: list[dict[str, Any]], count: int) -> dict[str, float]:
    """A call's time, and the bytes a second of a copy from pinned memory."""
    host = torch.empty(1 << 29, dtype=torch.uint8, device="cpu", pin_memory=True)  # mmgp sets a default device
    device = host.cuda()
    calls, copies = [], []
    for call in range(count):
        calls.append(timed_call(run, inputs[call % len(inputs)], device.device))
        copies.append(timed_call(lambda: device.copy_(host, non_blocking=True), {}, device.device))
    return {"ms": statistics.median(calls) * 1e3, "link_rate": len(host) / statistics.median(copies)}


def settle(model: Any, inputs: dict[str, Any]) -> float:
    """Calls the model until it pins no more, and returns the seconds until its last change."""
    start = changed = time.perf_counter()
    pinned, steady_calls = 0, 0
    while steady_calls < 4 or time.perf_counter() < changed + 0.5:
        timed_call(model, inputs, torch.device("cuda"))
        steady_calls += 1
        if (now := respool.explain(model).to_dict()["memory"]["pinned_bytes"]) != pinned:
            pinned, steady_calls, changed = now, 0, time.perf_counter()
    return changed - start


def find_minimum(model: nn.Module, inputs: dict[str, Any]) -> int:
    """As a user finds it: the first error states what the weights need, and the second adds the activations."""
    try:
        respool.accelerate(model, budget=1, device="cuda")
    except respool.BudgetError as error:
        respool.accelerate(model, budget=error.minimum, device="cuda")
    try:
        model(**inputs)
    except respool.BudgetError as error:
        return error.minimum
    return int(respool.explain(model).to_dict()["memory"]["budget_bytes"])


def measure(model: nn.Module, make_inputs: Callable[[int], dict[str, Any]], order: dict[str, Any]) -> dict[str, Any]:
    runner, gpu = order["runner"], torch.device("cuda")
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    memory = DriverMemory()
    result: dict[str, Any] = {"setting": f"{device_name(gpu)}; torch {torch.__version__}", "weight_bytes": weight_bytes}
    inputs = [make_inputs(seed) for seed in (0, 10, 20)]
    if runner == "minimum":
        return result | {"minimum": find_minimum(model, inputs[0])}

    def digest(run: Model) -> str:
        output = run(**make_inputs(30))
        assert output[0].cpu().isfinite().all()  # type: ignore[index]
        return hashlib.sha256(b"".join(leaf[-1] for leaf in snapshot(output))).hexdigest()  # type: ignore[misc]

    with memory:
        start = time.perf_counter()
        if runner == "resident":
            result["eager_digest"] = digest(model.to(gpu))
        run = PEERS[runner](model, int(order["share"] * weight_bytes)) if runner in PEERS else model
        if runner not in PEERS:
            respool.accelerate(model, budget=order.get("budget"), device=order.get("budget") and gpu, background=False)
        result["set_up_s"] = time.perf_counter() - start
        calls = 3 if runner in ("accelerate", "group offload", "mmgp") else WARM_UP_CALLS  # they learn nothing more
        result["first_calls_s"] = [timed_call(run, inputs[call % 3], gpu) for call in range(calls)]
        if runner == "respool":
            result["compressing_s"] = settle(run, inputs[0])
    result["steady_bytes"] = memory.read()
    result |= {"peak_bytes": memory.peak, "digest": digest(run)}
    result |= time_beside_the_link(run, inputs, max(3, round(TIMING_SECONDS / result["first_calls_s"][-1])))
    if runner not in PEERS:
        result |= {"explain": respool.explain(model).to_dict()["memory"], "text": str(respool.explain(model))}
    return result
