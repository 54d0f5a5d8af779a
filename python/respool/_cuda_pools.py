"""Private pools of torch's CUDA allocator, which the engine captures its graphs in."""

import functools

import torch


class Pool:
    """Memory that is freed into a pool stays at its address until the pool is deleted."""

    def __init__(self, device: int) -> None:
        self._held = False
        backend = torch.cuda.get_allocator_backend()
        if backend != "native":
            raise RuntimeError(f"the {backend} allocator has no pools for graphs")
        self._device = device
        self._id = torch.cuda.graph_pool_handle()
        self._release = torch._C._cuda_releasePool
        # Each `begin` takes a reference to the pool. This first one is kept.
        self.begin()
        torch._C._cuda_endAllocateToPool(device, self._id)
        self._held = True

    def begin(self) -> None:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._device, self._id)

    def end(self) -> None:
        torch._C._cuda_endAllocateToPool(self._device, self._id)
        self._release(self._device, self._id)

    def __del__(self) -> None:
        if self._held:
            self._release(self._device, self._id)


@functools.cache
def permanent_pool(device: int) -> Pool:
    return Pool(device)


def empty_cache() -> None:
    """Does nothing if CUDA is not in use."""
    torch.cuda.empty_cache()
