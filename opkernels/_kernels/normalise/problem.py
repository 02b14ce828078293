"""The problem views an array as (outer, size, inner). A line runs along the middle axis."""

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
    """The problem is a softmax, a log-softmax or an LRN along `axis`.

    LRN is x (bias + gain Σ x²) ^ power. The sum covers x itself, the `before` elements that precede
    it and the `after` elements that follow it.
    """

    mode: str
    operand: TensorSpec
    axis: int
    before: int = 0
    after: int = 0
    bias: float = 1
    gain: float = 0
    power: float = 0
    result_dtype: DType | None = None  # None is the operand's.

    @classmethod
    def along(cls, mode: str, shape: Shape, dtype: DType, axis: int, **more: Any) -> "Problem":
        return cls(mode, TensorSpec(shape, dtype), axis_of(axis, len(shape)), **more)

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (self.operand,)

    @property
    def dst(self) -> TensorSpec:
        return self.operand._replace(dtype=self.result_dtype or self.operand.dtype)

    @property
    def box(self) -> tuple[int, int, int]:
        shape, axis = self.operand.shape, self.axis
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    @property
    def reach(self) -> tuple[int, int]:
        """Return `before` and `after`, clamped to the length of a line."""
        return min(self.before, self.box[1]), min(self.after, self.box[1])

    def lrn_constants(self) -> np.ndarray:
        return np.array([self.bias, self.gain, self.power], np.float32)


class Normalise(kernel.Kernel):
    """This is the base class of the family. `tile` is the line elements handled at once."""

    family = "normalise"
    dtypes: tuple[DType, ...] = FLOATS

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        if (reason := super().why_unsupported(problem, traits)) or problem.dst.dtype in self.dtypes:
            return reason
        return f"it gives {' or '.join(self.dtypes)}, not {problem.dst.dtype}"
