"""Runs the tests of the C++ library, with files of what Python's named kernels give for the same arguments."""

import os
import subprocess
import sys
import tempfile

import gguf
import torch
from safetensors.torch import save_file

from respool.kernels import _definitions as d

SHAPES = dict(x=(2, 12, 64), other=(2, 12, 64), weight=(64,), bias=(64,), row=(2, 1, 64), rows=(2, 3, 64))
SHAPES |= dict(heads=(2, 12, 4, 16), head_weight=(4, 16), cos=(1, 12, 1, 8), sin=(1, 12, 1, 8), channels=(12,))


def cases(x, other, weight, bias, row, rows, heads, head_weight, cos, sin, channels):
    """As in kernels_test.cpp."""
    return {
        "rms_norm": d.rms_norm(x, weight, 1e-6),
        "layer_norm_modulate": d.layer_norm_modulate(x, row, other, weight, bias, 1e-5, None),
        "layer_norm_modulate wide": d.layer_norm_modulate(x, rows.float(), None, None, None, 1e-6, (4,)),
        "rms_norm_modulate": d.rms_norm_modulate(x, rows, rows, weight, 1e-6, (2, 7, 3)),
        "scale_shift": d.scale_shift(x, weight, bias, None),
        "gated_residual": d.gated_residual(x, other, rows, (4,)),
        "swiglu": d.swiglu(x, other),
        "swiglu packed": d.swiglu(*x.chunk(2, -1)),
        "geglu": d.geglu(x, other, "tanh"),
        "rope": d.rope(heads, cos, sin, True),
        "rope complex": d.rope(heads, torch.complex(cos.float(), sin.float()), None, True),
        "rope full tables": d.rope(heads, torch.cat([cos, sin], -1), torch.cat([sin, cos], -1), False),
        "rms_norm_rope": d.rms_norm_rope(heads, head_weight, cos, sin, False, 1e-6),
        "group_norm_silu": d.group_norm_silu(x, 3, channels, channels, 1e-5),
    }


with tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
            arguments = {key: torch.randn(shape).to(device, dtype) for key, shape in SHAPES.items()}
            save_file(arguments | cases(**arguments), f"{folder}/{device}-{name}.safetensors")
    blocks = gguf.quants.quantize(torch.randn(2, 64).numpy(), kind := gguf.GGMLQuantizationType.Q4_0)
    writer = gguf.GGUFWriter(f"{folder}/packed.gguf", "test")
    writer.add_tensor("net.weight", blocks, raw_dtype=kind)
    writer.add_tensor("expected", gguf.quants.dequantize(blocks, kind))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"RESPOOL_CASES": folder}))
