"""This module draws test cases for softmax and LRN, and verifies their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import lrn, softmax
from opkernels._core.compare import assert_within, rounding
from opkernels._core.kernel import Kernel
from opkernels._kernels.normalise.reference import normalised
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

ERROR = 2e-6  # relative
_RESULTS = st.sampled_from([None, None, "float16"])
_PARAMS = st.builds(softmax.Param, st.just(1), log=st.booleans(), dtype=_RESULTS) | st.builds(
    lrn.Param,
    st.sampled_from([5, 1, 2, 11, 40]),
    alpha=st.sampled_from([1e-4, 3.0]),
    beta=st.sampled_from([0.75, 0.5, 1.3]),
    bias=st.sampled_from([1.0, 0.01]),
)


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    size = draw(near(kernel.tile[0] if kernel.tile else 8) | st.just(1100))
    shape = draw(st.sampled_from([1, 3, 21])), size, draw(st.just(1) | near(16) | st.just(60))
    dtype, seed = draw(st.sampled_from(dtypes)), draw(st.integers(0, 2**16))
    return Case(draw(_PARAMS), shape, dtype, seed, nonfinite=draw(st.booleans()))


def verify(run: Run) -> None:
    p: Any = run.case.problem
    exact = normalised(p, run.sources[0])
    tolerance = ERROR * np.abs(exact) + rounding(exact, p.dst.dtype)
    assert_within(run.results[0], exact, p.dst.dtype, tolerance)
