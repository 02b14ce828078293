"""This module derives Winograd's matrices from their interpolation points, in exact arithmetic.

Along one axis, the `outputs` results of a filter `g` on the inputs `d` are `A ((G g) * (B d))`.
So A and B here are the matrices that are usually written Aᵀ and Bᵀ.
"""

import functools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# These are the interpolation points, keyed by the number of inputs. Each is used with both signs,
# together with infinity and, for an even number of inputs, zero. They nearly minimise the growth of
# rounding errors, and need few binary digits.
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
    """A filter is the 1-D minimal filtering algorithm F(outputs, taps)."""

    outputs: int
    taps: int

    @property
    def inputs(self) -> int:
        return self.outputs + self.taps - 1

    @property
    @functools.cache  # noqa: B019  # There are few filters.
    def weight_matrix(self) -> np.ndarray:
        """Return G, which evaluates the filter at each point and applies the scale that B omits."""
        scales = [
            _value(row, p)
            for row, p in zip(_bases(self.inputs), _points(self.inputs), strict=False)
        ]
        return (_powers(self.inputs, self.taps) / np.array([*scales, 1])[:, None]).astype(float)


@functools.cache
def gain(f: Filter) -> float:
    """Return the factor by which `f` amplifies the products' rounding errors, on random data."""
    sizes = (f.weight_matrix**2).sum(1) * (input_matrix(f.inputs) ** 2).sum(1)
    spread = (output_matrix(f.inputs, f.outputs) ** 2 * sizes).sum(1)
    return float(np.sqrt(spread.mean() / f.taps))


def input_matrix(inputs: int) -> np.ndarray:
    """Return B, the input transform."""
    return np.array(_bases(inputs), float)


def output_matrix(inputs: int, outputs: int) -> np.ndarray:
    """Return A, the output transform."""
    return _powers(inputs, outputs).T.astype(float)


def _points(inputs: int) -> list[Fraction]:
    signed = [sign * Fraction(text) for text in POINTS[inputs] for sign in (1, -1)]
    return [Fraction(0)] * (1 - inputs % 2) + signed


def _powers(inputs: int, count: int) -> np.ndarray:
    """Return the Vandermonde matrix that evaluates a polynomial of `count` terms at each point.

    The row for infinity picks the leading coefficient.
    """
    finite = [[point**power for power in range(count)] for point in _points(inputs)]
    return np.array([*finite, [0] * (count - 1) + [1]], object)


@functools.cache
def _bases(inputs: int) -> list[list[Fraction]]:
    """Return, for each point, the monic polynomial whose roots are all the other finite points."""
    points, bases, zero = _points(inputs), [], Fraction(0)
    for own in (*points, None):
        terms = [Fraction(1)]
        for root in (point for point in points if point != own):
            terms = [a - root * b for a, b in zip([zero, *terms], [*terms, zero], strict=True)]
        bases.append(terms + [zero] * (inputs - len(terms)))
    return bases


def _value(terms: list[Fraction], at: Fraction) -> Fraction:
    return sum((term * at**power for power, term in enumerate(terms)), Fraction(0))
