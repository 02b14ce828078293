"""This module has a lock that is free in a forked child, even if a parent thread held it."""

import os
import threading
import weakref

_all_locks: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


class ForkSafeLock:
    """This lock guards state that stays valid if its holder vanishes: scratch memory and caches.

    Use it as `with guard.lock`. The class is not a context manager itself, because Ctrl-C could
    interrupt an `__enter__` written in Python.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _all_locks.add(self)


def _reset_locks() -> None:
    for each in list(_all_locks):
        each.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
