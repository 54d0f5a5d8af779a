"""Whole jobs, from the first call and with empty caches, beside eager and torch.compile. Prints a Markdown table.

python -m benchmarks.jobs [--jobs NAME ...] [--compile] [--small]

Each job has a process of its own. An untimed eager pass comes first, so that neither side pays for what cuDNN and
cuBLAS set up for each new shape; its time is in the table too. The exit status is 1 if any bits differ.
"""

import argparse
import contextlib
import dataclasses
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import respool
from benchmarks import zoo
from respool._common.measure import device_name

Inputs = dict[str, Any]
MOST_COMPARED = 1000  # results of a job, evenly spread


@dataclasses.dataclass
class Job:
    model: torch.nn.Module
    calls: list[Inputs]
    later: int  # the call with which the part after warm-up starts
    loop: Callable[[Any, Inputs], torch.Tensor] | None = None  # makes a call of many of the model's

    def run(self, model: Any, inputs: Inputs) -> torch.Tensor:
        return self.loop(model, inputs) if self.loop else model(**inputs)[0]


def _texts(device: str, small: bool, count: int) -> Job:
    """Padded batches of 1 to 16 texts. Their lengths are log-normal, with a median of 35 and a sigma of 0.6."""
    model, _ = zoo.build("bert", device, small)
    draw = random.Random(0)
    calls = []
    for _ in range(count // 20 if small else count):
        lengths = [min(256, max(2, round(draw.lognormvariate(math.log(35), 0.6)))) for _ in range(draw.randint(1, 16))]
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        calls.append(
            dict(input_ids=(torch.randint(1, 30000, mask.shape) * mask).to(device), attention_mask=mask.to(device))
        )
    return Job(model, calls, len(calls) // 2)


def _noise(model: torch.nn.Module, *shape: int) -> torch.Tensor:
    weight = next(model.parameters())
    return torch.randn(shape, device=weight.device, dtype=weight.dtype)


def _ready(model: torch.nn.Module, device: str) -> torch.nn.Module:
    return torch.nn.Module.to(model, torch.float32 if device == "cpu" else torch.bfloat16).eval()


def _sdxl(device: str, small: bool, sizes: Sequence[tuple[int, int]], steps: int) -> Job:
    with torch.device(device):
        model = _ready(zoo.sdxl_unet(small), device)
    width, pooled, shrink = (32, 32, 64) if small else (2048, 1280, 8)
    calls = [
        dict(
            sample=_noise(model, 2, 4, height // shrink, across // shrink),
            timestep=torch.tensor(999 - step * (1000 // steps), device=device),
            encoder_hidden_states=_noise(model, 2, 77, width),
            added_cond_kwargs=dict(text_embeds=_noise(model, 2, pooled), time_ids=_noise(model, 2, 6)),
            return_dict=False,
        )
        for height, across in sizes
        for step in range(steps)
    ]
    return Job(model, calls, steps)


def _flux(device: str, small: bool, kind: Any = None) -> Job:
    from diffusers import FluxTransformer2DModel

    with torch.device(device):
        model = (kind or FluxTransformer2DModel)(
            num_layers=2, num_single_layers=4, num_attention_heads=2 if small else 24
        )
    model = _ready(model, device)
    image, text = (64, 16) if small else (1024, 512)
    calls = [
        dict(
            hidden_states=_noise(model, 1, image, 64),
            encoder_hidden_states=_noise(model, 1, text, 4096),
            pooled_projections=_noise(model, 1, 768),
            timestep=_noise(model, 1).abs(),
            img_ids=_noise(model, image, 3),
            txt_ids=_noise(model, text, 3) * 0,
            return_dict=False,
        )
        for _ in range(4 * 20)
    ]
    return Job(model, calls, 20)


def _cached_flux(device: str, small: bool, is_tea: bool) -> Job:
    """Sixteen images, of which the last four are warm."""
    from benchmarks import step_caches

    job = _flux(device, small, step_caches.TeaFlux if is_tea else None)
    set_threshold = step_caches.set_tea_threshold if is_tea else step_caches.set_first_block_threshold
    step_caches.skip_half(job.model, set_threshold, job.calls[0])
    return Job(job.model, job.calls[:16], 12, step_caches.denoise)


def _generate(model: Any, inputs: Inputs) -> torch.Tensor:
    return torch.cat(
        model.generate(**inputs, max_new_tokens=48, return_dict_in_generate=True, output_logits=True).logits
    )


def _chat(device: str, small: bool) -> Job:
    """generate() with its default cache, on a model with the shape of Qwen3-0.6B."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    width = 32 if small else 1024
    config = Qwen3Config(
        vocab_size=500 if small else 151936,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=width // 8,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        model = _ready(Qwen3ForCausalLM(config), device)
        prompts = [torch.randint(config.vocab_size, (1, length)) for length in (24, 88, 37, 62, 50, 75)]
    return Job(model, [dict(input_ids=ids, attention_mask=torch.ones_like(ids)) for ids in prompts], 2, _generate)


_SDXL_SIZES = ((1024, 1024), (1152, 896), (832, 1216), (768, 1344))

JOBS: dict[str, Callable[[str, bool], Job]] = {
    "texts": lambda device, small: _texts(device, small, 1000),
    "many_texts": lambda device, small: _texts(device, small, 20000),
    "sdxl": lambda device, small: _sdxl(device, small, _SDXL_SIZES[:1] * 2, 20),
    "sdxl_sizes": lambda device, small: _sdxl(device, small, _SDXL_SIZES, 4),
    "flux": _flux,
    "first_block_cache": lambda device, small: _cached_flux(device, small, False),
    "tea_cache": lambda device, small: _cached_flux(device, small, True),
    "chat": _chat,
}


class Pass:
    """One run through a job. The device is waited for only at the start, at `job.later` and at the end.

    For eager, whose calls cost alike, a `sample` makes only those that are compared, and scales its times.
    """

    def __init__(
        self, model: Callable[..., Any], job: Job, device: str, sizes: Sequence[int], sample: bool = False
    ) -> None:
        every = math.ceil(len(job.calls) / MOST_COMPARED)
        dtype = torch.float32 if job.loop or device == "cpu" else torch.bfloat16
        self.results = torch.empty(sum(sizes[::every]), device=device, dtype=dtype)
        places = iter(self.results.split(list(sizes[::every])))
        times = [_now(device)]
        stride = every if sample else 1
        for index, inputs in list(enumerate(job.calls))[::stride]:
            if index == job.later:
                times.append(_now(device))
            result = job.run(model, inputs)
            if index % every == 0:
                next(places).view(result.shape).copy_(result)
        times.append(_now(device))
        self.seconds = (times[2] - times[0]) * stride
        self.later_seconds = (times[2] - times[1]) * stride

    def has_bits_of(self, other: "Pass") -> bool:
        return torch.equal(self.results.view(torch.uint8), other.results.view(torch.uint8))


def _now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def warm_libraries(job: Job, device: str) -> tuple[list[int], float]:
    """Makes one call at each size. Returns the size of each call's result, and the time that this took."""
    by_shape: dict[object, int] = {}
    sizes = []
    start = _now(device)
    for inputs in job.calls:
        shape = tuple(value.shape for value in inputs.values() if isinstance(value, torch.Tensor))
        if shape not in by_shape:
            by_shape[shape] = job.run(job.model, inputs).numel()
        sizes.append(by_shape[shape])
    return sizes, _now(device) - start


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for variable in ("RESPOOL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(caches, variable)
        yield


@torch.no_grad()
def measure(name: str, device: str, small: bool, with_compile: bool) -> dict[str, str]:
    with empty_caches():
        torch.manual_seed(0)
        job = JOBS[name](device, small)
        sizes, first_pass = warm_libraries(job, device)
        eager = Pass(job.model, job, device, sizes, sample=True)
        ours = Pass(respool.accelerate(job.model), job, device, sizes)
        summary = respool.explain(job.model).to_dict()
        row = {
            "job": name,
            "first pass s": f"{first_pass:.1f}",
            "eager s": f"{eager.seconds:.2f}",
            "respool": f"{eager.seconds / ours.seconds:.2f}x",
            "after warm-up": f"{eager.later_seconds / ours.later_seconds:.2f}x",
            "replayed": f"{summary['replayed_calls']} of {summary['calls']}",
            "bits": "equal" if ours.has_bits_of(eager) else "differ",
        }
        if with_compile and job.loop:
            row |= dict.fromkeys(("torch.compile", "torch.compile, warm"), "")
        elif with_compile:
            varies = len(set(sizes)) > 1
            compiled = torch.compile(respool.restore(job.model), dynamic=True if varies else None)
            for column in ("torch.compile", "torch.compile, warm"):
                row[column] = f"{eager.seconds / Pass(compiled, job, device, sizes).seconds:.2f}x"
        return row


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME")
    parser.add_argument("--compile", action="store_true", help="also run each job twice under torch.compile")
    parser.add_argument("--small", action="store_true", help="narrow models and fewer texts, for a CPU")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    print(f"{device_name(torch.device(arguments.device))}, torch {torch.__version__}\n")
    status = 0
    for index, name in enumerate(arguments.jobs):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            row = worker.submit(measure, name, arguments.device, arguments.small, arguments.compile).result()
        if index == 0:
            print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        print("|", " | ".join(row.values()), "|", flush=True)
        status |= row["bits"] != "equal"
    return status


if __name__ == "__main__":
    sys.exit(main())
