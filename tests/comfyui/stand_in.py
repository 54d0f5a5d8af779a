"""A small stand-in for ComfyUI: the names that the node uses, and what ComfyUI does to a model between and in runs."""

import copy
import functools
import importlib.util
import sys
import threading
import types
import uuid
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
SAMPLER, MODEL = "sampler_sample", "diffusion_model"  # kinds of wrapper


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


def wrapped(function, wrappers, kind):
    """Each wrapper is given what comes after it. The first that was added is the outermost."""
    chain = [wrapper for keyed in wrappers.get(kind, {}).values() for wrapper in keyed]
    return functools.reduce(lambda inner, wrapper: functools.partial(wrapper, inner), reversed(chain), function)


class Layer(nn.Linear):
    """A layer that is not loaded applies its LoRAs in each call."""

    late_loras = ()

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        cancel.check()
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


class Patcher:
    """Clones share the module. Loading one puts its LoRAs and its objects there, in place of the last one's."""

    def __init__(self, device="cpu", dtype=torch.float32, dynamic=False):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            denoiser = Denoiser().to(dtype).requires_grad_(False)
        self.model = types.SimpleNamespace(diffusion_model=denoiser, loaded=None, originals=[])
        self.device, self.dynamic, self.parent = device, dynamic, None
        self.cached_patcher_init = functools.partial(Patcher, device, dtype)
        self.loras, self.patches, self.objects, self.wrappers, self.attachments = (), {}, {}, {}, {}

    def is_dynamic(self):
        return self.dynamic

    def clone(self, disable_dynamic=False):
        other = copy.copy(self)
        other.parent = self
        other.patches, other.objects, other.attachments = dict(self.patches), dict(self.objects), dict(self.attachments)
        other.wrappers = {kind: {k: list(v) for k, v in keyed.items()} for kind, keyed in self.wrappers.items()}
        if self.dynamic and disable_dynamic:
            other.model, other.dynamic = self.cached_patcher_init().model, False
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

    def load(self, low_vram):
        wanted = (id(self.loras), dict(self.objects), low_vram)
        if self.model.loaded is not None and self.model.loaded[1] == wanted:
            return
        self.unload()
        for layer in self.layers():
            move(layer, self.device)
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


def sample(patcher, tokens=6, steps=8, seed=0, low_vram=False, negative=False, on_step=lambda steps_done: None):
    """One run. Each conditioning has a fresh id, and each call fresh options."""

    def run(guider, x, contexts):
        ids, sigmas = [uuid.uuid4() for _ in contexts], torch.linspace(1, 0.1, steps, device=x.device)
        on_step(0)
        for step in range(steps):
            for index, context in enumerate(contexts):
                options = dict(wrappers=patcher.clone().wrappers, patches=dict(patcher.patches), uuids=[ids[index]])
                options |= dict(cond_or_uncond=[index], sigmas=sigmas[step].repeat(1), sample_sigmas=sigmas)
                x = x - patcher.model.diffusion_model(x, context, transformer_options=options) / (steps + index)
            on_step(step + 1)
        return x

    patcher.load(low_vram)
    with torch.inference_mode():
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(tokens, WIDTH, generator=generator).to(patcher.device)
        contexts = [torch.randn(WIDTH, generator=generator).to(patcher.device) for _ in range(1 + negative)]
        return wrapped(run, patcher.wrappers, SAMPLER)(types.SimpleNamespace(model_patcher=patcher), noise, contexts)


def load_custom_node(monkeypatch, shown):
    """Imports the folder by its path, as ComfyUI does. What it sends to the page goes into `shown`."""
    server = types.SimpleNamespace(send_progress_text=lambda text, node_id: shown.append((node_id, text)))
    modules = {
        "comfy": {},
        "comfy.patcher_extension": {"WrappersMP": types.SimpleNamespace(SAMPLER_SAMPLE=SAMPLER)},
        "server": {"PromptServer": types.SimpleNamespace(instance=server)},
        "comfy_kitchen": None,
    }
    for name, names in modules.items():
        monkeypatch.setitem(sys.modules, name, names if names is None else types.SimpleNamespace(**names))
    folder = Path(__file__).parents[2] / "comfyui"
    name = f"custom_node_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    package = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, package)
    spec.loader.exec_module(package)
    return package
