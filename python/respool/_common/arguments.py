"""Checks of what users pass, and how messages name it."""

import reprlib


def name_of(value: object) -> str:
    return (
        f"the class {value.__name__}" if isinstance(value, type) else f"{reprlib.repr(value)} ({type(value).__name__})"
    )


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(value)}")
