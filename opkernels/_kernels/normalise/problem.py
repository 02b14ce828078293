"""An array seen as (outer, size, inner), whose lines run along the middle axis."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core import kernel
from opkernels._core.device import Shape, TensorSpec
from opkernels._core.integers import axis_of

MODES = ("softmax", "log_softmax", "lrn")  # kernels know them by their place here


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
    def along(cls, mode: str, shape: Shape, dtype: np.dtype, axis: int, **lrn: Any) -> "Problem":
        if dtype.name not in ("float32", "float16", "float64"):
            raise TypeError(f"src must have dtype float32 or float16, not {dtype}")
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
        return np.array([self.bias, self.gain, self.power, 0], np.float32)


class Normalise(kernel.Kernel):
    """The base of the family's kernels. A `tile` is the elements of a line that go together."""

    family = "normalise"
    dtypes: tuple[str, ...] = ("float32", "float16")
