"""Buffers with poison round them, so a stray read spoils the result and a stray write shows."""

from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.tensor import Array, TensorSpec

GUARD = 4096  # bytes on either side
POISONS = (0xFF, 0x7E)  # NaN in every float format; then NaN in float16, and huge in the others


class Guarded:
    """An operand on a device, holding `content` or else poison. Rows lie `pitch` samples apart,
    where the operand allows that, and runs of the last axis start `pixel_stride` apart."""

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
        """The contents, once it is sure that nothing changed but what may be `written`."""
        after = self._device.download(self._raw).copy()
        content = self._inner(after).copy()
        if written:
            self._inner(after)[...] = self._inner(self._before)
        if (changed := np.flatnonzero(after != self._before)).size:
            raise AssertionError(
                f"{changed.size} stray bytes were written,"
                f" the first at {changed[0] - GUARD} from the start of {name}"
            )
        return content

    def _inner(self, raw: Any) -> np.ndarray:
        return np.ndarray(self._operand.shape, self._operand.dtype.numpy, raw, GUARD, self._strides)
