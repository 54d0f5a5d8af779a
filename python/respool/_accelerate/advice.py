"""Chooses, of the engine's advice on a fallback, what its reader is in a position to follow."""

import inspect
import os
import sys
import sysconfig
import warnings
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from torch import nn

# A fallback as the engine describes it: reason, where, first_line (of its region), is_inherited and advice.
Cause = Mapping[str, Any]

# The last holds the code that comes with a checkpoint from the Hub.
_PACKAGE_FOLDERS = ("site-packages", "dist-packages", "transformers_modules")


def library_of(where: str) -> str:
    """The installed package that a file, or a "file:line", belongs to. Empty for the program's own."""
    parts = PurePath(where).parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index] in _PACKAGE_FOLDERS:
            name = parts[index + 1].partition(".py")[0]
            program = getattr(sys.modules.get("__main__"), "__package__", None) or ""
            return "" if name == program.partition(".")[0] else name
    # ComfyUI runs from a checkout, which its users do not edit.
    if any(PurePath(where).is_relative_to(folder) for folder in getattr(sys.modules.get("comfy"), "__path__", ())):
        return "comfy"
    return "Python's library" if where.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen")) else ""


def advice_on(cause: Cause, *, chooses_arguments: bool, has_parts: bool) -> str:
    """`chooses_arguments`: the reader's code makes the call. `has_parts`: it is a module's, and not a function's."""
    advice, library = cause["advice"], library_of(cause["where"])
    # A helper such as tqdm is called by the reader's forward, whereas a library's layer is a part of the model.
    can_edit = not library or not (library_of(cause["first_line"]) or _has_layers(library))
    fitting = [advice["code"] if can_edit else "", advice["arguments"] if chooses_arguments else "", advice["program"]]
    if any(fitting) or can_edit or cause["is_inherited"]:
        ways = list(filter(None, fitting))
        return " ".join(ways[:1] + [f"Or {way[0].lower()}{way[1:]}" for way in ways[1:]])
    rest = "The modules that do not run it can replay." if has_parts else "Accelerate the modules that it calls too."
    return f"That line is in {library}, not in your code. {rest}"


def fallback_message(name: str, reason: str, where: str, advice: str, others: int = 0, around: str = "") -> str:
    subject = f"{name} and {others} like it run" if others else f"{name} runs"
    place = f" ({os.path.basename(where)})" if where else ""
    return " ".join(filter(None, (f"{subject} eager: {reason}{place}.", around, advice)))


def warn_of_gradients(name: str, cause: Cause) -> None:
    """At the innermost line of the program's own."""
    level, frame = 1, inspect.currentframe()
    own_folder = os.path.dirname(os.path.dirname(__file__)) + os.sep
    while frame and (library_of(file := frame.f_code.co_filename) or file.startswith(own_folder)):
        level, frame = level + 1, frame.f_back
    message = fallback_message(name, cause["reason"], "", cause["advice"]["program"])
    warnings.warn(f"respool: {message}", RuntimeWarning, stacklevel=level)


def _has_layers(library: str) -> bool:
    classes = [nn.Module]
    for each in classes:
        classes += type.__subclasses__(each)
    return any(library in str(each.__module__).split(".") for each in classes)
