"""Guard bands of poison surround each buffer, to expose out-of-bounds reads and writes."""

from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.tensor import Array, TensorSpec

GUARD = 4096  # bytes on either side
# Bytes of 0xFF are NaN in every float format. Bytes of 0x7E are NaN in float16, and otherwise huge.
POISONS = (0xFF, 0x7E)


class Guarded:
    """This is an operand on a device, between guard bands. It holds `content`, or else poison.

    Where the operand allows it, `pitch` samples of padding follow each row. Runs of the last axis
    start `pixel_stride` elements apart.
    """

    def __init__(
        self,
        device: Device,
        operand: TensorSpec,
        poison: int,
        content: np.ndarray | None = None,
        pitch: int = 0,
        pixel_stride: int | None = None,
    ) -> None:
        self._device, self._operand = device, operand
        step, strides = operand.dtype.itemsize, []
        for axis in reversed(range(len(operand.shape))):
            step += pitch * operand.dtype.itemsize * (axis < operand.pitched)
            strides.append(step)
            step *= pixel_stride if pixel_stride and len(strides) == 1 else operand.shape[axis]
        self._strides = tuple(reversed(strides))
        self._before = np.full(step + 2 * GUARD, poison, np.uint8)
        if content is not None:
            self._inner(self._before)[...] = content
        self._raw = device.upload(self._before.copy())
        self.array: Array = device.view(
            self._raw, GUARD, operand.shape, operand.dtype.numpy, self._strides
        )

    def read(self, name: str, written: bool) -> np.ndarray:
        """Return the contents. Fail if any byte changed, other than the contents if `written`."""
        after = self._device.download(self._raw).copy()
        content = self._inner(after).copy()
        if written:
            self._inner(after)[...] = self._inner(self._before)
        if (changed := np.flatnonzero(after != self._before)).size:
            raise AssertionError(
                f"{changed.size} stray bytes were written,"
                f" the first at offset {changed[0] - GUARD} from the start of {name}"
            )
        return content

    def _inner(self, raw: Any) -> np.ndarray:
        return np.ndarray(self._operand.shape, self._operand.dtype.numpy, raw, GUARD, self._strides)
