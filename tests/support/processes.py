"""Runs a part of a test in a forked child."""

import os
import signal
import traceback
import warnings


def in_child(function, seconds=120):
    """Asserts that the function returns in the child, and within the time."""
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
