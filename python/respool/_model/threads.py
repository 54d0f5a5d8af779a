"""Tells the threads that may use a model from those that only watch the program."""

import sys
import threading
import types
from collections.abc import Iterator

from respool._model.reach import is_programs


def is_alone() -> bool:
    """False if another thread may be using a model."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return not any(may_use_a_model(frame) for top in frames.values() for frame in stack_of(top))


def may_use_a_model(frame: types.FrameType) -> bool:
    """The threads of a notebook, a progress bar or a test runner can reach everything, and change only their own."""
    return is_programs(frame.f_code) or package_running(frame) == "torch" or "torch" in frame.f_globals


def package_running(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def stack_of(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
