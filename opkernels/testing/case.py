"""This module describes one call to check, and its outcome."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  # This teaches NumPy the name "bfloat16", which a case may use.
import numpy as np

from opkernels._core.kernel import Kernel, Problem
from opkernels._core.tensor import TensorSpec
from opkernels._runtime.registry import problem_of


@dataclass(frozen=True)
class Case:
    """A case applies an operator's `param` to a source of `shape` and `dtype`.

    `shape` may also be a tuple of planes' shapes, and `dtype` then one of their dtypes. The data
    is random, from `seed`. `extras` names the optional operands that are given. With `nonfinite`, a
    few floats are NaN or Inf, and many are zero. `pitch` is the count of padding samples after each
    row of an image. If an array takes a pixel stride, at least that many follow each of its
    pixels.

    >>> from opkernels import conv2d
    >>> Case(conv2d.Param(np.ones((5, 3, 3, 3))), (1, 3, 9, 9), "float32", seed=1).shape
    (1, 3, 9, 9)
    """

    param: Any
    shape: tuple[Any, ...]
    dtype: Any
    seed: int = 0
    extras: tuple[str, ...] = ()
    nonfinite: bool = False
    pitch: int = 0

    @property
    def problem(self) -> Problem:
        return problem_of(self.param, self.shape, self.dtype)

    def sources(self) -> list[np.ndarray]:
        return [self.random(operand, i) for i, operand in enumerate(self.problem.sources)]

    def extra(self, name: str, stream: int) -> np.ndarray:
        return self.random(self.problem.extras[name], stream)

    def random(self, operand: TensorSpec, stream: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, stream])
        if operand.dtype.kind == "b":
            return np.asarray(rng.random(operand.shape) < 0.5)
        if operand.dtype.kind == "i":  # Small ones give ties, and divisors of 0 and −1.
            shifts = rng.choice([0, 30, 60], operand.shape)
            return np.array(rng.integers(-(2**62), 2**62, operand.shape) >> shifts).astype(
                operand.dtype
            )
        if operand.dtype.kind == "u":
            return rng.integers(
                0, np.iinfo(operand.dtype).max, operand.shape, operand.dtype.numpy, True
            )
        data = np.array(rng.standard_normal(operand.shape, np.float32), operand.dtype)
        if self.nonfinite and data.size:
            data[rng.random(data.shape) < 0.3] = 0
            data.flat[rng.integers(0, data.size, 3)] = np.nan, np.inf, -np.inf
        return data


class Run(NamedTuple):
    """A run holds a kernel's inputs and results for one case."""

    kernel: Kernel
    case: Case
    sources: list[np.ndarray]
    extras: dict[str, np.ndarray]
    results: list[np.ndarray]
