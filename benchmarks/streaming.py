"""Models in less GPU memory than their weights: respool under several budgets, beside other offloaders.

Each row is a forked process, and only one has a CUDA context at a time, so the GPU must be otherwise idle. The model
starts on the CPU. Memory is what the driver reports beyond the bare context: the peak is read every millisecond from
the set-up to the end of the warm-up, and "in use" is the last reading. Times are medians of whole, synchronised calls.

The floor is the larger of the resident model's time, under respool, and the raw bytes of the streamed weights over the
rate of a copy from pinned memory. That rate varies, so each row measures its own, with copies and calls taking turns.
"smallest" is the minimum that respool's error states. accelerate and mmgp may keep a quarter of the weights, and
FlexTensor chooses for itself. respool then runs with each peer's peak as its budget. A peer that stays below respool's
minimum runs again, and may keep half.
"""

import argparse
import functools
import json
import sys
from typing import Any

import torch

from benchmarks import streaming_worker, zoo
from benchmarks.forks import ForkError, in_a_fork
from benchmarks.streaming_worker import PEERS

Result = dict[str, Any]
THREADS = torch.get_num_threads()
PEER_SHARES = (0.25, 0.5)
LONGEST_ROW = 180  # seconds
COLUMNS = (
    "model | run | budget MB | peak MB | in use | ms | link GB/s | of floor | streamed MB | uploaded MB | pinned MB"
    " | warm-up s | then compressing s | bits"
)


def measure_row(workload: zoo.Workload, **order: object) -> Result:
    @torch.no_grad()
    def work() -> Result:
        torch.set_num_threads(THREADS)
        return streaming_worker.measure(*workload, order)

    try:
        return in_a_fork(work, timeout=LONGEST_ROW)
    except ForkError as error:
        return {"error": str(error)}


def row(model: str, name: str, result: Result, resident: Result, budget: int | None = None) -> str:
    if "error" in result:
        return f"| {model} | {name} | did not run: {result['error']} |"
    cells = [model, name, f"{budget / 1e6:.0f}" if budget else "", f"{result['peak_bytes'] / 1e6:.0f}"]
    cells += [f"{result['steady_bytes'] / budget:.0%}" if budget else "", f"{result['ms']:.1f}"]
    if budget:
        memory = result["explain"]
        floor = max(resident["ms"], memory["streamed_bytes"] / result["link_rate"] * 1e3)
        cells += [
            f"{result['link_rate'] / 1e9:.1f}",
            f"{result['ms'] / floor:.2f}x",
            *(f"{memory[f'{k}_bytes'] / 1e6:.0f}" for k in ("streamed", "uploaded", "pinned")),
        ]
    else:
        cells += [""] * 5
    cells += [f"{result['set_up_s'] + sum(result['first_calls_s']):.1f}", f"{result.get('compressing_s', 0):.1f}"]
    cells += ["equal" if result["digest"] == resident["eager_digest"] else "DIFFER"]
    return f"| {' | '.join(cells)} |"


def measure(model: str, options: argparse.Namespace) -> bool:
    """Prints the model's rows. Returns whether respool ran with eager's bits in all of them."""
    with streaming_worker.without_the_driver():
        workload = streaming_worker.build(model, options.small)
    equal = []

    def report(name: str, result: Result, budget: int | None = None) -> None:
        print(row(model, name, result, resident, budget), flush=True)
        if options.verbose:
            print(json.dumps(result), file=sys.stderr, flush=True)

    def run_within(name: str, budget: int) -> None:
        result = measure_row(workload, runner="respool", budget=budget)
        report(name, result, budget)
        equal.append(result.get("digest") == resident["eager_digest"])

    @functools.cache
    def minimum() -> int:
        return measure_row(workload, runner="minimum").get("minimum", 1)

    resident = measure_row(workload, runner="resident")
    if "error" in resident:
        sys.exit(f"{model}: {resident['error']}")
    weights, rate = resident["weight_bytes"], resident["link_rate"]
    report(f"resident ({weights / 1e9:.2f} GB; link {rate / 1e9:.1f} GB/s; {resident['setting']})", resident)
    for budget in options.budgets:
        if budget == "smallest":
            run_within(budget, minimum())
        else:
            run_within(budget, int(float(budget[:-1]) / 100 * weights if "%" in budget else float(budget) * 1e9))
    for peer in options.peers:
        for share in PEER_SHARES:
            result = measure_row(workload, runner=peer, share=share)
            report(peer, result)
            if "error" in result:
                break
            if result["peak_bytes"] >= minimum():
                run_within("respool in as much", result["peak_bytes"])
                break
    return all(equal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["wan", "flux"], help="of the zoo, or wan-14b")
    parser.add_argument(
        "--budgets", nargs="*", default=["75%", "50%", "smallest"], help="shares of the weights, counts of GB, smallest"
    )
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--small", action="store_true", help="shrink the models, to try the benchmark")
    parser.add_argument("--verbose", action="store_true", help="write all that was measured to standard error")
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    print(f"| {COLUMNS} |\n" + "|---" * len(COLUMNS.split("|")) + "|")
    equal = [measure(model, options) for model in options.models]
    return 0 if all(equal) else 1


if __name__ == "__main__":
    sys.exit(main())
