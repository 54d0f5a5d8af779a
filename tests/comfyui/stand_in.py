"""A small stand-in for ComfyUI: the names that the node uses, and what ComfyUI does to a model between and in runs."""

import copy
import functools
import importlib.util
import math
import sys
import threading
import types
import uuid
import weakref
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tests.comfyui import dynamic_vram

WIDTH = 16
BYTES_PER_VALUE = 1000  # of a latent, by the estimate of a call's memory
# The kinds of wrapper.
SAMPLER, BATCH, APPLY, MODEL = "sampler_sample", "calc_cond_batch", "apply_model", "diffusion_model"


class Cancelled(Exception):
    pass


class CancelButton:
    """Every layer looks at it, under a lock."""

    def __init__(self):
        self.lock, self.is_pressed = threading.RLock(), False

    def check(self):
        with self.lock:
            if self.is_pressed:
                self.is_pressed = False
                raise Cancelled


cancel = CancelButton()


class Executor(functools.partial):
    class_obj = None


def wrapped(function, wrappers, kind, owner=None):
    """Each wrapper is given what comes after it. The first that was added is the outermost."""
    for wrapper in reversed([wrapper for keyed in wrappers.get(kind, {}).values() for wrapper in keyed]):
        executor = Executor(function) if owner else function
        if owner:
            executor.class_obj = owner
        function = functools.partial(wrapper, executor)
    return function


class Layer(nn.Linear):
    """A layer that is not loaded applies its LoRAs in each call."""

    late_loras = ()

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        cancel.check()
        if hasattr(self, "_v"):
            with dynamic_vram.weight_of(self, lambda: with_loras(self.weight.to(x), self.late_loras)) as weight:
                return F.linear(x, weight, self.bias.to(x))
        return F.linear(x, with_loras(self.weight.to(x.dtype), self.late_loras), self.bias.to(x.dtype))


def with_loras(weight, loras):
    for strength, factor in loras:
        weight = weight + strength * (factor @ factor.T).to(weight)
    return weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.activation, self.second = Layer(), nn.GELU(), Layer()

    def forward(self, x):
        return x + self.second(self.activation(self.first(F.layer_norm(x, (WIDTH,))))) * 0.5


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, context, transformer_options):
        return wrapped(self.denoise, transformer_options["wrappers"], MODEL)(x, context, transformer_options)

    def denoise(self, x, context, options):
        x = x + context * options["sigmas"]
        for index, block in enumerate(self.blocks):
            options["block_index"] = index
            x = options["patches"][index](block, x, options) if index in options["patches"] else block(x)
        return x


class Owner:
    def __init__(self, denoiser):
        self.diffusion_model, self.loaded, self.originals = denoiser, None, []

    def memory_required(self, shape, cond_shapes=None):
        return BYTES_PER_VALUE * sum(map(math.prod, [shape, *(cond_shapes or {}).get("reference", ())]))


class Patcher:
    """Clones share the module. Loading one puts its LoRAs and its objects there, in place of the last one's."""

    def __init__(self, device="cpu", dtype=torch.float32, dynamic=False):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            denoiser = Denoiser().to(dtype).requires_grad_(False)
        self.model = Owner(denoiser)
        self.load_device, self.space = device, dynamic_vram.Space() if dynamic else None
        self.loras, self.patches, self.objects, self.wrappers, self.attachments = (), {}, {}, {}, {}

    def is_dynamic(self):
        return self.space is not None

    def clone(self):
        other = copy.copy(self)
        other.patches, other.objects, other.attachments = dict(self.patches), dict(self.objects), dict(self.attachments)
        other.wrappers = {kind: {k: list(v) for k, v in keyed.items()} for kind, keyed in self.wrappers.items()}
        return other

    def set_attachments(self, key, attachment):
        self.attachments[key] = attachment

    def get_attachment(self, key):
        return self.attachments.get(key)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {}).setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def layers(self):
        return [module for module in self.model.diffusion_model.modules() if isinstance(module, Layer)]

    def load(self, low_vram=False):
        self.model.current_patcher, self.model.model_lowvram = weakref.proxy(self), low_vram
        if self.space:
            return self.space.prepare(self.layers(), self.loras)
        wanted = (id(self.loras), dict(self.objects), low_vram)
        if self.model.loaded is not None and self.model.loaded[1] == wanted:
            return
        self.unload()
        for layer in self.layers():
            move(layer, self.load_device)
            if low_vram:
                self.replace(layer, "late_loras", self.loras)
            elif self.loras:
                weight = with_loras(layer.weight.float(), self.loras).to(layer.weight.dtype)
                self.replace(layer, "weight", nn.Parameter(weight, requires_grad=False))
        for path, value in self.objects.items():
            owner, _, name = path.rpartition(".")
            self.replace(self.model.diffusion_model.get_submodule(owner), name, value)
        self.model.loaded = (self.loras, wanted)

    def replace(self, owner, name, value):
        self.model.originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def unload(self):
        while self.model.originals:
            setattr(*self.model.originals.pop())
        for layer in self.layers():
            move(layer, "cpu")
        self.model.loaded = None


def move(layer, device):
    """The memory is new also where the device is the same."""
    for weight in layer.parameters():
        weight.data = weight.to(device, copy=True)


def with_lora(patcher, strength):
    other = patcher.clone()
    other.loras = (*patcher.loras, (strength, torch.linspace(-0.3, 0.4, WIDTH * 2).view(WIDTH, 2)))
    return other


def apply_model(patcher, x, context, options):
    def call(x):
        return patcher.model.diffusion_model(x, context, transformer_options=options)

    return wrapped(call, patcher.wrappers, APPLY, patcher.model)(x)


def calc_cond_batch(model, conds, x, options):
    """Gives the mean of the predictions. The prompts share a call if the free memory allows."""
    prompts = [prompt for group in conds for prompt in group or ()]
    shapes = {name: [each["model_conds"][name].size() for each in prompts] for name in prompts[0]["model_conds"]}
    needed = model.memory_required([len(prompts) * len(x), WIDTH], cond_shapes=shapes)
    has_room = needed * 1.5 < sys.modules["comfy.model_management"].get_free_memory(x.device)
    can_share = len({prompt["kind"] for prompt in prompts}) == 1
    results = []
    for batch in [prompts] if has_room and can_share else [[prompt] for prompt in prompts]:
        context = torch.cat([prompt["model_conds"]["context"].expand_as(x) for prompt in batch])
        own = options | dict(uuids=[each["uuid"] for each in batch], cond_or_uncond=[each["index"] for each in batch])
        results += apply_model(model.current_patcher, x.repeat(len(batch), 1), context, own).chunk(len(batch))
    return sum(results) / len(results)


def sample(patcher, tokens=6, steps=8, seed=0, low_vram=False, negative=False, on_step=lambda steps_done: None, **more):
    """One run. Each conditioning has a fresh id, and each call fresh options.

    `negative` may be "batched", for one that can share a call. Further arguments are added to each prompt.
    """

    def run(guider, sigmas, x, contexts):
        conds = [
            [
                dict(
                    model_conds=dict(context=context, **more),
                    uuid=uuid.uuid4(),
                    index=index,
                    kind=negative == "batched" or -index,
                )
            ]
            for index, context in enumerate(contexts)
        ]
        on_step(0)
        for step in range(steps):
            options = dict(wrappers=patcher.clone().wrappers, patches=dict(patcher.patches))
            options |= dict(sigmas=sigmas[step].repeat(1), sample_sigmas=sigmas)
            x = x - wrapped(calc_cond_batch, patcher.wrappers, BATCH)(patcher.model, [*conds, None], x, options) / steps
            on_step(step + 1)
        return x

    patcher.load(low_vram)
    with torch.inference_mode():
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(tokens, WIDTH, generator=generator).to(patcher.load_device)
        contexts = [
            torch.randn(WIDTH, generator=generator).to(patcher.load_device) for _ in range(2 if negative else 1)
        ]
        guider, sigmas = types.SimpleNamespace(model_patcher=patcher), torch.linspace(1, 0, steps + 1).to(noise)
        return wrapped(run, patcher.wrappers, SAMPLER)(guider, sigmas, noise, contexts)


def load_custom_node(monkeypatch, shown):
    """Imports the folder by its path, as ComfyUI does. What it sends to the page goes into `shown`."""
    server = types.SimpleNamespace(send_progress_text=lambda text, node_id: shown.append((node_id, text)))
    namespace = types.SimpleNamespace
    memory = namespace(NUM_STREAMS=0, get_free_memory=lambda device: 1 << 30, extra_reserved_memory=lambda: 0)
    memory.free_memory = lambda memory_required, device, keep_loaded=(): memory.get_free_memory(device)
    ops = namespace(cast_modules_with_vbar=dynamic_vram.prefetch, resolve_cast_module_with_vbar=None)
    kinds = namespace(SAMPLER_SAMPLE=SAMPLER, CALC_COND_BATCH=BATCH, APPLY_MODEL=APPLY)
    modules = {
        "comfy": namespace(model_management=memory, ops=ops),
        "comfy.model_management": memory,
        "comfy.model_prefetch": namespace(PREFETCH_QUEUES=[]),
        "comfy.ops": ops,
        "comfy.patcher_extension": namespace(WrappersMP=kinds),
        "server": namespace(PromptServer=namespace(instance=server)),
        "comfy_aimdo": namespace(model_vbar=dynamic_vram),
        "comfy_kitchen": None,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    folder = Path(__file__).parents[2] / "comfyui"
    name = f"custom_node_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    package = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, package)
    spec.loader.exec_module(package)
    return package
