"""A Triton driver for machines without a GPU. Kernels are compiled as ever, and run as their twins in PyTorch's ops."""

import contextlib
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

_twins = {}


def on_host(twin):
    """Gives the kernel below a function that does the same to its arguments."""

    def register(kernel):
        _twins[kernel.fn] = twin
        return kernel

    return register


def _launcher(source, metadata):
    return lambda *arguments: _twins[source.fn.fn](*arguments[-len(source.fn.arg_names) :])


@contextlib.contextmanager
def host_driver():
    before = driver._active
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver.set_active(
        SimpleNamespace(
            utils=utils,
            launcher_cls=_launcher,
            get_current_device=lambda: "host",
            get_current_stream=lambda device=None: 0,
            get_current_target=lambda: GPUTarget("cuda", 80, 32),
        )
    )
    try:
        yield
    finally:
        driver.set_active(before)
