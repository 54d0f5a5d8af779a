"""What respool costs a call: its guards where it replays, and its presence where it cannot.

guards        the median time from the entry of a replayed call to the start of its first op, for the zoo's bert and
              for a UNet with SDXL's tree of modules, narrow layers and a LoRA on every attention projection; then
              the time of any guards that are checked after the launch; "alone" is the whole check back to back, with
              no forward in between to push its data out of the CPU's caches
never replay  small layers, each with a hook that counts its calls, beside the same model without respool; the mean
              includes the attempts that respool still makes now and then

The exit status is 1 if bits differ, if a guarded model does not replay whole, or if any part of the other replays.
"""

import argparse
import copy
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import respool
from benchmarks import zoo
from benchmarks.host_bound import Block, positive
from respool._common.measure import WARM_UP_CALLS, device_name, snapshot, timed_call
from respool._model.entries import entry_of, named_entries

ROTATING_INPUTS = 4
CALLS_TO_GIVE_UP = 50  # for every level of the model that cannot replay


def bert(device: torch.device) -> zoo.Workload:
    return zoo.build("bert", str(device))


def sdxl_with_lora(device: torch.device) -> zoo.Workload:
    from peft import LoraConfig

    torch.manual_seed(0)
    unet = zoo.sdxl_unet(small=True)
    unet.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"], init_lora_weights=False))
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16

    def make_inputs(seed: int) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(device, dtype)

        return dict(
            sample=noise(1, 4, 8, 8),
            timestep=torch.tensor(999.0 - seed, device=device),
            encoder_hidden_states=noise(1, 8, 32),
            added_cond_kwargs=dict(text_embeds=noise(1, 32), time_ids=noise(1, 6)),
            return_dict=False,
        )

    return unet.to(device, dtype).eval(), make_inputs


def measure_guards(build: Callable[[torch.device], zoo.Workload], device: torch.device, calls: int) -> bool:
    model, make_inputs = build(device)
    *rotating, unseen = (make_inputs(seed) for seed in range(ROTATING_INPUTS + 1))
    expected = snapshot(model(**unseen))
    respool.accelerate(model, background=False)
    for index in range(WARM_UP_CALLS + calls):
        timed_call(model, rotating[index % ROTATING_INPUTS], device)
    same_bits = snapshot(model(**unseen)) == expected

    entry = entry_of(model)
    region = entry.describe()
    size = f"{len(list(model.modules()))} modules, {len(model.state_dict())} weights"
    if region["last_replayed"] and region["plans"]:
        alone = statistics.median(timeit.repeat(lambda: entry.would_replay(**unseen), number=1, repeat=200)) * 1e6
        plan = region["plans"][0]
        late = f" and {plan['late_guard_us']:.1f} us while the GPU runs" if plan["speculative_launches"] else ""
        cost = f"guards {plan['guard_us']:.1f} us before the first op{late}, {alone:.1f} us alone"
        region["last_replayed"] = entry.would_replay(**unseen)
    else:
        cost = f"did not replay whole\n{respool.explain(model)}"
    print(f"{build.__name__:<16}{size}; bits {'equal' if same_bits else 'differ'}; {cost}", flush=True)
    respool.restore(model)
    return same_bits and region["last_replayed"]


def count_call(module: Any, args: object) -> None:
    module.calls = str(int(module.calls) + 1)  # a number would replay


def measure_fallback(device: torch.device, calls: int) -> bool:
    torch.manual_seed(0)
    eager = nn.Sequential(*(Block(32) for _ in range(16))).to(device).eval()
    for module in eager.modules():
        module.calls = "0"
        module.register_forward_pre_hook(count_call)
    eager, fast = copy.deepcopy(eager), copy.deepcopy(eager)  # two copies lie alike in memory
    respool.accelerate(fast, background=False)

    inputs = {"input": torch.randn(1, 32, device=device)}
    times: dict[nn.Module, list[float]] = {eager: [], fast: []}
    for index in range(CALLS_TO_GIVE_UP + calls):
        for model in (eager, fast) if index % 2 else (fast, eager):
            times[model].append(timed_call(model, inputs, device))

    same = snapshot(fast(**inputs)) == snapshot(eager(**inputs))
    same &= [module.calls for module in fast.modules()] == [module.calls for module in eager.modules()]
    replays = sum(entry.describe()["replayed_calls"] for _, entry in named_entries(fast))
    size = f"{len(list(fast.modules()))} modules"
    print(f"{'never replay':<16}{size}; bits and counts {'equal' if same else 'differ'}; {replays} replays")
    for average in (statistics.median, statistics.mean):
        eager_ms, fast_ms = (average(times[model][CALLS_TO_GIVE_UP:]) * 1e3 for model in (eager, fast))
        overhead = fast_ms / eager_ms - 1
        print(f"  {average.__name__:<14}eager {eager_ms:.3f} ms, respool {fast_ms:.3f} ms, {overhead:+.1%}")
    return same and replays == 0


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.guards", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--calls", type=positive, default=40, help="of each guarded model (default: %(default)s)")
    parser.add_argument("--fallback-calls", type=positive, default=2000, help="of the other (default: %(default)s)")
    parser.add_argument("--only", choices=["guards", "fallback"], help="default: both parts")
    args = parser.parse_args()
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda: torch sees no GPU")

    print(f"{device_name(device)}; torch {torch.__version__}; Python {sys.version.split()[0]}")
    passed = []
    if args.only != "fallback":
        passed += [measure_guards(build, device, args.calls) for build in (bert, sdxl_with_lora)]
    if args.only != "guards":
        passed.append(measure_fallback(device, args.fallback_calls))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
