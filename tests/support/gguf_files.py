"""Writes GGUF files with the official package."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType


def random_blocks(kind, *shape):
    """Any bytes, for values of that shape."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(kind).integers(256, size=(*shape[:-1], shape[-1] // values * size), dtype=np.uint8)


def save_gguf(path, tensors, architecture="test", alignment=None, shapes=None):
    """A tensor is an array, or a type with its bytes. `shapes` are noted as ComfyUI-GGUF notes them."""
    writer = gguf.GGUFWriter(path, architecture)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_array("tokens", ["a", "bc"])
    writer.add_array("nested", [[1, 2], [3]])
    for name, shape in (shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
    for name, tensor in tensors.items():
        kind, array = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
