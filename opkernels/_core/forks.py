"""A lock that a forked child finds free, though a thread of its parent held it."""

import os
import threading
import weakref

_every: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


class ForkSafeLock:
    """For scratch memory and caches, which a holder that vanishes leaves fit for use.

    Write `with it.lock`. Ctrl-C could come in the middle of an `__enter__` written in Python.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _every.add(self)


def _renew() -> None:
    for each in list(_every):
        each.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
