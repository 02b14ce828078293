"""These routines apply a Winograd transform matrix along one axis, 16 channels at a time.

The interpolation points come in pairs of opposite sign, so the terms of even powers and the terms
of odd powers are each summed once for both points.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels._backends.cpu.formula import Term, formula
from opkernels._backends.cpu.simd import load_rows, store_rows
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels.conv_winograd import matrices
from opkernels.conv_winograd.cpu.abi import StridedView


def forward(lanes: int, inputs: int) -> Callable[..., None]:
    return _routine(forward_formula(inputs), lanes, inputs)


def forward_formula(inputs: int) -> Any:
    matrix = matrices.input_matrix(inputs)

    def transform(d: list[Term]) -> list[Term]:
        results = {i: _dot(matrix[i], d) for i in _unpaired(inputs)}
        for i in _pairs(inputs):
            # Odd and even terms differ by a factor, which the last multiply-add applies.
            own, other = (slice(inputs % 2, None, 2), slice(1 - inputs % 2, None, 2))
            factor = matrix[i, inputs - 3]
            shared, signed = _dot(matrix[i, own], d[own]), _dot(matrix[i, other] / factor, d[other])
            results[i], results[i + 1] = shared + signed * factor, shared - signed * factor
        return [results[i] for i in range(inputs)]

    return formula(transform)


def inverse(lanes: int, inputs: int, outputs: int) -> Callable[..., None]:
    matrix = matrices.output_matrix(inputs, outputs)

    def transform(m: list[Term]) -> list[Term]:
        columns = [*_unpaired(inputs), *_pairs(inputs)]
        alone = [m[i] for i in _unpaired(inputs)]
        even = alone + [m[i] + m[i + 1] for i in _pairs(inputs)]
        odd = alone + [m[i] - m[i + 1] for i in _pairs(inputs)]
        return [_dot(row[columns], odd if power % 2 else even) for power, row in enumerate(matrix)]

    return _routine(formula(transform), lanes, inputs)


def _pairs(inputs: int) -> range:
    """Return the index of the first point in each pair of opposite points."""
    return range(1 - inputs % 2, inputs - 1, 2)


def _unpaired(inputs: int) -> list[int]:
    return [0] * (1 - inputs % 2) + [inputs - 1]


def _dot(factors: np.ndarray, terms: Sequence[Term]) -> Term:
    """Return the dot product, starting with a factor of ±1 if any, to save a multiplication."""
    order = sorted(np.flatnonzero(factors).tolist(), key=lambda i: abs(factors[i]) != 1)
    return functools.reduce(operator.add, (terms[i] * factors[i] for i in order))


def _routine(transform: Any, lanes: int, inputs: int) -> Callable[..., None]:
    def apply(src: StridedView, dst: StridedView, outer: int, inner: int) -> None:
        for i in range(outer):
            for j in range(inner):
                source = src.data + (i * src.outer + j * src.inner)
                target = dst.data + (i * dst.outer + j * dst.inner)
                for lane in range(0, LINE, lanes):
                    vectors = load_rows(source + lane, src.step, inputs, lanes)
                    store_rows(target + lane, dst.step, transform(vectors))

    return apply
