"""This module limits the sizes that a model may ask for. See docs/models.md."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels._core.tensor import Shape, TensorSpec

MAX_LAYERS, MAX_OUTPUTS, MAX_NESTING, MAX_AXES = 100_000, 1024, 100, 8
MAX_WEIGHTS, MAX_VALUES = 2**29, 2**32  # weights per graph, and elements per tensor
# The host builds a table of window taps for each position along an axis, so these limits bound the
# time that loading takes.
MAX_SIDE, MAX_WINDOW, MAX_LENGTH = 2**15, 2**10, 2**22
# The host may compute this much for any graph. The bytes hold the weights of a VGG-19, and a unit
# of work is about one addition in NumPy.
MAX_COMPUTED_BYTES, MAX_WORK = 640 << 20, 2**30
WEIGHT_GROWTH, INPUT_GROWTH = 16, 64  # how far the limits rise with the weights and the inputs
_WORK_PER_TAP, _WORK_PER_LAYER = 128, 2**18
_WINDOW_ATTRIBUTES = (
    "kernel_shape", "strides", "dilations", "pads", "output_padding", "blocksize", "size",
)  # fmt: skip


class OutOfMemoryError(ModelError, MemoryError):
    """A model is within the limits, but needs more memory than there is."""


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


def check_windows(attributes: Mapping[str, Any]) -> None:
    """Check the attributes of an ONNX node that describe a window."""
    checked_window(n for key in _WINDOW_ATTRIBUTES for n in np.ravel(attributes.get(key, ())))


class Budget:
    """A budget holds the limits for lowering one graph, and what has been spent of them.

    The limits stop a few bytes from asking for much. So they rise with the weights and the inputs
    that are really there. With `declared`, the inputs are only a file's claim, and count for less.
    """

    def __init__(self, weights: Iterable[np.ndarray] = (), declared: bool = False) -> None:
        self._declared, self._room, self._axes = declared, 0, MAX_AXES
        self._bytes, self._most_bytes = 0, MAX_COMPUTED_BYTES
        self._work, self._most_work = 0, MAX_WORK
        for array in weights:
            self.add_weights(array)

    def add_weights(self, array: np.ndarray) -> None:
        self._grow(WEIGHT_GROWTH * array.nbytes)

    def add_input(self, name: str, spec: TensorSpec) -> None:
        if self._declared:
            self.check_tensor(name, spec.shape)
            self._grow(min(INPUT_GROWTH * spec.nbytes, max(4 * MAX_WEIGHTS - self._most_bytes, 0)))
        else:
            self._grow(INPUT_GROWTH * spec.nbytes)
            self._room += INPUT_GROWTH * math.prod(spec.shape)
            self._axes = max(self._axes, len(spec.shape))

    def _grow(self, size: int) -> None:
        self._most_bytes += size
        self._most_work += size

    def check_tensor(self, name: str, shape: Shape) -> None:
        check_limit(f"the rank of {name} is", len(shape), self._axes)
        values = math.prod(filter(None, shape))  # An empty tensor's other sizes are limited too.
        self._check(f"{name} has shape {shape}, so its values number", values, MAX_VALUES)

    def check_sides(self, what: str, sides: Iterable[int]) -> None:
        self._check(what, max(map(abs, sides), default=0), MAX_SIDE)

    def check_axes(self, sizes: Iterable[int]) -> None:
        self._check("its input has an axis of", max(sizes, default=0), MAX_LENGTH)

    def _check(self, what: str, count: int, most: int) -> None:
        check_limit(what, count, max(most, self._room))

    def check_bytes(self, size: int) -> None:
        what = "it brings the bytes of computed constants to"
        check_limit(what, self._bytes + size, self._most_bytes)

    def spend_bytes(self, size: int) -> None:
        self.check_bytes(size)
        self._bytes += size

    def spend_work(self, work: int) -> None:
        what = "it brings the host's work on constants and windows to"
        self._work = check_limit(what, self._work + work, self._most_work)

    @property
    def spent(self) -> tuple[int, int]:
        """Return the bytes and the work that have been spent."""
        return self._bytes, self._work

    def spend(self, amounts: tuple[int, int]) -> None:
        """Spend bytes and work, or neither if there is not enough of both."""
        if any(amounts):
            self.check_bytes(amounts[0])
            self.spend_work(amounts[1])
            self.spend_bytes(amounts[0])

    def spend_taps(self, taps: int) -> None:
        """Pay for a layer's tables of window taps. Small tables are free."""
        self.spend_work(max(taps * _WORK_PER_TAP - _WORK_PER_LAYER, 0))
