"""Models in less GPU memory than their weights: respool under several budgets, beside other offloaders.

Each row is a fresh process, and only one has a CUDA context at a time, so the GPU must be otherwise idle. The model
starts on the CPU. Memory is what the driver reports beyond the bare context: the peak is read every millisecond from
the set-up to the sixth call, and once more after the timed calls. Times are medians of whole, synchronised calls.

The floor is the larger of the resident model's time, under respool, and the bytes that a call uploads over the rate of
a copy from pinned memory. "smallest" is the minimum that respool's error states. Each peer that has a setting for it
may keep a quarter of the weights, and respool then runs with that peer's peak as its budget.
"""

import argparse
import json
import subprocess
import sys
from collections import deque
from typing import Any

PEERS = ("accelerate", "group offload", "mmgp", "FlexTensor")
Result = dict[str, Any]


class Workers:
    """Processes that build the model side by side, a few ahead of their use, and then measure one at a time."""

    def __init__(self, model: str, small: bool, count: int, ahead: int) -> None:
        self.command = [sys.executable, "-m", "benchmarks.streaming_worker", model, "small" if small else "full"]
        self.left, self.ahead = count, ahead
        self.ready: deque[subprocess.Popen[str]] = deque()

    def run(self, **order: object) -> Result:
        if not self.ready:
            for _ in range(max(1, min(self.ahead, self.left))):
                self.ready.append(subprocess.Popen(self.command, stdin=-1, stdout=-1, text=True))
            for process in self.ready:
                assert process.stdout
                process.stdout.readline()
        self.left -= 1
        process = self.ready.popleft()
        lines = [line for line in process.communicate(json.dumps(order))[0].splitlines() if line.startswith("{")]
        return json.loads(lines[-1]) if lines else {"error": f"its process ended with status {process.returncode}"}

    def close(self) -> None:
        for process in self.ready:
            process.kill()


def row(model: str, name: str, result: Result, resident: Result, budget: int | None = None) -> str:
    if "error" in result:
        return f"| {model} | {name} | did not run: {result['error']} |"
    cells = [model, name, f"{budget / 1e6:.0f}" if budget else "", f"{result['peak_bytes'] / 1e6:.0f}"]
    cells += [f"{result['steady_bytes'] / budget:.0%}" if budget else "", f"{result['ms']:.1f}"]
    if budget:
        memory = result["explain"]
        floor = max(resident["ms"], memory["uploaded_bytes"] / resident["link_rate"] * 1e3)
        cells += [
            f"{result['ms'] / floor:.2f}x",
            *(f"{memory[f'{k}_bytes'] / 1e6:.0f}" for k in ("uploaded", "pinned")),
        ]
    else:
        cells += ["", "", ""]
    cells += [f"{result['set_up_s'] + sum(result['first_calls_s']):.1f}"]
    cells += ["equal" if result["digest"] == resident["eager_digest"] else "DIFFER"]
    return f"| {' | '.join(cells)} |"


def measure(model: str, options: argparse.Namespace) -> bool:
    """Prints the model's rows. Returns whether respool ran with eager's bits in all of them."""
    count = 1 + len(options.budgets) + options.budgets.count("smallest") + 2 * len(options.peers)
    workers = Workers(model, options.small, count, options.ahead)
    equal = []

    def report(name: str, result: Result, budget: int | None = None) -> None:
        print(row(model, name, result, resident, budget), flush=True)
        if options.verbose:
            print(json.dumps(result), file=sys.stderr, flush=True)

    def run_within(name: str, budget: int) -> None:
        result = workers.run(runner="respool", budget=budget)
        report(name, result, budget)
        equal.append(result.get("digest") == resident["eager_digest"])

    try:
        resident = workers.run(runner="resident")
        if "error" in resident:
            sys.exit(f"{model}: {resident['error']}")
        weights, rate = resident["weight_bytes"], resident["link_rate"]
        report(f"resident ({weights / 1e9:.2f} GB; link {rate / 1e9:.1f} GB/s; {resident['setting']})", resident)
        for budget in options.budgets:
            if budget == "smallest":
                run_within(budget, workers.run(runner="minimum").get("minimum", 1))
            else:
                run_within(budget, int(float(budget[:-1]) / 100 * weights if "%" in budget else float(budget) * 1e9))
        for peer in options.peers:
            result = workers.run(runner=peer)
            report(peer, result)
            if "error" not in result:
                run_within("respool in as much", result["peak_bytes"])
    finally:
        workers.close()
    return all(equal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["wan", "flux"], help="of the zoo, or wan-14b")
    parser.add_argument(
        "--budgets", nargs="*", default=["75%", "50%", "smallest"], help="shares of the weights, counts of GB, smallest"
    )
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--ahead", type=int, default=2, help="how many processes hold a model at once")
    parser.add_argument("--small", action="store_true", help="shrink the models, to try the benchmark")
    parser.add_argument("--verbose", action="store_true", help="write all that was measured to standard error")
    options = parser.parse_args()
    print("| model | run | budget MB | peak MB | in use | ms | of floor | uploaded MB | pinned MB | warm-up s | bits |")
    print("|---" * 11 + "|")
    return 0 if all([measure(model, options) for model in options.models]) else 1


if __name__ == "__main__":
    sys.exit(main())
