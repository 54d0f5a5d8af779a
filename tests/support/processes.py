"""Runs a part of a test in a forked child."""

import os
import signal
import threading
import time
import traceback
import warnings
from pathlib import Path


def _is_running(task):
    try:
        return (task / "stat").read_text().rpartition(") ")[2].startswith("R")
    except OSError:  # it has ended
        return False


def _wait_for_ending_threads():
    """A thread that has been joined may still hold MKL's lock on its buffers, which a child would never get."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        alive = {str(thread.native_id) for thread in threading.enumerate()}
        if not any(task.name not in alive and _is_running(task) for task in Path("/proc/self/task").iterdir()):
            return
        time.sleep(0.001)


def in_child(function, seconds=120):
    """Asserts that the function returns in the child, and within the time."""
    if threading.active_count() == 1:
        _wait_for_ending_threads()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside other threads
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, "the child hung" if status == -signal.SIGALRM else f"the child ended with {status}"
