"""This is the reference for strided copies: it uses NumPy views and computes in float64."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opkernels._core import chains, quantised, ufuncs
from opkernels._core.device import Device
from opkernels._core.dtypes import as_storage
from opkernels._core.kernel import Kernel, Launch, unpacked
from opkernels._core.tensor import Quantisation, Shape
from opkernels._kernels.strided.copies import (
    SOURCE_DTYPES,
    ByteOp,
    Copy,
    Problem,
    StridedView,
)


def view(array: np.ndarray, sizes: Shape, where: StridedView) -> np.ndarray:
    """Return a strided view as a NumPy array, using `array`'s address and not its strides."""
    bits, size = as_storage(array), array.itemsize
    first = as_strided(bits, (where.start + 1,), (size,))[where.start :]
    return as_strided(first, sizes, [step * size for step in where.steps]).view(array.dtype)


def operands(copy: Copy, sources: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [view(sources[where.array], copy.sizes, where) for where in copy.views[1:]]


def ufunc_values(problem: Problem, copy: Copy, sources: Sequence[np.ndarray]) -> np.ndarray:
    """Return what a copy of a problem with a ufunc writes."""
    given = operands(copy, sources) or [np.asarray(problem.encoded_ufunc(copy)[1])]
    return ufuncs.evaluate(str(problem.ufunc), problem.domain, problem.dst.dtype, *given)


def byte_values(op: ByteOp, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Return what a byte op writes. An int8 result is given as its bits."""
    function, constants, table = op
    if function == "quantise":
        return quantised.quantise(x, Quantisation(constants.x_factor, constants.rounding[0]))
    if function == "dequantise":
        return quantised.dequantise(x, Quantisation(constants.x_factor, constants.x_zero))
    if function == "lookup":
        return quantised.looked_up(table, x)
    return x if function == "copy" else getattr(constants, function)(x, *others)


class Reference(Kernel):
    family, device, name = "strided", "reference", "strided_reference"
    dtypes = SOURCE_DTYPES

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(all="ignore")
        def run(src: Any, dst: Any, workspace: None) -> None:
            for copy in problem.spread():
                if problem.byte_op:
                    values = byte_values(problem.byte_op, *operands(copy, unpacked(src)))
                elif problem.ufunc:
                    values = ufunc_values(problem, copy, unpacked(src))
                else:
                    x, *others = operands(copy, unpacked(src))
                    values = chains.evaluate(copy.chain, x, others)
                target = copy.views[0]
                view(unpacked(dst)[target.array], copy.sizes, target)[...] = values

        return Launch(problem.with_readable_source(lambda *arrays: functools.partial(run, *arrays)))


KERNELS = (Reference(),)
