"""Limit the sizes that a Caffe, TensorFlow or Torch7 file may declare. See docs/models.md."""

import math
from collections.abc import Iterable
from typing import Any

from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape

MAX_LAYERS, MAX_OUTPUTS, MAX_NESTING, MAX_AXES = 100_000, 1024, 100, 8
MAX_WEIGHTS, MAX_VALUES = 2**29, 2**32  # weights per graph, and elements per tensor
# The host builds a table of window taps for each position along an axis, so these limits bound the
# time that loading takes.
MAX_SIDE, MAX_WINDOW, MAX_LENGTH = 2**15, 2**10, 2**22
_ON_IMAGES = ("MaxPool", "AveragePool", "MaxUnpool", "ConvTranspose", "Resize")


def check_limit(what: str, count: int, most: int) -> int:
    """Return `count`, or raise a ModelError that starts with `what` if it exceeds `most`."""
    if count > most:
        raise ModelError(f"{what} {count:,}, and the limit is {most:,}")
    return count


def check_layer_count(layers: int) -> None:
    check_limit("the number of its layers reaches", layers, MAX_LAYERS)


def checked_window(sizes: Iterable[Any]) -> tuple[int, ...]:
    sizes = tuple(map(int, sizes))
    check_limit("its window, stride or border is", max(map(abs, sizes), default=0), MAX_WINDOW)
    return sizes


def check_tensor(name: str, shape: Shape) -> None:
    check_limit(f"the rank of {name} is", len(shape), MAX_AXES)
    check_limit(f"{name} has shape {shape}, so its values number", math.prod(shape), MAX_VALUES)


def check_input(op: str, shape: Shape) -> None:
    if op in _ON_IMAGES:
        check_limit("its input has a side of", max(shape[2:], default=0), MAX_SIDE)
    elif op.startswith(("Reduce", "Global", "Pad")):
        check_limit("its input has an axis of", max(shape, default=0), MAX_LENGTH)
