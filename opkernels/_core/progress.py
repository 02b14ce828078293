"""This module shows progress on a terminal, so that long work does not seem to hang."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE, TICK = 0.5, 0.1  # the seconds before the line appears, and between its updates
BAR_WIDTH = 24
_began = _ended = 0.0  # the start and end times of the latest series of back-to-back builds


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Show the line once back-to-back builds have taken `PATIENCE`, and erase it at the end."""
    global _began, _ended
    if not _should_show():
        yield
        return
    if time.monotonic() - _ended > PATIENCE:
        _began = time.monotonic()
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(name, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        _ended = time.monotonic()


class Bar:
    """A bar counts the steps of some work, and is erased at the end."""

    def __init__(self, name: str, total: int | None) -> None:
        self._name, self._total, self._done, self._line = name, total, 0, ""

    def __enter__(self) -> "Bar":
        self.advance(0)
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            print(f"\r{' ' * len(self._line)}\r", end="", file=sys.stderr, flush=True)

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        if _should_show():
            self._line = f"opkernels: {self._name} {self._done}"
            if self._total:
                filled = "#" * (BAR_WIDTH * self._done // self._total)
                self._line += f" of {self._total} [{filled:{BAR_WIDTH}}]"
            print(f"\r{self._line}", end="", file=sys.stderr, flush=True)


def _should_show() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("OPKERNELS_PROGRESS") != "0"
    except (AttributeError, ValueError):  # stderr may be None or closed.
        return False


def _tick(name: str, done: threading.Event) -> None:
    line = ""
    with contextlib.suppress(OSError, ValueError):
        while not done.is_set():
            if (seconds := time.monotonic() - _began) > PATIENCE:
                line = f"opkernels: compiling {name:.40} for first use, {seconds:.0f} s"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            done.wait(TICK)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
