"""An array seen as (outer, size, inner), whose lines run along the middle axis."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core import kernel
from opkernels._core.dtypes import FLOATS, DType
from opkernels._core.integers import axis_of
from opkernels._core.tensor import Shape, TensorSpec

MODES = ("softmax", "log_softmax", "lrn")


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """LRN is x (bias + gain Σ x²) ^ power, over `before` and `after` neighbours and x itself."""

    mode: str
    operand: TensorSpec
    axis: int
    before: int = 0
    after: int = 0
    bias: float = 1
    gain: float = 0
    power: float = 0

    @classmethod
    def along(cls, mode: str, shape: Shape, dtype: DType, axis: int, **lrn: Any) -> "Problem":
        return cls(mode, TensorSpec(shape, dtype), axis_of(axis, len(shape)), **lrn)

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (self.operand,)

    @property
    def dst(self) -> TensorSpec:
        return self.operand

    @property
    def box(self) -> tuple[int, int, int]:
        shape, axis = self.operand.shape, self.axis
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    @property
    def reach(self) -> tuple[int, int]:
        """`before` and `after`, as far as a line goes."""
        return min(self.before, self.box[1]), min(self.after, self.box[1])

    def numbers(self) -> np.ndarray:
        return np.array([self.bias, self.gain, self.power], np.float32)


class Normalise(kernel.Kernel):
    """The base of the family's kernels. A `tile` is the elements of a line that go together."""

    family = "normalise"
    dtypes: tuple[DType, ...] = FLOATS
