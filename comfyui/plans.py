"""Keeps a model's plans from one sampler run to the next, for as long as they can be of use."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import respool

from .dynamic_vram import background


class Plans:
    """respool's guards keep results right whatever ComfyUI does to a model. This class is about memory and time.

    ComfyUI counts on getting memory back when it moves weights, and tells nobody when it moves only some. So the plans,
    whose graphs hold memory, go at the moment at which any weight's memory does.
    """

    def __init__(self) -> None:
        self._acceleration: respool.Acceleration | None = None
        self._subjects: list[weakref.ref[object]] = []  # the model's owner, the model, and its weights' storages
        self._only_for: weakref.ref[object] | None = None

    @contextlib.contextmanager
    def use(self, patcher: Any) -> Iterator[None]:
        """Accelerates the model for one run of `patcher`, which is one of the clones that share it."""
        model = patcher.model.diffusion_model
        subjects = [patcher.model, model, *(weight.untyped_storage() for weight in model.parameters())]
        if self._acceleration is None or not self._suit(subjects, patcher):
            self._acceleration = respool.Acceleration(model, background=background())
            self._watch(subjects)
        del subjects  # weights may move during the run
        with self._acceleration:
            try:
                yield
            finally:
                # The cooldown that one clone's patches have caused is not to hold up another clone.
                regions = respool.explain(model).to_dict()["regions"]
                self._only_for = weakref.ref(patcher) if any(region["reason"] for region in regions) else None

    def _suit(self, subjects: list[object], patcher: object) -> bool:
        are_same = [id(subject()) for subject in self._subjects] == [id(subject) for subject in subjects]
        return are_same and (self._only_for is None or self._only_for() is patcher)

    def _watch(self, subjects: list[object]) -> None:
        own = weakref.ref(self)  # a cycle would keep the model until the next collection

        def drop(_: object) -> None:
            if (plans := own()) is not None:
                plans._acceleration = None

        self._subjects = [weakref.ref(subject, drop) for subject in subjects]
