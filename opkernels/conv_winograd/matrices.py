"""Winograd's matrices, derived in exact arithmetic from their interpolation points.

Along one axis, `outputs` results of a filter `g` on the inputs `d` are `A ((G g) * (B d))`.
"""

import functools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# By the number of inputs. Each is used with both signs, beside infinity and, for an even number,
# zero. They are near the least growth of rounding errors, and short in binary.
POINTS = {
    1: (),
    4: ("1",),
    6: ("5/8", "3/2"),
    7: ("1/2", "1", "2"),
    8: ("1/2", "1", "2"),
    10: ("7/16", "13/16", "5/4", "19/8"),
    12: ("3/8", "11/16", "1", "23/16", "11/4"),
}


class Filter(NamedTuple):
    """F(outputs, taps)"""

    outputs: int
    taps: int

    @property
    def inputs(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def weight_matrix(self) -> np.ndarray:
        """G: the filter's values at the points, over the scale that B leaves out."""
        scales = [
            _value(row, p)
            for row, p in zip(_bases(self.inputs), _points(self.inputs), strict=False)
        ]
        return (_powers(self.inputs, self.taps) / np.array([*scales, 1])[:, None]).astype(float)


@functools.cache
def gain(f: Filter) -> float:
    """How many times a rounding error of the products grows, on random data."""
    sizes = (f.weight_matrix**2).sum(1) * (input_matrix(f.inputs) ** 2).sum(1)
    spread = (output_matrix(f.inputs, f.outputs) ** 2 * sizes).sum(1)
    return float(np.sqrt(spread.mean() / f.taps))


def input_matrix(inputs: int) -> np.ndarray:
    """B"""
    return np.array(_bases(inputs), float)


def output_matrix(inputs: int, outputs: int) -> np.ndarray:
    """A"""
    return _powers(inputs, outputs).T.astype(float)


def _points(inputs: int) -> list[Fraction]:
    signed = [sign * Fraction(text) for text in POINTS[inputs] for sign in (1, -1)]
    return [Fraction(0)] * (1 - inputs % 2) + signed


def _powers(inputs: int, count: int) -> np.ndarray:
    """What evaluates a polynomial of `count` terms at each point. Infinity takes the last term."""
    finite = [[point**power for power in range(count)] for point in _points(inputs)]
    return np.array([*finite, [0] * (count - 1) + [1]], object)


@functools.cache
def _bases(inputs: int) -> list[list[Fraction]]:
    """For each point, the polynomial with a root at every other finite one."""
    points, bases, zero = _points(inputs), [], Fraction(0)
    for own in (*points, None):
        terms = [Fraction(1)]
        for root in (point for point in points if point != own):
            terms = [a - root * b for a, b in zip([zero, *terms], [*terms, zero], strict=True)]
        bases.append(terms + [zero] * (inputs - len(terms)))
    return bases


def _value(terms: list[Fraction], at: Fraction) -> Fraction:
    return sum((term * at**power for power, term in enumerate(terms)), Fraction(0))
