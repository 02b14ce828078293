"""The checker's cases for the image operators, and its judgement of them."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st

from opkernels import cvt_color
from opkernels.cvt_color.modes import REPRESENTATIVES
from opkernels.image.formats import PAIRS, Format
from opkernels.image.frame import Frame
from opkernels.runtime.kernel import Kernel
from opkernels.testing.accuracy import assert_within
from opkernels.testing.case import Case
from opkernels.testing.sizes import near

PITCHES = st.sampled_from([0, 0, 1, 16])


@st.composite
def color_cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """A colour kernel's `tile` is (rows, pixels). Each mode is a compile, so only a few are drawn."""
    mode, dtype = draw(st.sampled_from([pair for pair in REPRESENTATIVES if pair[1] in dtypes]))
    src, dst = cvt_color.modes.MODES[mode]
    height, width = (draw(near(edge)) for edge in kernel.tile or (2, 2))
    width += width % 2 * (dst.layout == PAIRS)
    shape = draw(source_shapes(src, dtype, height, width))
    seed, nonfinite = draw(st.integers(0, 2**16)), draw(st.booleans())
    return Case(cvt_color.Param(mode), shape, dtype, seed, nonfinite=nonfinite, pitch=draw(PITCHES))


@st.composite
def source_shapes(draw: st.DrawFn, fmt: Format, dtype: str, height: int, width: int) -> tuple:
    width += width % 2 * (fmt.layout == PAIRS)
    frame = Frame(fmt, np.dtype(dtype), draw(st.sampled_from([None, 1, 3])), height, width)
    whole, planes = frame.whole(), frame.planes()
    if whole and not (planes and draw(st.booleans())):
        return whole.shape
    return tuple(plane.shape for plane in planes)


def judge_color(case: Case, results: list[np.ndarray], sources: list[np.ndarray], extras: dict[str, np.ndarray]) -> None:
    expected = tuple(map(np.empty_like, results))
    cvt_color.op(tuple(sources), case.param, "reference", out=expected)
    tolerance = 0.0
    if case.dtype == "float32":
        tolerance = 1e-6 * np.abs(sources[0][np.isfinite(sources[0])]).max(initial=1)
    for result, exact in zip(results, expected, strict=True):
        assert_within(result, exact, exact.dtype, tolerance)
