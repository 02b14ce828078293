"""This module pauses Python's garbage collector while many lasting objects are made.

The collector would walk them again and again, which takes a quarter of a warm start.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()  # the blocks that turned the collector off


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pause the collector in a block or a function, unless it is already off."""
    if not gc.isenabled():
        yield
        return
    token = object()
    try:
        _pauses.add(token)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(token)


def _resume_in_child() -> None:
    """The thread that paused the collector does not live on in a forked child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
