"""One call to check."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels.runtime.device import Operand
from opkernels.runtime.kernel import Problem


@dataclass(frozen=True)
class Case:
    """An operator's `param` on a source of `shape` (or a tuple of planes' shapes) and `dtype`.

    The data is random, from `seed`. `extras` names the optional operands that are given. With
    `nonfinite`, a few floats are NaN or Inf. `pitch` samples lie between the rows of an image.
    """

    param: Any
    shape: tuple[Any, ...]
    dtype: str
    seed: int = 0
    extras: tuple[str, ...] = ()
    nonfinite: bool = False
    pitch: int = 0

    @property
    def problem(self) -> Problem:
        shapes = self.shape if isinstance(self.shape[0], tuple) else (self.shape,)
        return self.param._problem(shapes, np.dtype(self.dtype))

    def random(self, operand: Operand, stream: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, stream])
        if operand.dtype.kind == "u":
            return rng.integers(0, np.iinfo(operand.dtype).max, operand.shape, operand.dtype, True)
        data = rng.standard_normal(operand.shape, np.float32).astype(operand.dtype)
        if self.nonfinite:
            data.flat[rng.integers(0, data.size, 3)] = np.nan, np.inf, -np.inf
        return data
