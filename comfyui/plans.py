"""Keeps a model's plans from one sampler run to the next, for as long as they can be of use."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import comfy.model_management  # type: ignore[import-not-found]

import respool

from .dynamic_vram import background
from .run import NO_ROOM, Run

_all_plans: "weakref.WeakSet[Plans]" = weakref.WeakSet()


@functools.cache
def yield_memory_to_comfyui() -> None:
    """Before it loads any model, ComfyUI makes room by moving others' weights. The plans go first.

    Otherwise it might keep fewer weights than without the node, and it rounds a LoRA otherwise on those that it moves.
    """
    make_room = comfy.model_management.free_memory

    @functools.wraps(make_room)
    def free_memory(memory_required: float, device: Any, *args: Any, **kwargs: Any) -> Any:
        for plans in list(_all_plans):
            plans.make_room(memory_required, device)
        return make_room(memory_required, device, *args, **kwargs)

    comfy.model_management.free_memory = free_memory


class Plans:
    """respool's guards keep results right whatever ComfyUI does to a model. This class is about memory and time.

    ComfyUI counts on getting memory back when it moves weights, and tells nobody when it moves only some. So the plans,
    whose graphs hold memory, go at the moment at which any weight's memory does.
    """

    def __init__(self) -> None:
        self._acceleration: respool.Acceleration | None = None
        self._subjects: list[weakref.ref[object]] = []  # the model's owner, the model, and its weights' storages
        self._only_for: weakref.ref[object] | None = None
        self._device: object = None
        _all_plans.add(self)

    @contextlib.contextmanager
    def use(self, patcher: Any) -> Iterator[None]:
        """Accelerates the model for one run of `patcher`, which is one of the clones that share it."""
        model = patcher.model.diffusion_model
        subjects = [patcher.model, model, *(weight.untyped_storage() for weight in model.parameters())]
        if self._acceleration is None or not self._suit(subjects, patcher):
            self._acceleration = respool.Acceleration(model, background=background())
            self._device = patcher.load_device
            self._watch(subjects)
        del subjects  # weights may move during the run
        with self._acceleration:
            try:
                yield
            finally:
                # The cooldown that one clone's patches have caused is not to hold up another clone.
                regions = respool.explain(model).to_dict()["regions"]
                self._only_for = weakref.ref(patcher) if any(region["reason"] for region in regions) else None

    def drop(self) -> None:
        """A run that uses them keeps them to its end."""
        self._acceleration = None

    def make_room(self, needed: float, device: object) -> None:
        if self._acceleration and device == self._device and comfy.model_management.get_free_memory(device) < needed:
            self.drop()

    def _suit(self, subjects: list[object], patcher: object) -> bool:
        are_same = [id(subject()) for subject in self._subjects] == [id(subject) for subject in subjects]
        return are_same and (self._only_for is None or self._only_for() is patcher)

    def _watch(self, subjects: list[object]) -> None:
        own = weakref.ref(self)  # a cycle would keep the model until the next collection

        def drop(_: object) -> None:
            if (plans := own()) is not None:
                plans.drop()

        self._subjects = [weakref.ref(subject, drop) for subject in subjects]


class StaticRun(Run):
    """A run without dynamic VRAM, whose plans last."""

    def __init__(self, patcher: Any, plans: Plans) -> None:
        super().__init__(patcher)
        self._plans = plans
        # No layer that ComfyUI uploads on its own streams replays, and the others do not repay their warm-up.
        if patcher.model.model_lowvram and comfy.model_management.NUM_STREAMS > 0:
            self.obstacle = NO_ROOM
        else:
            self._warm_up()

    def _drop_plans(self) -> None:
        self.close()
        self._plans.drop()

    def _warm_up(self) -> None:
        self._acceleration.enter_context(self._plans.use(self.patcher))
