"""A stand-in for ComfyUI's dynamic VRAM, with one page for each layer. A page that is given back holds NaNs."""

import contextlib
import ctypes
import math
import time


class Space:
    """A model's addresses on the GPU. Pages from the watermark up are given back, once they are not pinned."""

    def __init__(self):
        self.room = self.watermark = math.inf
        self.layers, self.loras, self.pins, self.serials, self.mapped = [], None, [], [], set()

    def prepare(self, layers, loras):
        if not self.layers:
            self.layers, self.pins, self.serials = layers, [0] * len(layers), [0] * len(layers)
        for page, layer in enumerate(layers):
            layer._v, layer.late_loras = (self, page, 1), loras
            if loras is not self.loras:
                layer._v_signature = None
        self.loras, self.watermark = loras, self.room

    def lower(self, watermark):
        self.watermark = watermark
        for page in [page for page in self.mapped if page >= watermark and not self.pins[page]]:
            self.mapped.remove(page)
            self.layers[page]._v_weight.fill_(math.nan)


def vbar_fault(place):
    time.time()  # no more to be repeated than the C library's call
    space, first, count = place
    if first + count > space.watermark:
        return None
    for page in range(first, first + count):
        space.serials[page] += page not in space.mapped
        space.mapped.add(page)
        space.pins[page] += 1
    return (ctypes.c_uint32 * count)(*space.serials[first : first + count])


def vbar_unpin(place):
    space, first, count = place
    for page in range(first, first + count):
        space.pins[page] -= 1
    space.lower(space.watermark)


def vbar_signature_compare(a, b):
    return a is not None and b is not None and a[:] == b[:]


def prefetch(layers, *_):
    for layer in layers:
        signature = vbar_fault(layer._v)
        layer._prefetch = {"signature": signature, "resident": vbar_signature_compare(signature, layer._v_signature)}


class weight_of(contextlib.AbstractContextManager):
    def __init__(self, layer, upload):
        self.layer, self.upload, self.is_pinned = layer, upload, False

    def __enter__(self):
        layer, was_prefetched = self.layer, hasattr(self.layer, "_prefetch")
        if not was_prefetched:
            prefetch([layer])
        state = layer._prefetch
        if not state["resident"]:
            layer._v_weight, layer._v_signature = self.upload().clone(), state["signature"]
        if state["signature"] is not None:
            state["resident"], self.is_pinned = True, not was_prefetched
        if not was_prefetched:
            del layer._prefetch
        return layer._v_weight

    def __exit__(self, *error):
        if self.is_pinned:
            vbar_unpin(self.layer._v)
