"""A diffusion pipeline with a LoRA, within a memory budget.

The pipeline is small and has random weights, so that it runs anywhere. For a real one, take
`DiffusionPipeline.from_pretrained(name)`, leave it on the CPU, and add `pipe.load_lora_weights(lora)`.
"""

import copy

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from peft import LoraConfig, inject_adapter_in_model

import respool

# On the CPU this is less than the weights. On a GPU, CUDA's libraries alone take more than they do.
device, budget = ("cuda", "500MB") if torch.cuda.is_available() else ("cpu", "40MB")

unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(128, 256),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
).eval()
inject_adapter_in_model(LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False), unet)
pipe = DDIMPipeline(unet.eval(), DDIMScheduler())
pipe.set_progress_bar_config(disable=True)


def draw(pipeline: DDIMPipeline) -> bytes:
    return pipeline(
        num_inference_steps=8, generator=torch.Generator().manual_seed(0), output_type="np"
    ).images.tobytes()


expected = draw(copy.deepcopy(pipe).to(device))

respool.accelerate(pipe, budget=budget, device=device)
image = draw(pipe)

print(respool.explain(pipe))
assert image == expected
