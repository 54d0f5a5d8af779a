"""Greedy generate() on the zoo's llama: eager, respool and transformers' own compiled decoding, with cold caches.

tokens/s  new tokens over the median time of a whole request, reading the prompt included
warm-up   what set-up and the first two requests take beyond two warm ones; eager's is the start-up of the libraries
tokens    against eager's, over all requests, each with its own prompt
logits    the raw bytes of each request's last step against eager's

The exit status is 1 if respool differs from eager, or does not replay every warm decode step.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import respool
from benchmarks import zoo
from benchmarks.host_bound import positive
from benchmarks.run import cold_environment
from respool._common.measure import Inputs, Snapshot, device_name, snapshot, timed_call
from respool._loader.load import build_if_missing

RUNNERS = ("eager", "respool", "compile")
CACHES = ("static", "default")
WARM_UP_REQUESTS = 2  # compiled decoding records its CUDA graph anew for the second
LAYOUT = "{:<9}{:<9}{:>10}{:>11}  {:<8}{:<8}{}"


class Runner:
    """One way to generate, and what its requests took and gave."""

    def __init__(self, name: str, model: Any, cache: str, tokens: int) -> None:
        self.name, self.model, self.cache, self.new_tokens = name, model, cache, tokens
        self.options: dict[str, Any] = dict(disable_compile=name == "eager")
        if cache == "static":
            self.options["cache_implementation"] = "static"
        if name == "compile" and model.device.type == "cpu":
            from transformers import CompileConfig

            self.options["compile_config"] = config = CompileConfig()
            config._compile_all_devices = True  # transformers compiles by itself only on an accelerator
        self.seconds: list[float] = []
        self.tokens: list[list[int]] = []
        self.logits: list[Snapshot] = []
        self.replayed: list[int] = []  # whole calls so far, after each request

        start = time.perf_counter()
        if name == "respool":
            respool.accelerate(model, background=None if cache == "default" else False)
        self.set_up_seconds = time.perf_counter() - start

    def request(self, prompt: Inputs) -> None:
        outputs = []
        self.seconds.append(timed_call(lambda: outputs.append(self._generate(prompt)), {}, self.model.device))
        (output,) = outputs
        if len(output.logits) != self.new_tokens:
            raise RuntimeError(f"{self.name} generated {len(output.logits)} tokens, not {self.new_tokens}")
        self.tokens.append(output.sequences.flatten().tolist())
        self.logits.append(snapshot(output.logits[-1]))
        if self.name == "respool":
            self.replayed.append(respool.explain(self.model).to_dict()["replayed_calls"])

    def _generate(self, prompt: Inputs) -> Any:
        return self.model.generate(
            **prompt,
            max_new_tokens=self.new_tokens,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
            **self.options,
        )

    def report(self, eager: "Runner") -> bool:
        """Prints a row. Returns False if this is respool and it failed."""
        warm = statistics.median(self.seconds[WARM_UP_REQUESTS:])
        warm_up = self.set_up_seconds + sum(self.seconds[:WARM_UP_REQUESTS]) - WARM_UP_REQUESTS * warm
        same = self.tokens == eager.tokens, self.logits == eager.logits
        cells = [self.cache, self.name, f"{self.new_tokens / warm:.1f}", f"{warm_up:.2f}"]
        cells += ["equal" if equal else "differ" for equal in same]
        if self.name != "respool":
            print(LAYOUT.format(*cells, "").rstrip(), flush=True)
            return True

        explanation = respool.explain(self.model)
        whole = self.replayed[-1] - self.replayed[WARM_UP_REQUESTS - 1]
        requests = len(self.seconds) - WARM_UP_REQUESTS
        steps = requests * (self.new_tokens - 1)
        share = explanation.to_dict()["replayed_op_share"]
        replay = f"{whole}/{steps + requests} warm calls whole, {share:.0%} of the last one's ops"
        print(LAYOUT.format(*cells, replay), explanation, sep="\n", flush=True)
        return all(same) and whole >= steps

    def report_repeated(self, prompt: Inputs, repeats: int) -> bool:
        """Makes the last request again and again, so that each length of the cache gets a plan. Prints a row."""
        first = len(self.seconds) - 1
        for _ in range(repeats):
            self.request(prompt)
        warm = statistics.median(self.seconds[-3:])
        same = all(each == self.logits[first] for each in self.logits[first:])
        warm_up = sum(self.seconds) - len(self.seconds) * warm
        cells = [f"{self.new_tokens / warm:.1f}", f"{warm_up:.2f}", "", "equal" if same else "differ"]
        print(LAYOUT.format(self.cache, self.name, *cells, f"after {len(self.seconds) - 3} requests"), flush=True)
        return same


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generate", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--runners", nargs="+", choices=RUNNERS, default=RUNNERS, help="eager always runs, as the reference"
    )
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES, help="compile needs the static one")
    parser.add_argument("--tokens", type=positive, default=128, help="new tokens a request (default: %(default)s)")
    parser.add_argument("--requests", type=positive, default=3, help="timed ones a runner (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=0, help="further requests of respool's, with the default cache")
    parser.add_argument("--small", action="store_true", help="shrink the model so that a CPU runs it")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU, else cpu")
    return parser.parse_args()


def compare(args: argparse.Namespace) -> bool:
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda: torch sees no GPU")
    model, make_inputs = zoo.build("llama", str(device), args.small)
    model.generation_config.eos_token_id = None  # every request runs to its full length
    ids = [make_inputs(seed)["input_ids"] for seed in range(WARM_UP_REQUESTS + args.requests)]
    prompts = [dict(input_ids=each, attention_mask=torch.ones_like(each)) for each in ids]

    size = f"{'small ' if args.small else ''}llama, {ids[0].numel()} + {args.tokens} tokens"
    print(f"{size} ({device_name(device)}; torch {torch.__version__})\n")
    print(LAYOUT.format("cache", "runner", "tokens/s", "warm-up s", "tokens", "logits", "replay"), flush=True)
    passed, eager = True, {}
    for cache in args.caches:
        eager[cache] = Runner("eager", model, cache, args.tokens)
        runners = [eager[cache]]
        if "respool" in args.runners:
            runners.append(Runner("respool", copy.deepcopy(model), cache, args.tokens))
        for prompt in prompts:  # alternate, so that a drift in the machine's speed reaches both
            for runner in runners:
                runner.request(prompt)
        for runner in runners:
            passed &= runner.report(eager[cache])
            if runner.name == "respool" and cache == "default" and args.repeats:
                passed &= runner.report_repeated(prompts[-1], args.repeats)
            respool.restore(runner.model)

    if "compile" in args.runners and "static" in args.caches:
        compiled = Runner("compile", model, "static", args.tokens)
        for prompt in prompts:
            compiled.request(prompt)
        compiled.report(eager["static"])
    return passed


def main() -> int:
    args = parse_arguments()
    if "respool" in args.runners:
        build_if_missing()  # a part of installing; loading the engine is a part of warm-up
    with tempfile.TemporaryDirectory(prefix="respool-benchmark-", ignore_cleanup_errors=True) as scratch:
        os.environ.update(cold_environment(Path(scratch)))  # before CUDA starts, when the driver reads its part
        return int(not compare(args))


if __name__ == "__main__":
    sys.exit(main())
