"""This module draws test cases for reductions and scans, and verifies their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import cumsum, pool, reduce
from opkernels._core.compare import assert_within, rounding
from opkernels._core.kernel import Kernel
from opkernels._core.maps import LAYOUTS
from opkernels._kernels.reduce.problem import KINDS
from opkernels._kernels.reduce.reference import reduced
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

ERROR = 1e-6  # relative to the sum of magnitudes
# Each pair of a dtype and a kind needs builds, so only float32 and int64 try every kind.
_KINDS = {
    "float32": [*KINDS, "scan", "pool"],
    "int64": [*(kind for kind in KINDS if kind != "log_sum_exp"), "scan"],
    "int32": ["min", "mean"],
    "bool": ["max", "min"],
}


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    dtype, seed = draw(st.sampled_from(dtypes)), draw(st.integers(0, 2**16))
    kind = draw(st.sampled_from(_KINDS.get(dtype, ["mean", "pool", "scan"])))
    small, wide = st.sampled_from([1, 2, 3]), near(kernel.tile[0] if kernel.tile else 8)
    long = st.tuples(small, st.sampled_from([1100, 9001, 20_000]), st.just(1), st.just(1) | small)
    shape = draw(
        st.tuples(small, near(8), small, wide) | st.tuples(small, st.just(300), small, wide) | long
    )
    param: Any
    if kind == "scan":
        exclusive, reverse = draw(st.booleans()), draw(st.booleans())
        param = cumsum.Param(draw(st.sampled_from([1, 3])), exclusive=exclusive, reverse=reverse)
    elif kind == "pool":
        layout, result = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from([None, "float32"]))
        param = pool.Param(draw(st.sampled_from(["average", "max"])), layout=layout, dtype=result)
    else:
        param = reduce.Param(kind, draw(st.sampled_from([1, 3, (1, 2), (0, 2), (1, 3), None, ()])))
    return Case(param, shape, dtype, seed, nonfinite=draw(st.booleans()))


def sources(case: Case) -> list[np.ndarray]:
    """Return the case's source, changed where most results would be 0, 1 or NaN."""
    p: Any = case.problem
    if p.source.dtype.kind == "b":
        rare = np.random.default_rng(case.seed).random(p.source.shape) < 0.5 / max(p.count, 1)
        return [rare if p.kind == "max" else ~rare]
    (x,) = case.sources()
    if not p.source.dtype.is_float:
        return [x | 1 if p.kind == "prod" else x >> 40 if p.kind in ("l2", "log_sum") else x]
    return [1 + x / 64 if p.kind == "prod" else abs(x) if p.kind == "log_sum" else x]


@np.errstate(all="ignore")
def verify(run: Run) -> None:
    p: Any = run.case.problem
    exact, dtype = reduced(p, run.sources[0]), p.dst.dtype
    if not dtype.is_float or p.kind in ("max", "min"):
        # NumPy's comparison knows NaN only in its own types.
        result, wanted = (a.astype(dtype).astype(exact.dtype) for a in (run.results[0], exact))
        np.testing.assert_array_equal(result, wanted)
        return
    if p.kind.startswith("log"):
        size = np.abs(exact) + 1
    else:  # A product has a rounding error for each factor.
        size = reduced(p, np.abs(run.sources[0]))
        size = size * (p.count**0.5 if p.kind == "prod" else 1)
    assert_within(run.results[0], exact, dtype, ERROR * size + rounding(exact, dtype))
