"""Runs a function in a forked process, which has the parent's imports and models but its own CUDA context."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class ForkError(RuntimeError):
    """The function raised, took too long, or ended its process. A traceback has gone to standard error."""


def in_a_fork(function: Callable[..., Any], *arguments: object, timeout: float | None = None) -> Any:
    """The function's result, once its process is gone. What it prints goes to standard error."""

    def work(pipe: Connection) -> None:
        sys.stdout = sys.stderr
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {error}".splitlines()[0]))

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
    process.start()
    theirs.close()
    try:
        result, failure = ours.recv() if ours.poll(timeout) else (None, f"it took over {timeout} s")
    except EOFError:
        result, failure = None, "its process died"
    finally:
        process.kill()
        process.join()
    if failure:
        raise ForkError(failure)
    return result
