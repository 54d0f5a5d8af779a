"""Views of a model's tensors that are held outside it."""

import gc

import torch
from torch import Tensor

from respool._model.tensor_slots import Role, Slot, by_storage, is_plain


def find(slots: list[Slot]) -> list[Slot]:
    """Sets `is_aliased`. Returns a nameless slot for each view on the meta device, which has no memory to write to."""
    meta = set()
    for storage, group in by_storage(slots).items():
        # Python's object for the storage holds it too.
        if torch._C._storage_Use_Count(storage._cdata) > len({id(slot.tensor) for slot in group}) + 1:
            group[0].is_aliased = True
            if group[0].tensor.is_meta:
                meta.add(storage)
    if not meta:
        return []
    known = {id(slot.tensor) for slot in slots}
    tensors = [found for found in gc.get_objects() if issubclass(type(found), Tensor) and id(found) not in known]
    with torch._C.DisableTorchFunction():
        views = [t for t in tensors if is_plain(t) and torch._C._has_storage(t) and t.untyped_storage() in meta]
    return [Slot("", view, Role.ATTRIBUTE, is_read=False, is_needed=False) for view in views]
