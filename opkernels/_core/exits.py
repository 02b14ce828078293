"""This module brings daemon threads to a safe stop before the interpreter ends.

Python lets such a thread run on while libraries are torn down, which crashes a thread that is
inside a compiler, a driver or PyTorch. So a thread that reaches a `checkpoint` stops there for
good, and the exit waits for the threads that are on their way to one.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

# The exit waits this many seconds for a call to end. A CPU kernel is safe to leave running.
CALL_SECONDS = 1
# It waits this long for a compiler or a driver, which are not.
DRIVER_SECONDS = 60
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_DRIVERS = tuple(
    os.path.join(_PACKAGE, "_backends", *parts)
    for parts in (["opencl"], ["cuda"], ["cpu", "compiler"])
)

exiting_thread = 0  # This is the identifier of the thread that ends the process, once it does.
finishers: list[Callable[[], None]] = []  # These run once the other threads have stopped.


def checkpoint() -> None:
    """Never return if another thread is ending the process."""
    if exiting_thread and exiting_thread != threading.get_ident():
        threading.Event().wait()


def wait_while(is_busy: Callable[[], bool], seconds: float = DRIVER_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while is_busy() and time.monotonic() < deadline:
        time.sleep(0.002)


def _is_any_thread_in(paths: str | tuple[str, ...]) -> bool:
    for top in sys._current_frames().values():
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(top)]
        if checkpoint.__code__.co_filename not in files and any(f.startswith(paths) for f in files):
            return True
    return False


class _Last:
    """`atexit` drops its handlers after it has run them all, and that is when this object acts.

    So the program's own handlers can still give work to its threads.
    """

    armed = False

    def arm(self) -> None:
        self.armed = True

    def __del__(self) -> None:
        global exiting_thread
        if self.armed:
            exiting_thread = threading.get_ident()
            wait_while(lambda: _is_any_thread_in(_PACKAGE), CALL_SECONDS)
            wait_while(lambda: _is_any_thread_in(_DRIVERS))
            for finish in finishers:
                finish()


atexit.register(_Last().arm)

# Numba loads this module by way of SciPy, and Python refuses to load it once the main thread has
# ended. Loading it here lets a thread or an `atexit` handler still compile its first kernel then.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401
