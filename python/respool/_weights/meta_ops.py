"""Meta copies of tensors, and the ops of a constructor that mix meta parameters with real tensors."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from respool._loader.load import load
from respool._model.tensor_slots import dressed_as, is_plain, view_on

_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
# Their results hold no values of their second tensor.
_LAYOUT_ONLY = ("expand_as", "view_as", "reshape_as", "resize_as_", "_has_compatible_shallow_copy_type")


class MetaCopies:
    """Makes meta tensors that share storages as their originals do. It keeps no original alive."""

    def __init__(self) -> None:
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]
        self._storages = weakref.WeakKeyDictionary()
        self._parameters = WeakIdKeyDictionary()

    def has_originals(self) -> bool:
        return bool(self._storages)

    def has_storage_of(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def tensor(self, original: Tensor) -> Tensor:
        storage = original.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
        return view_on(self._storages[storage], original)

    def parameter(self, original: nn.Parameter) -> Tensor:
        if original not in self._parameters:
            self._parameters[original] = dressed_as(original, self.tensor(original))
        return self.known_or_new(original)

    def known_or_new(self, original: Tensor) -> Tensor:
        found: Tensor | None = self._parameters.get(original)
        return self.tensor(original) if found is None else found


class MixedOps(TorchFunctionMode):
    """An op on meta and real tensors runs on meta ones alone, as it would under `torch.device("meta")`.

    Left to torch, some of these ops raise, and others return real tensors that hold junk.
    """

    def __init__(self, copies: MetaCopies) -> None:
        self._copies = copies
        # Real ones that were written from meta tensors, so that their values are unknown.
        self._overwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_overwritten(self, tensor: Tensor) -> bool:
        return bool(self._overwritten) and is_plain(tensor) and tensor.untyped_storage() in self._overwritten

    def refuse_lost_writes(self) -> None:
        if self._overwritten:
            raise RuntimeError(
                "respool.meta_init: values from the meta device were written into a tensor that is held outside the "
                "modules built here, and it has not changed. Build the model as usual and free it with respool.to_meta."
            )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        groups = (value if isinstance(value, list | tuple) else (value,) for value in (*args, *kwargs.values()))
        tensors = [value for group in groups for value in group if isinstance(value, Tensor)]
        if (len(tensors) < 2 and not self._overwritten) or not all(map(is_plain, tensors)):
            return func(*args, **kwargs)
        if func == _SET_DATA:
            return self._set_data(*args)
        if all(tensor.is_meta for tensor in tensors) or getattr(func, "__name__", "") in _LAYOUT_ONLY:
            return func(*args, **kwargs)
        if not any(tensor.is_meta or self.is_overwritten(tensor) for tensor in tensors):
            return func(*args, **kwargs)
        try:
            return self._run_on_meta(func, args, kwargs, tensors)
        except (RuntimeError, TypeError):
            if not tensors[0].is_meta:
                raise
        return func(*args, **kwargs)  # it needs the values of a mask or a size

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        if not data.is_meta and (tensor.is_meta or self.is_overwritten(data)):
            data = self._copies.tensor(data)
        if tensor.is_meta or not data.is_meta:
            tensor.data = data
        else:
            load().commit([(tensor, data)], [])

    def _run_on_meta(self, func: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        real = {id(tensor): tensor for tensor in tensors if not tensor.is_meta}
        with torch.inference_mode(False):  # so that they count writes
            copies = {key: _counting_view(self._copies.tensor(tensor)) for key, tensor in real.items()}
        args, kwargs = _pytree.tree_map(lambda value: copies.get(id(value), value), (args, kwargs))
        result = func(*args, **kwargs)
        for key, copy in copies.items():
            if copy._version:
                self._overwritten.add(real[key].untyped_storage())
                result = real[key] if result is copy else result
        return result


def _counting_view(tensor: Tensor) -> Tensor:
    """A view with a version counter of its own, which starts at 0."""
    view = torch.empty(0, dtype=tensor.dtype, device="meta")
    return view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()).data
