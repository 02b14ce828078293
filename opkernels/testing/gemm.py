"""This module draws test cases for matrix products, and verifies their results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import matmul
from opkernels._core.compare import assert_within, rounding
from opkernels._core.dtypes import FLOAT16, FLOAT32
from opkernels._core.kernel import Kernel
from opkernels._kernels.conv.accuracy import BOUNDS, FEW_RESULTS, WORST_ELEMENT
from opkernels._kernels.gemm.reference import multiplied
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

_BATCHES = [((), ()), ((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 2), (2, 2))]


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    rows, columns, depth = (draw(near(edge)) for edge in kernel.tile or (4, 4, 4))
    depth = draw(st.sampled_from([depth, depth, depth, 600, 0]))
    shapes, orders = [], []
    matrices = (rows, depth), (depth, columns)
    for batch, matrix in zip(draw(st.sampled_from(_BATCHES)), matrices, strict=True):
        shape = draw(st.sampled_from([(*batch, *matrix)] * 5 + [(depth,)]))
        plain = list(range(len(shape)))
        order = draw(st.just(plain) | st.just(plain[:-2] + plain[:-3:-1]) | st.permutations(plain))
        shapes.append(tuple(shape[order.index(axis)] for axis in plain))
        orders.append(order)
    dtype = draw(st.sampled_from(dtypes))
    param = matmul.Param(
        transpose_a=orders[0], transpose_b=orders[1], scale=draw(st.sampled_from([1, -0.3])),
        precision=draw(st.sampled_from(["exact", "exact", "fast"])),
        dtype=draw(st.sampled_from([None, None, "float32"])),
    )  # fmt: skip
    return Case(param, tuple(shapes), dtype, draw(st.integers(0, 2**16)), (), draw(st.booleans()))


@np.errstate(all="ignore")
def verify(run: Run) -> None:
    """Hold the sums to convolution's bounds for float32, whatever the dtype they are rounded to."""
    p: Any = run.case.problem
    bound = BOUNDS[FLOAT16 if p.precision == "fast" and p.a.dtype == FLOAT32 else FLOAT32][0]
    (result,), exact = run.results, multiplied(p, run.sources)
    sizes = multiplied(dataclasses.replace(p, scale=abs(p.scale)), list(map(np.abs, run.sources)))
    slack = rounding(exact, p.dtype)
    finite = assert_within(result, exact, p.dtype, WORST_ELEMENT * bound * sizes + slack)
    if np.count_nonzero(finite) >= FEW_RESULTS:
        error, norm, rounded = (np.linalg.norm(x[finite]) for x in (result - exact, exact, slack))
        if error > bound * norm + rounded:
            raise AssertionError(f"the relative L2 error is {error / norm:.3g}, above {bound:g}")
