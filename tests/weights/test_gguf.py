"""GGUF files, with the gguf package as the oracle."""

import struct

import gguf
import numpy as np
import pytest
import torch
from torch import nn

import respool
from tests.support.checkpoints import assert_load_fails, holder
from tests.support.gguf_files import Type, random_blocks, save_gguf
from tests.support.twins import assert_same

pytestmark = pytest.mark.filterwarnings("error:respool", "ignore::RuntimeWarning")

WRITABLE = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"]
UNPACKED = [*WRITABLE[3:], "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
PACKED_ONLY = [kind.name for kind in Type if gguf.GGML_QUANT_SIZES[kind][0] > 1 and kind.name not in UNPACKED]


def quantised(kind, *shape):
    return gguf.quants.quantize(torch.randn(shape).numpy(), kind)


def oracle(blocks, kind):
    return torch.from_numpy(gguf.quants.dequantize(blocks, kind))


def empty(*shape, dtype=torch.float32):
    return holder(weight=torch.empty(shape, dtype=dtype, device="meta"))


def packed_model(blocks, kind):
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    with respool.meta_init():
        model = GGUFLinear(64, len(blocks), compute_dtype=torch.float32)
        model.weight = GGUFParameter(torch.empty(blocks.shape, dtype=torch.uint8), quant_type=kind)
    return model


@pytest.fixture
def blocks():
    return quantised(Type.Q8_0, 4, 64)


@pytest.fixture
def file(tmp_path, blocks):
    return save_gguf(tmp_path / "a.gguf", {"weight": (Type.Q8_0, blocks)})


@pytest.mark.parametrize("name", WRITABLE)
def test_each_type_that_the_package_writes(name, device, tmp_path):
    blocks = quantised(Type[name], 2, 3, 512)
    save_gguf(tmp_path / "a.gguf", {"weight": (Type[name], blocks)})
    model = respool.load_weights(empty(2, 3, 512), tmp_path, device)
    assert_same(model.weight.data.cpu(), oracle(blocks, Type[name]))


@pytest.mark.parametrize("name", UNPACKED)
def test_random_blocks(name, tmp_path):
    blocks = random_blocks(Type[name], 300, 512)
    file = save_gguf(tmp_path / "a.gguf", {"weight": (Type[name], blocks)})
    actual, expected = respool.load_weights(empty(300, 512), file).weight.data, oracle(blocks, Type[name])
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same(actual.masked_fill(actual.isnan(), 0), expected.masked_fill(expected.isnan(), 0))


@pytest.mark.parametrize("name", PACKED_ONLY)
def test_other_types_load_only_packed(name, tmp_path):
    blocks = random_blocks(Type[name], 2, 256)
    file = save_gguf(tmp_path / "a.gguf", {"weight": (Type[name], blocks)})
    assert_load_fails(empty(2, 256), file, f"tensor weight: it is {name}, which respool does not unpack")
    model = respool.load_weights(empty(*blocks.shape, dtype=torch.uint8), file)
    assert_same(model.weight.data, torch.from_numpy(blocks))


def test_a_tensor_of_many_pieces_goes_into_another_dtype_and_layout(device, tmp_path, monkeypatch):
    monkeypatch.setattr("respool._weights.load._RING_BYTES", 1 << 17)
    blocks = quantised(Type.Q5_0, 1001, 352)
    file = save_gguf(tmp_path / "a.gguf", {"weight": (Type.Q5_0, blocks)})
    model = holder(weight=torch.zeros(352, 1001, dtype=torch.bfloat16, device=device).T)
    respool.load_weights(model, file, mmap=True)
    assert model.weight.stride() == (1, 1001)
    assert_same(model.weight.data.cpu().contiguous(), oracle(blocks, Type.Q5_0).bfloat16())


@pytest.mark.parametrize(("alignment", "version"), [(8, 2), (None, 3), (4096, 3)])
def test_alignments_and_versions(alignment, version, tmp_path):
    tensors = {"a": np.arange(3, dtype=np.float16), "b": np.arange(6, dtype=np.int64).reshape(2, 3)}
    file = save_gguf(tmp_path / "a.bin", tensors, alignment=alignment)
    file.write_bytes(b"GGUF" + struct.pack("<I", version) + file.read_bytes()[8:])
    expected = {name: torch.from_numpy(array) for name, array in tensors.items()}
    model = holder(**{name: torch.zeros_like(tensor) for name, tensor in expected.items()})
    assert_same(dict(respool.load_weights(model, file).state_dict()), expected)


def test_a_convolution_that_comfyui_has_folded(tmp_path):
    blocks, name = quantised(Type.Q4_0, 9, 256), "model.diffusion_model.weight"
    file = save_gguf(tmp_path / "a.gguf", {name: (Type.Q4_0, blocks)}, shapes={name: (16, 16, 3, 3)})
    model = respool.load_weights(nn.Conv2d(16, 16, 3, bias=False), file)
    assert_same(model.weight.data, oracle(blocks, Type.Q4_0).view(16, 16, 3, 3))
    model = respool.load_weights(empty(*blocks.shape, dtype=torch.uint8), file)
    assert_same(model.weight.data, torch.from_numpy(blocks))
    save_gguf(file, {"weight": (Type.Q4_0, blocks)}, shapes={"weight": (16, 32, 3, 3)})
    assert_load_fails(model, file, r"tensor weight: it is Q4_0 \[9, 256\], but its comfy.gguf.orig_shape")


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("kind", [Type.Q4_0, Type.BF16])
def test_a_parameter_of_diffusers_stays_packed(kind, mmap, device, tmp_path):
    blocks, x = quantised(kind, 4, 64), torch.randn(2, 64, device=device)
    file = save_gguf(tmp_path / "a.gguf", {"weight": (kind, blocks)})
    model = respool.load_weights(packed_model(blocks, kind), file, device, mmap=mmap)
    assert model.weight.quant_type == kind
    assert_same(model.weight.as_tensor().cpu(), torch.from_numpy(blocks))
    torch.testing.assert_close(model(x).cpu(), x.cpu() @ oracle(blocks, kind).T, atol=0.05, rtol=0)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_parameter_that_is_packed_otherwise(hooked, tmp_path):
    blocks = random_blocks(Type.IQ4_NL, 4, 64)  # which has the size of Q4_0
    file = save_gguf(tmp_path / "a.gguf", {"weight": (Type.IQ4_NL, blocks)})
    for model, message in (
        (packed_model(blocks, Type.Q4_0), "it is IQ4_NL, but the model's weight is Q4_0"),
        (empty(4, 64, dtype=torch.uint8), r"it is IQ4_NL \[4, 64\] in 144 bytes, which do not have the shape"),
    ):
        if hooked:
            model.register_load_state_dict_pre_hook(lambda *_: None)
        assert_load_fails(model, file, "tensor weight: " + message)


def test_blocks_are_no_integers(file):
    assert_load_fails(empty(4, 64, dtype=torch.int8), file, "it is Q8_0, which is not converted to the I8")
    assert_load_fails(empty(64, 4), file, r"its shape is \[4, 64\], but")


@pytest.mark.parametrize("packed", [False, True])
def test_a_load_hook_gets_what_its_parameter_holds(packed, file, blocks):
    expected, seen = torch.from_numpy(blocks) if packed else oracle(blocks, Type.Q8_0), {}
    model = holder(weight=torch.zeros_like(expected))
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.update(state))
    assert_same(respool.load_weights(model, file).weight.data, expected)
    assert_same(seen, {"weight": expected})


def test_blocks_with_a_scale_of_their_own_are_refused(file, blocks):
    save_gguf(file, {"weight": (Type.Q8_0, blocks), "weight_scale": np.ones(1, np.float32)})
    assert_load_fails(empty(4, 64), file, "tensor weight: it is quantised, and .* no place for its weight_scale")


def test_check_meta(file):
    model = holder(weight=torch.empty(4, 64, device="meta"), bias=torch.empty(4, device="meta"))
    assert respool.check_meta(model, file) == [f"parameter bias is on the meta device, and {file} does not hold it"]


def test_llama_cpps_layout_is_refused_whatever_the_names_become(tmp_path, blocks):
    file = save_gguf(tmp_path / "a.gguf", {"blk.0.attn_q.weight": (Type.Q8_0, blocks)}, "llama")
    assert_load_fails(empty(4, 64), file, "tensor blk.0.attn_q.weight: .* llama.cpp", rename=lambda _: "weight")
    save_gguf(file, {"token_embd.weight": (Type.Q8_0, blocks)}, "t5encoder")
    model = respool.load_weights(empty(4, 64), file, rename=lambda _: "weight")
    assert_same(model.weight.data, oracle(blocks, Type.Q8_0))


def test_every_truncation(file):
    data, model = file.read_bytes(), nn.Linear(64, 4, bias=False)
    for size in range(len(data) - 16):  # the rest is padding
        file.write_bytes(data[:size])
        assert_load_fails(model, file, "tensor weight: the file is truncated" if size > 300 else "truncated")


def text(name):
    return struct.pack("<Q", len(name)) + name


def entry(name=b"weight", dims=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def handmade(*entries, metadata=b"", counts=None, version=3, data=128):
    counts = counts or (len(entries), bool(metadata))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + metadata + b"".join(entries)
    return header + bytes(-len(header) % 32 + data)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (handmade(entry(), version=1), "it is GGUF 1, and only 2 and 3"),
        (handmade(entry(), version=3 << 24), "big-endian"),
        (handmade(entry(), counts=(2**63, 0)), "tensors, over the limit of 1000000"),
        (handmade(entry(), counts=(1, 2**63)), "metadata entries, over the limit"),
        (handmade(struct.pack("<Q", 2**62)), "tensor 1 of 1: .* bytes in a name, over the limit of 65535"),
        (handmade(entry(b"\xff")), "tensor 1 of 1: a name is not text in UTF-8"),
        (handmade(entry(dims=(1,) * 9)), "tensor weight: it has 9 dimensions, over the limit of 8"),
        (handmade(entry(dims=(2**63,))), "tensor weight: one of its sizes is negative or too large"),
        (handmade(entry(dims=(2**40, 2**40))), "tensor weight: .* is too large"),
        (handmade(entry(dims=(2**40, 0, 2**40))), "tensor weight: .* is too large"),
        (handmade(entry(dims=(2**40,))), "tensor weight: the file is truncated"),
        (handmade(entry(dims=(16, 2), kind=8)), "tensor weight: the rows of Q8_0 .* whole blocks of 32"),
        (handmade(entry(kind=4)), "tensor weight: its type 4 is unknown"),
        (handmade(entry(offset=2**64 - 32)), "tensor weight: .* as its offset, over the limit"),
        (handmade(entry(offset=4)), "tensor weight: its offset 4 is not a multiple of 32"),
        (handmade(entry(offset=32), data=160), "tensor weight: the 32 bytes before it belong to no tensor"),
        (handmade(entry(), data=160), "tensor weight: the last 32 bytes"),
        (handmade(entry(), entry(b"bias", offset=96), data=224), "tensor bias: its offsets overlap those of weight"),
        (handmade(entry(), entry(offset=128), data=256), "tensor weight: the header lists it twice"),
        (handmade(metadata=text(b"k") + struct.pack("<I", 13)), "metadata k: its type 13 is unknown"),
        (handmade(metadata=text(b"k") + struct.pack("<IQ", 8, 2**64 - 1)), "metadata k: the file is truncated"),
        (handmade(metadata=text(b"k") + struct.pack("<IIQ", 9, 10, 2**61)), "metadata k: the file is truncated"),
        (handmade(metadata=text(b"k") + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 99), "nested more than 8 deep"),
        (handmade(metadata=text(b"general.alignment") + struct.pack("<II", 4, 0)), "must be a power of two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header(contents, message, tmp_path):
    file, model = tmp_path / "a.gguf", holder(weight=torch.ones(32))
    file.write_bytes(contents)
    assert_load_fails(model, file, message)
    file.write_bytes(handmade(entry()))
    assert not respool.load_weights(model, file).weight.any()


def test_a_header_over_the_limit_is_not_walked(tmp_path):
    with open(file := tmp_path / "a.gguf", "wb") as sparse:
        sparse.write(handmade(metadata=text(b"k") + struct.pack("<IIQ", 9, 8, 2**27)))
        sparse.truncate(2**31)
    assert_load_fails(empty(1), file, "metadata k: the header is over the limit of 100000000 bytes")
