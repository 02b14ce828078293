"""This module draws test cases for layer and group norms, and verifies their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import group_norm, layer_norm
from opkernels._core.kernel import Kernel
from opkernels._kernels.conv.accuracy import assert_activated
from opkernels._kernels.norm.problem import KINDS
from opkernels._kernels.norm.reference import normalised
from opkernels.testing.activation import activations_for
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

ERROR = 2e-6  # relative to a normalised value's size plus 1


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    dtype, seed = draw(st.sampled_from(dtypes)), draw(st.integers(0, 2**16))
    rng, batch = np.random.default_rng(seed), draw(st.sampled_from([1, 3]))
    columns = draw(near(kernel.tile[0] if kernel.tile else 8) | st.just(96))
    # Each pair of dtypes needs a build, so only one kind has a result of another dtype.
    other = "float16" if dtype == "float32" else "float32"
    param: Any
    if kernel.family == "layer_norm":
        columns = draw(st.sampled_from([columns, columns, 768, 1101, 8200]))
        kind = draw(st.sampled_from(KINDS))
        vectors = rng.standard_normal((2, columns))
        param = layer_norm.Param(*vectors, kind=kind, dtype=other if kind == "rms" else None)
        shape = batch, draw(st.sampled_from([1, 2, 23] if columns < 2000 else [1])), columns
    else:
        groups = draw(st.sampled_from([n for n in range(1, columns + 1) if columns % n == 0]))
        scale, bias, slope = rng.standard_normal((3, columns))
        activation = draw(activations_for(kernel, dtype))
        param = group_norm.Param(groups, scale, bias, activation=activation, slope=slope)
        shape = batch, draw(near(8) | st.just(300)), columns
    return Case(param, shape, dtype, seed, nonfinite=draw(st.booleans()))


def sources(case: Case) -> list[np.ndarray]:
    """Return the case's source, which for some seeds has a mean far larger than its spread."""
    (x,) = case.sources()
    return [x if case.seed % 3 else x + x.dtype.type(10_000 if x.itemsize > 2 else 20)]


@np.errstate(all="ignore")
def verify(run: Run) -> None:
    p: Any = run.case.problem
    scale, bias, *slopes = p.constants(np.float64).reshape(-1, p.columns)
    y = normalised(p, run.sources[0])
    centred = getattr(p, "kind", "layer") == "layer"
    tolerance = ERROR * ((np.abs(y) + centred) * np.abs(scale) + np.abs(bias))
    activation, slope = getattr(p, "activation", None), slopes[0] if slopes else None
    result, before = run.results[0].reshape(y.shape), y * scale + bias
    bound = ERROR + float(p.dst.dtype.limits.eps) * (p.dst.dtype.itemsize == 2)
    assert_activated(result, p.dst.dtype, activation, slope, before, tolerance, bound)
