"""How much a Caffe, TensorFlow or Torch7 file may declare. docs/models.md lists these."""

import math
from collections.abc import Iterable
from typing import Any

from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape

MOST_LAYERS, MOST_OUTPUTS, MOST_NESTING, MOST_AXES = 100_000, 1024, 100, 8
MOST_WEIGHTS, MOST_VALUES = 2**29, 2**32  # in a graph, and in one of its tensors
# The host lists the taps of a window for each pixel of a side, so these bound the work of loading.
MOST_SIDE, MOST_WINDOW, MOST_LENGTH = 2**15, 2**10, 2**22
_ON_IMAGES = ("MaxPool", "AveragePool", "MaxUnpool", "ConvTranspose", "Resize")


def limited(what: str, count: int, most: int) -> int:
    if count > most:
        raise ModelError(f"{what} {count:,}, and the limit is {most:,}")
    return count


def counted(layers: int) -> None:
    limited("the number of its layers reaches", layers, MOST_LAYERS)


def window(sizes: Iterable[Any]) -> tuple[int, ...]:
    sizes = tuple(map(int, sizes))
    limited("its window, stride or border is", max(map(abs, sizes), default=0), MOST_WINDOW)
    return sizes


def check_tensor(name: str, shape: Shape) -> None:
    limited(f"the axes of {name} number", len(shape), MOST_AXES)
    limited(f"{name} has shape {shape}, so its values number", math.prod(shape), MOST_VALUES)


def check_input(op: str, shape: Shape) -> None:
    if op in _ON_IMAGES:
        limited("its input has a side of", max(shape[2:], default=0), MOST_SIDE)
    elif op.startswith(("Reduce", "Global", "Pad")):
        limited("its input has an axis of", max(shape, default=0), MOST_LENGTH)
