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

    def operands(self, batch: int, channels: int) -> tuple[TensorSpec, ...]:
        scale = TensorSpec((batch if self.per_image else 1, 1, 1, channels), self.dtype)
        return scale, *[TensorSpec((1, 1, 1, channels), FLOAT32)] * self.shifted

    @np.errstate(all="ignore")
    def apply(self, sources: Sequence[np.ndarray]) -> np.ndarray:
        """Return the convolution's input. This is the reference."""
        x, scale, *shift = (array.astype(float) for array in sources)
        y = activations.evaluate(self.activation, x * scale + sum(shift))
        return y.astype(sources[0].dtype)
