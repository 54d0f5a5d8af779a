"""Sampler runs of a small Flux in a real ComfyUI, with and without the node.

    python -m benchmarks.comfyui /path/to/ComfyUI
    python -m benchmarks.comfyui /path/to/ComfyUI --disable-dynamic-vram
    python -m benchmarks.comfyui /path/to/ComfyUI --cpu --use-pytorch-cross-attention --width 128 --size 128

Run it with ComfyUI's Python. Arguments that it does not know go to ComfyUI. It fails if a latent differs, or if a run
with room does not replay whole.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

TEXT_WIDTH, POOLED_WIDTH, TOKENS = 512, 768, 64


@dataclass(frozen=True)
class Job:
    size: int
    seed: int = 0
    lora: float = 0
    cfg: float = 1
    room: float = 0  # unless 0, the free memory as a share of what ComfyUI wants for a batch of both prompts


@dataclass
class Outcome:
    latent: Any
    call_ms: list[float]
    batches: set[int]


def start_comfyui(folder: Path, arguments: list[str], shown: list[str]) -> None:
    """Sets the process up as ComfyUI's `main.py` would, but for the server. It has to come before torch's import."""
    sys.path.insert(0, str(folder))
    sys.argv[1:] = arguments
    importlib.import_module("comfy.options").enable_args_parsing()
    options = importlib.import_module("comfy.cli_args")
    is_dynamic = hasattr(options, "enables_dynamic_vram") and options.enables_dynamic_vram()
    if is_dynamic:
        control = importlib.import_module("comfy_aimdo.control")
        control.init()
    importlib.import_module("cuda_malloc")
    import comfy.model_patcher

    if is_dynamic:
        if not control.init_devices([(comfy.model_management.get_torch_device().index, 0)]):
            sys.exit("Dynamic VRAM does not start here. Give --disable-dynamic-vram.")
        control.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True
    page = types.SimpleNamespace(send_progress_text=lambda text, node_id: shown.append(text))
    sys.modules["server"] = types.SimpleNamespace(PromptServer=types.SimpleNamespace(instance=page))


def save_flux(path: Path, width: int) -> dict[str, Any]:
    """Of 3 + 6 blocks with random weights. Returns a LoRA for it."""
    import torch
    from comfy.ldm.flux.model import Flux
    from safetensors.torch import save_file

    sizes = dict(in_channels=16, out_channels=16, vec_in_dim=POOLED_WIDTH, context_in_dim=TEXT_WIDTH, patch_size=2)
    blocks = dict(hidden_size=width, num_heads=width // 128, mlp_ratio=4.0, depth=3, depth_single_blocks=6)
    positions = dict(axes_dim=[16, 56, 56], theta=10000, txt_ids_dims=[])
    # Under dynamic VRAM, ComfyUI's own layers have no weights until they are loaded.
    model = Flux(**sizes, **blocks, **positions, qkv_bias=True, guidance_embed=True, operations=torch.nn)
    torch.manual_seed(0)
    weights, lora = {}, {}
    for name, weight in model.named_parameters():
        weights[name] = (torch.randn(weight.shape) * 0.02 + ("_norm." in name)).bfloat16()
        if name.endswith(("qkv.weight", "linear1.weight")):
            stem = "diffusion_model." + name.removesuffix(".weight")
            lora[f"{stem}.lora_up.weight"] = torch.randn(len(weight), 4) * 0.1
            lora[f"{stem}.lora_down.weight"] = torch.randn(4, width) * 0.1
    save_file(weights, path)
    return lora


def fill_gpu(patcher: Any, latent: Any, room: float) -> Any:
    """Returns a tensor that leaves this share of what ComfyUI wants for a batch of two."""
    import torch

    wanted = 1.5 * patcher.model.memory_required([2, *latent.shape[1:]])
    spare = patcher.get_free_memory(patcher.load_device) - room * wanted
    return torch.empty(max(int(spare), 0), dtype=torch.uint8, device=patcher.load_device)


def sample(patcher: Any, job: Job, lora: dict[str, Any], steps: int) -> Outcome:
    import comfy.sample
    import comfy.sd
    import torch

    outcome = Outcome(None, [], set())
    wait = torch.cuda.synchronize if patcher.load_device.type == "cuda" else lambda: None

    def timed(apply_model: Any, given: dict[str, Any]) -> Any:
        wait()
        start = time.perf_counter()
        result = apply_model(given["input"], given["timestep"], **given["c"])
        wait()
        outcome.call_ms.append((time.perf_counter() - start) * 1e3)
        outcome.batches.add(len(result))
        return result

    def filled(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
        _filling = fill_gpu(guider.model_patcher, latent, job.room)
        return executor(guider, *args, **kwargs)

    patcher = comfy.sd.load_lora_for_models(patcher, None, lora, job.lora, 0)[0] if job.lora else patcher.clone()
    patcher.set_model_unet_function_wrapper(timed)
    if job.room:
        patcher.add_wrapper_with_key("sampler_sample", "benchmark", filled)
    torch.manual_seed(job.seed)
    prompts = [[[torch.randn(1, TOKENS, TEXT_WIDTH), {"pooled_output": torch.randn(1, POOLED_WIDTH)}]] for _ in "+-"]
    latent = torch.zeros(1, 16, job.size // 8, job.size // 8)
    noise = torch.randn_like(latent)
    outcome.latent = comfy.sample.sample(
        patcher, noise, steps, job.cfg, "euler", "simple", *prompts, latent, disable_pbar=True, seed=job.seed
    )
    return outcome


def jobs(size: int, has_gpu: bool) -> Iterator[tuple[str, Job]]:
    job = Job(size)
    yield "the first run", job
    for seed in (1, 2, 3):
        yield "another seed", replace(job, seed=seed)
    yield "another size", replace(job, size=size * 3 // 2)
    yield "a LoRA", replace(job, lora=1)
    yield "another strength", replace(job, lora=0.5)
    yield "a negative prompt", replace(job, cfg=3)
    for room in (1.05, 0.95) if has_gpu else ():
        yield f"{room:.0%} of a batch's room", Job(size * 4, cfg=3, room=room)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="of ComfyUI")
    parser.add_argument("--width", type=int, default=768, help="a multiple of 128")
    parser.add_argument("--size", type=int, default=256, help="of the image, in pixels")
    parser.add_argument("--steps", type=int, default=20)
    args, for_comfyui = parser.parse_known_args()
    shown: list[str] = []
    start_comfyui(args.folder, for_comfyui, shown)
    import comfy.sd
    import torch

    from comfyui import RespoolAccelerate

    has_failed = False
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        path = Path(folder, "flux.safetensors")
        lora = save_flux(path, args.width)
        plain, loaded = (comfy.sd.load_diffusion_model(os.fspath(path)) for _ in range(2))
        (fast,) = RespoolAccelerate().accelerate(loaded, "1")
        sample(plain, Job(args.size), lora, 2)  # a process's first call takes another attention back end
        print(f"{'':24}{'ms of all calls':>20}{'ms of the last five':>22}")
        print(f"{'':24}{'without':>12}{'with':>8}{'without':>14}{'with':>8}  batch  bits")
        for name, job in jobs(args.size, plain.load_device.type == "cuda"):
            if job.room:  # the filling is to leave the same room in both runs, so no plans may hold any
                (fast,) = RespoolAccelerate().accelerate(loaded, "1")
            theirs, ours = (sample(patcher, job, lora, args.steps) for patcher in (plain, fast))
            is_same = torch.equal(ours.latent, theirs.latent) and bool(ours.latent.isfinite().all())
            summary = shown[-1].splitlines()[0]
            is_whole = "100% of the ops" in summary and "replayed 0 " not in summary
            has_failed |= not is_same or not (is_whole or job.room)
            print(
                f"{name:24}{sum(theirs.call_ms):12.0f}{sum(ours.call_ms):8.0f}"
                f"{statistics.median(theirs.call_ms[-5:]):14.2f}{statistics.median(ours.call_ms[-5:]):8.2f}"
                f"  {','.join(map(str, sorted(ours.batches))):5}  {'equal' if is_same else 'differ':6}  {summary}"
            )
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
