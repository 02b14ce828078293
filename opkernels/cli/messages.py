"""This module prints the commands' results. Errors, notes and progress go to standard error."""

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

LOG_INTERVAL = 10  # the seconds between lines of progress, where they cannot replace each other


def error(cause: object) -> None:
    print(f"opkernels: error: {cause}", file=sys.stderr)


def note(text: str) -> None:
    """Tell the user of something that the command had to guess."""
    print(f"opkernels: note: {text}", file=sys.stderr)


def report(
    inputs: Iterable[Generator[Any, None, None]], show: Callable[[Any], None], as_json: bool
) -> int:
    """Print each input's results, or else its error, and return the exit status."""
    results, failed = list[Any](), False
    for each in inputs:
        try:
            with contextlib.closing(each):
                for result in each:
                    (results.append if as_json else show)(result)
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as cause:
            error(cause)
            failed = True
    if as_json:
        print(json.dumps(results, indent=2))
    return int(failed)


class Progress:
    """This counts a video's frames: in place on a terminal, and elsewhere in occasional lines."""

    def __init__(self, name: str, total: int | None) -> None:
        self._name, self._total, self._done, self._width = name, total, 0, 0
        self._began, self._shown = time.monotonic(), -math.inf
        self._wanted = os.environ.get("OPKERNELS_PROGRESS") != "0"
        self._in_place = sys.stderr.isatty()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.erase()
        if self._wanted and not failure:
            print(f"opkernels: {self._name}: {self._done} frames, {self._rate()}", file=sys.stderr)

    def advance(self) -> None:
        self._done += 1
        total = f" of {self._total}" if self._done <= (self._total or 0) else ""
        line = f"frame {self._done}{total}, {self._rate()}"
        if self._wanted and self._in_place:  # The name is left out, since a long line would wrap.
            self._width = len(line := f"opkernels: {line}")
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        elif self._wanted and time.monotonic() - self._shown >= LOG_INTERVAL:
            self._shown = time.monotonic()
            print(f"opkernels: {self._name}: {line}", file=sys.stderr)

    def erase(self) -> None:
        """Clear the terminal's line, so that a result can be printed on it."""
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
            self._width = 0

    def _rate(self) -> str:
        return f"{self._done / max(time.monotonic() - self._began, 1e-3):.1f} frames/s"
