"""One decode step of the zoo's llama with a static cache, with its weights in several formats. Prints a Markdown table.

python -m benchmarks.decode [--formats NAME ...] [--rated GB/s] [--small]

A step is the median of whole, synchronised calls. It is timed with ATen's matmuls, and then with the tuner's choice.
The exit status is 1 if any bits differ.
"""

import argparse
import os
import statistics
import sys
from typing import Any

import torch

import respool
from benchmarks import zoo
from benchmarks.formats import FORMATS
from respool._common.measure import WARM_UP_CALLS, device_name, snapshot, timed_call

PLAIN = "bfloat16"
USUAL = ("torchao int8", "GGUF Q8_0", "GGUF Q4_K")
RATED = {"H100 80GB HBM3": 3350, "H200": 4800}  # GB/s
PROMPT, STEPS = 128, 128


def decode(model: Any, ids: torch.Tensor, steps: int) -> tuple[float, list[object]]:
    """The median time of a step in ms, and the bits of the first ones after warm-up."""
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=PROMPT + STEPS)
    model(input_ids=ids, past_key_values=cache)
    results: list[Any] = []

    def step(**inputs: Any) -> None:
        results.append(model(**inputs, past_key_values=cache).logits)

    times = [timed_call(step, {"input_ids": token.clone()}, ids.device) for token in ids.split(1, 1)[:steps]]
    return statistics.median(times) * 1e3, [snapshot(result) for result in results[WARM_UP_CALLS : 3 * WARM_UP_CALLS]]


def measure(name: str, device: str, small: bool, rated: float) -> dict[str, str]:
    model, make_inputs = zoo.build("llama", device, small, torch.bfloat16)
    if name != PLAIN:
        FORMATS[name](model)
    ids = make_inputs(0)["input_ids"]
    eager, expected = decode(model, ids, 3 * WARM_UP_CALLS)
    times, is_same = [], True
    for matmuls in ("aten", ""):
        os.environ["RESPOOL_MATMULS"] = matmuls
        time, bits = decode(respool.accelerate(model, background=False), ids, STEPS)
        summary = respool.explain(model).to_dict()
        respool.restore(model)
        times.append(time)
        is_same &= bits == expected
    rate = sum(weight.nbytes for weight in model.parameters()) / times[1] / 1e6
    return {
        "weights": name,
        "eager ms": f"{eager:.2f}",
        "with ATen's matmuls": f"{times[0]:.3f}",
        "with respool's": f"{times[1]:.3f}",
        "of the rated bandwidth": f"{rate / rated:.0%}" if rated and name == PLAIN else "",
        "replayed": f"{summary['replayed_calls']} of {summary['calls']}",
        "bits": "equal" if is_same else "differ",
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=USUAL, metavar="NAME")
    parser.add_argument("--rated", type=float, metavar="GB/s", help="the GPU's bandwidth; known for H100 and H200")
    parser.add_argument("--small", action="store_true", help="a narrow model, for a CPU")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = device_name(torch.device(arguments.device))
    rated = arguments.rated or next((rate for name, rate in RATED.items() if name in device), 0)
    print(f"{device}, torch {torch.__version__}\n")
    passed = True
    for name in (PLAIN, *arguments.formats):
        with torch.no_grad():
            row = measure(name, arguments.device, arguments.small, rated)
        if name == PLAIN:
            print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        print("|", " | ".join(row.values()), "|", flush=True)
        passed &= row["bits"] == "equal"
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
