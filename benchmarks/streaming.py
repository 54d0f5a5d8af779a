"""Models in less GPU memory than their weights: respool under several budgets, beside other offloaders.

Each row is a forked process, and only one has a CUDA context at a time, so the GPU must be otherwise idle. The model
starts on the CPU. Memory is what the driver reports beyond the bare context: the peak is read every millisecond from
the set-up to the end of the warm-up, and again after the timed calls. Times are medians of whole, synchronised calls.

The floor is the larger of the resident model's time, under respool, and the bytes that a call uploads over the rate of
a copy from pinned memory. That rate varies, so it is the higher of the resident model's process and the row's own.
"smallest" is the minimum that respool's error states. accelerate and mmgp may keep a quarter of the weights, and
FlexTensor chooses for itself. respool then runs with each peer's peak as its budget.
"""

import argparse
import json
import multiprocessing
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch

from benchmarks import streaming_worker, zoo
from benchmarks.streaming_worker import PEERS

Result = dict[str, Any]
THREADS = torch.get_num_threads()
LONGEST_ROW = 180  # seconds


def in_a_fork(workload: zoo.Workload, **order: object) -> Result:
    def work(pipe: Connection) -> None:
        sys.stdout = sys.stderr
        torch.set_num_threads(THREADS)
        try:
            with torch.no_grad():
                pipe.send(streaming_worker.measure(*workload, order))
        except Exception as error:
            traceback.print_exc()
            pipe.send({"error": f"{type(error).__name__}: {error}".splitlines()[0]})

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(LONGEST_ROW) else {"error": f"it took over {LONGEST_ROW} s"}
    except EOFError:
        return {"error": "its process died"}
    finally:
        process.kill()
        process.join()


def row(model: str, name: str, result: Result, resident: Result, budget: int | None = None) -> str:
    if "error" in result:
        return f"| {model} | {name} | did not run: {result['error']} |"
    cells = [model, name, f"{budget / 1e6:.0f}" if budget else "", f"{result['peak_bytes'] / 1e6:.0f}"]
    cells += [f"{result['steady_bytes'] / budget:.0%}" if budget else "", f"{result['ms']:.1f}"]
    if budget:
        memory = result["explain"]
        link_rate = max(resident["link_rate"], result["link_rate"])
        floor = max(resident["ms"], memory["uploaded_bytes"] / link_rate * 1e3)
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
    # Importing diffusers asks for a GPU. That would start the driver, which a fork then cannot use.
    with mock.patch("torch.cuda.is_available", return_value=True):
        workload = streaming_worker.build(model, options.small)
    equal = []

    def report(name: str, result: Result, budget: int | None = None) -> None:
        print(row(model, name, result, resident, budget), flush=True)
        if options.verbose:
            print(json.dumps(result), file=sys.stderr, flush=True)

    def run_within(name: str, budget: int) -> None:
        result = in_a_fork(workload, runner="respool", budget=budget)
        report(name, result, budget)
        equal.append(result.get("digest") == resident["eager_digest"])

    resident = in_a_fork(workload, runner="resident")
    if "error" in resident:
        sys.exit(f"{model}: {resident['error']}")
    weights, rate = resident["weight_bytes"], resident["link_rate"]
    report(f"resident ({weights / 1e9:.2f} GB; link {rate / 1e9:.1f} GB/s; {resident['setting']})", resident)
    for budget in options.budgets:
        if budget == "smallest":
            run_within(budget, in_a_fork(workload, runner="minimum").get("minimum", 1))
        else:
            run_within(budget, int(float(budget[:-1]) / 100 * weights if "%" in budget else float(budget) * 1e9))
    for peer in options.peers:
        result = in_a_fork(workload, runner=peer)
        report(peer, result)
        if "error" not in result:
            run_within("respool in as much", result["peak_bytes"])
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
    print("| model | run | budget MB | peak MB | in use | ms | of floor | uploaded MB | pinned MB | warm-up s | bits |")
    print("|---" * 11 + "|")
    equal = [measure(model, options) for model in options.models]
    return 0 if all(equal) else 1


if __name__ == "__main__":
    sys.exit(main())
