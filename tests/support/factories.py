"""A call of each of torch's factories, and what is installed while a default device or an audit is."""

import ctypes

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device

COMPRESSED = ([0, 1, 2], [0, 1])
BLOCKS = [[[1.0]], [[2.0]]]

# By the name that an audit gives. `given` holds the device, or nothing.
CALLS = {
    "torch.arange": lambda **given: torch.arange(1, 7, 2, **given),
    "torch.as_tensor": lambda **given: torch.as_tensor([1, 2], **given),
    "torch.asarray": lambda **given: torch.asarray([1.5, 2], **given),
    "torch.bartlett_window": lambda **given: torch.bartlett_window(5, **given),
    "torch.blackman_window": lambda **given: torch.blackman_window(5, **given),
    "torch.empty": lambda **given: torch.empty(2, 3, **given).zero_(),
    "torch.empty_permuted": lambda **given: torch.empty_permuted((2, 3), (1, 0), **given).zero_(),
    "torch.empty_quantized": lambda **given: torch.empty_quantized([0], QUANTIZED, dtype=torch.qint8, **given),
    "torch.empty_strided": lambda **given: torch.empty_strided((2, 3), (1, 2), **given).zero_(),
    "torch.eye": lambda **given: torch.eye(3, **given),
    "torch.fft.fftfreq": lambda **given: torch.fft.fftfreq(6, **given),
    "torch.fft.rfftfreq": lambda **given: torch.fft.rfftfreq(6, **given),
    "torch.full": lambda **given: torch.full((2,), 3, dtype=torch.int16, **given),
    "torch.hamming_window": lambda **given: torch.hamming_window(5, **given),
    "torch.hann_window": lambda **given: torch.hann_window(5, **given),
    "torch.kaiser_window": lambda **given: torch.kaiser_window(5, **given),
    "torch.linspace": lambda **given: torch.linspace(0, 1, steps=5, **given),
    "torch.logspace": lambda **given: torch.logspace(0, 1, 5, **given),
    "torch.ones": lambda **given: torch.ones(2, 3, requires_grad=True, **given),
    "torch.rand": lambda **given: torch.rand(4, **given),
    "torch.randint": lambda **given: torch.randint(9, (4,), **given),
    "torch.randn": lambda **given: torch.randn(4, **given),
    "torch.randperm": lambda **given: torch.randperm(9, **given),
    "torch.range": lambda **given: torch.range(0, 3, **given),
    "torch.scalar_tensor": lambda **given: torch.scalar_tensor(2.5, **given),
    "torch.sparse_bsc_tensor": lambda **given: torch.sparse_bsc_tensor(*COMPRESSED, BLOCKS, (2, 2), **given),
    "torch.sparse_bsr_tensor": lambda **given: torch.sparse_bsr_tensor(*COMPRESSED, BLOCKS, (2, 2), **given),
    "torch.sparse_compressed_tensor": lambda **given: torch.sparse_compressed_tensor(
        *COMPRESSED, [1.0, 2.0], (2, 2), layout=torch.sparse_csr, **given
    ),
    "torch.sparse_coo_tensor": lambda **given: torch.sparse_coo_tensor([[0, 1]], [1.0, 2.0], (2,), **given),
    "torch.sparse_csc_tensor": lambda **given: torch.sparse_csc_tensor(*COMPRESSED, [1.0, 2.0], (2, 2), **given),
    "torch.sparse_csr_tensor": lambda **given: torch.sparse_csr_tensor(*COMPRESSED, [1.0, 2.0], (2, 2), **given),
    "torch.tensor": lambda **given: torch.tensor([[1, 2]], **given),
    "torch.tril_indices": lambda **given: torch.tril_indices(3, 3, **given),
    "torch.triu_indices": lambda **given: torch.triu_indices(3, 3, **given),
    "torch.zeros": lambda **given: torch.zeros(size=(2, 3), **given),
}
QUANTIZED = torch._empty_affine_quantized([0], scale=0.5, zero_point=0, dtype=torch.qint8, device="cpu")


def factory_named(name):
    return getattr(torch.fft if name.startswith("torch.fft.") else torch, name.rpartition(".")[2])


def where():
    """The type of the device that a factory uses now."""
    return torch.empty(0).device.type


def installed():
    """This thread's default as torch sees it, and the memory of some callables that get a trap."""
    functions = (torch.zeros, torch.from_numpy, torch._C._from_dlpack, torch._C._dynamo.eval_frame.set_eval_frame)
    word = ctypes.sizeof(ctypes.c_void_p)
    last_word = type(torch.zeros).__basicsize__ - word  # the vectorcall slot
    return (
        [ctypes.string_at(id(function) + last_word, word) for function in functions],
        [ctypes.string_at(ctypes.c_void_p.from_address(id(f) + 2 * word).value, 3 * word) for f in functions],
        _get_current_function_mode_stack(),
        getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None),
        _device.CURRENT_DEVICE,
    )
