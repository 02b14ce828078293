"""This module defines the arithmetic of quantised tensors, which every device follows to the byte.

Kernels see only uint8. An int8 tensor is the uint8 tensor whose bytes and zero point are 128 more.
"""

from typing import Any, NamedTuple

import numpy as np

from opkernels._core.tensor import Quantisation

EVERY_BYTE = np.arange(256, dtype=np.uint8)
FLIP_SIGN = (EVERY_BYTE ^ 128).tobytes()  # This table turns int8 into uint8, and back.


class Rounding(NamedTuple):
    """A rounding makes bytes of floats: to nearest even, plus a zero point, and then clamped."""

    zero_point: int = 0
    least: int = 0
    most: int = 255

    def __call__(self, values: Any) -> np.ndarray:
        """Round the values. NaN gives the least byte."""
        shifted = np.rint(values) + self.zero_point
        return np.fmin(np.fmax(shifted, self.least), self.most).astype(np.uint8)

    def clamped(self, least: int, most: int) -> "Rounding":
        """Return the rounding that also clamps its bytes to this range."""
        low, high = (min(max(end, least), most) for end in (self.least, self.most))
        return Rounding(self.zero_point, low, high)


class Arithmetic(NamedTuple):
    """These are the constants of a sum or a product of two tensors, x and y.

    x is bytes. y is bytes too, or float32 with a zero point of 0. All arithmetic is in float32.
    """

    x_zero: int = 0
    x_factor: float = 1.0
    y_zero: int = 0
    y_factor: float = 1.0
    rounding: Rounding = Rounding()

    @classmethod
    def of_sum(cls, x: Quantisation, y: Quantisation, result: Quantisation) -> "Arithmetic":
        """Return the constants for `add`. A negative scale subtracts its tensor.

        The factors have only 16 bits, so their products with bytes are exact. A device may then
        fuse one with the addition, or not, and get the same sum.
        """
        mantissas, exponents = np.frexp([x.scale / result.scale, y.scale / result.scale])
        first, second = map(single, np.ldexp(np.rint(mantissas * 2**16), exponents - 16))
        return cls(x.zero_point, first, y.zero_point, second, Rounding(result.zero_point))

    @classmethod
    def of_product(cls, x: Quantisation, y: Quantisation, result: Quantisation) -> "Arithmetic":
        factor = single(x.scale * y.scale / result.scale)
        return cls(x.zero_point, factor, y.zero_point, 1.0, Rounding(result.zero_point))

    @np.errstate(all="ignore")
    def add(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.rounding(scaled(x, self.x_zero, self.x_factor) + self.y_term(y))

    @np.errstate(all="ignore")
    def multiply(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        product = scaled(x, self.x_zero, 1) * scaled(y, self.y_zero, 1)
        return self.rounding(product * np.float32(self.x_factor))

    def y_term(self, y: np.ndarray) -> np.ndarray:
        return scaled(y, self.y_zero, self.y_factor)

    @property
    def is_tame(self) -> bool:
        """Return whether the factors are far from float32's limits, which kernels rely on."""
        return all(2.0**-60 < abs(factor) < 2.0**60 for factor in (self.x_factor, self.y_factor))


@np.errstate(over="ignore")
def single(value: Any) -> float:
    return float(np.float32(value))


def scaled(x: Any, zero_point: int, factor: float) -> np.ndarray:
    return (np.asarray(x).astype(np.float32) - np.float32(zero_point)) * np.float32(factor)


@np.errstate(all="ignore")
def quantise(values: Any, to: Quantisation) -> np.ndarray:
    return Rounding(to.zero_point)(np.asarray(values).astype(np.float32) / np.float32(to.scale))


@np.errstate(over="ignore")
def dequantise(levels: Any, of: Quantisation) -> np.ndarray:
    return scaled(levels, of.zero_point, of.scale)


def looked_up(table: bytes, x: np.ndarray) -> np.ndarray:
    return np.frombuffer(table, np.uint8)[x.view(np.uint8)]


def as_clamp(table: bytes) -> tuple[int, int] | None:
    """Return the range to which a table clamps, or None if it does something else."""
    least, most = table[0], table[-1]
    return (least, most) if np.clip(EVERY_BYTE, least, most).tobytes() == table else None
