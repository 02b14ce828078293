"""A prologue scales, shifts and activates the input of a 1×1 convolution as it is loaded.

It stands for a squeeze-and-excitation gate, or for the batch norm and ReLU that come before the
convolutions of DenseNet and ResNet-V2.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkernels._core import activations
from opkernels._core.activations import Activation
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.tensor import TensorSpec

# Each of these maps 0 to 0, so the channels that pad a tile stay zero.
ACTIVATIONS: tuple[Activation, ...] = (None, "relu", "relu6", "silu", "hard_swish", "gelu", "mish")


class Prologue(NamedTuple):
    """The convolution reads activation(x · scale + shift), rounded to its dtype.

    Its sources are then x, the scale and any shift.
    """

    dtype: DType  # of the scale, which is float32 or that of x; the shift is float32
    per_image: bool  # whether each image has a scale of its own
    shifted: bool
    activation: Activation
    # If so, each output reads the mean of its stride's whole cell, which must lie inside the image.
    # That stands for an average pool after the layer, and leaves fewer pixels to multiply.
    pooled: bool = False

    def operands(self, batch: int, channels: int) -> tuple[TensorSpec, ...]:
        scale = TensorSpec((batch if self.per_image else 1, 1, 1, channels), self.dtype)
        return scale, *[TensorSpec((1, 1, 1, channels), FLOAT32)] * self.shifted

    @np.errstate(all="ignore")
    def apply(self, sources: Sequence[np.ndarray], stride: tuple[int, int]) -> np.ndarray:
        """Return the convolution's input. This is the reference."""
        x, scale, *shift = (array.astype(float) for array in sources)
        y = activations.evaluate(self.activation, x * scale + sum(shift))
        if self.pooled:
            cells = y.reshape(len(y), -1, stride[0], y.shape[2] // stride[1], stride[1], y.shape[3])
            y = np.broadcast_to(cells.mean((2, 4), keepdims=True), cells.shape).reshape(y.shape)
        return y.astype(sources[0].dtype)
