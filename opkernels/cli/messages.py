"""This module prints the commands' errors and notes, which go to standard error."""

import sys


def error(cause: object) -> None:
    print(f"opkernels: error: {cause}", file=sys.stderr)


def note(text: str) -> None:
    """Tell the user of something that the command had to guess."""
    print(f"opkernels: note: {text}", file=sys.stderr)
