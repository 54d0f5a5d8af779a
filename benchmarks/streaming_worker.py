"""Measure one way to run one model in little memory. benchmarks.streaming starts it in a process of its own."""

import hashlib
import json
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import respool
from benchmarks import zoo
from respool._measure import device_name, snapshot, timed_call, timed_calls

WARM_UP_CALLS = 6
TIMING_SECONDS = 1.0

Model = Callable[..., object]


def wan_14b(device: str, dtype: torch.dtype, small: bool) -> zoo.Workload:
    """The zoo's step, with the architecture of Wan 2.1 14B."""
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(num_layers=1 if small else 40), zoo.wan(device, dtype, small)[1]


def build(name: str, small: bool) -> zoo.Workload:
    """On the CPU. The weights are stretches of one seeded row, which is far quicker than drawing each."""
    with respool.meta_init():
        model, make_inputs = (zoo.MODELS | {"wan-14b": wan_14b})[name]("cuda", torch.bfloat16, small)
    weights = list(model.to(torch.bfloat16).parameters())
    pool = torch.randn(1 << 24, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    pool = pool.repeat(max(weight.numel() for weight in weights) // len(pool) + 2)
    for index, weight in enumerate(weights):
        values = pool[index * 997 :][: weight.numel()].view(weight.shape)
        torch.utils.swap_tensors(weight, nn.Parameter(values + 1 if weight.dim() == 1 else values.clone()))
    return model.eval(), make_inputs


def block_lists(model: nn.Module) -> list[str]:
    return [name for name, child in model.named_children() if isinstance(child, nn.ModuleList)]


def with_accelerate(model: nn.Module, weight_bytes: int) -> Model:
    import accelerate

    blocks = [type(model.get_submodule(name)[0]).__name__ for name in block_lists(model)]
    memory = {0: weight_bytes // 4, "cpu": 2 * weight_bytes}
    placement = accelerate.infer_auto_device_map(model, max_memory=memory, no_split_module_classes=blocks)
    return accelerate.dispatch_model(model, placement, main_device=0)


def with_group_offload(model: Any, weight_bytes: int) -> Model:
    model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1, use_stream=True, record_stream=False)
    return model


def with_mmgp(model: nn.Module, weight_bytes: int) -> Model:
    from mmgp import offload

    budgets = {"transformer": weight_bytes // 4 >> 20}
    offload.all({"transformer": model}, pinnedMemory=True, quantizeTransformer=False, budgets=budgets)
    return model


def with_flextensor(model: nn.Module, weight_bytes: int) -> Model:
    warnings.simplefilter("ignore")  # its import gives pages of them
    import flextensor

    lists = block_lists(model)
    patterns = [f"{name}.*" if name in lists else name for name, _ in model.named_children()]
    share = weight_bytes / 4 / torch.cuda.mem_get_info()[1]
    config = flextensor.OffloadConfig(include_patterns=patterns, max_gpu_mem_fraction=share, profiling_iters=3)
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


def link_rate() -> float:
    """Bytes a second, from pinned memory."""
    host = torch.empty(1 << 29, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    times = timed_calls(lambda: device.copy_(host, non_blocking=True), [{}], device.device, 0.1)
    return len(host) / statistics.median(times)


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
        run = PEERS[runner](model, weight_bytes) if runner in PEERS else model
        if runner not in PEERS:
            respool.accelerate(model, budget=order.get("budget"), device=order.get("budget") and gpu)
        result["set_up_s"] = time.perf_counter() - start
        result["first_calls_s"] = [timed_call(run, inputs[call % 3], gpu) for call in range(WARM_UP_CALLS)]
    result["ms"] = statistics.median(timed_calls(run, inputs, gpu, TIMING_SECONDS)) * 1e3
    result["steady_bytes"] = memory.read()
    result |= {"peak_bytes": memory.peak, "digest": digest(run)}
    if runner not in PEERS:
        result |= {"explain": respool.explain(model).to_dict()["memory"], "text": str(respool.explain(model))}
    if runner == "resident":
        result["link_rate"] = link_rate()
    return result


def main(name: str, small: bool) -> None:
    """Builds the model, then waits for its order. It has no CUDA context until then."""
    output, sys.stdout = sys.stdout, sys.stderr
    model, make_inputs = build(name, small)
    print("ready", file=output, flush=True)
    order = json.loads(input())
    try:
        with torch.no_grad():
            result = measure(model, make_inputs, order)
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    print(json.dumps(result), file=output, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "small")
