"""This module draws test cases for filters, and verifies their results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels._core.compare import assert_within, rounding
from opkernels._core.dtypes import FLOAT32, FLOAT64, UINT8
from opkernels._core.dtypes import of as as_dtype
from opkernels._core.geometry import BORDERS
from opkernels._kernels.filter import Param, Pass, Settings, reference, spectra
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

# Relative to the sum of a window's magnitudes, these bound the errors of a direct sum.
ERRORS = {FLOAT32: 3e-6, FLOAT64: 1e-14}
GUARDED_ERROR, PEAK = 1e-5, 30_000


@st.composite
def cases(draw: st.DrawFn, kernel: Any, dtypes: Sequence[str]) -> Case:
    seed, rank = draw(st.integers(0, 2**16)), draw(st.sampled_from([2, 1, 3]))
    rng, (rows, columns) = np.random.default_rng(seed), kernel.tile
    shape = [draw(near(size)) for size in (3, rows, columns)[-rank:]]
    shape[-1] *= draw(st.sampled_from([1, 1, 1, 40])) if math.prod(shape) < 2000 else 1
    axes = tuple(sorted(draw(st.sets(st.integers(0, rank - 1), min_size=1))))
    if draw(st.booleans()):
        shape, axes = [2, *shape], tuple(axis + 1 for axis in axes)
    shape += draw(st.sampled_from([[], [3], [20]]))
    border, kind = (
        draw(st.sampled_from(BORDERS)),
        draw(st.sampled_from(["real", "whole", "box", "even"])),
    )

    def one_pass(own: tuple[int, ...], sizes: list[int]) -> Pass:
        taps = tuple(draw(st.sampled_from(sizes)) for _ in own)
        befores = [draw(st.integers(-1, n)) for n in taps]
        padding = tuple(
            (before, n - 1 - before + draw(st.integers(0, 2)))
            for n, before in zip(taps, befores, strict=True)
        )
        if kind == "box" and len(own) == 1 and not kernel.transforms:
            return Pass(own, taps, padding, border, divisor=taps[0])
        weights = rng.integers(-2, 4, taps) if kind == "whole" else rng.standard_normal(taps)
        weights = weights + np.flip(weights) * (kind == "even")
        return Pass(own, taps, padding, border, weights.astype(float).tobytes())

    if kernel.transforms or draw(st.booleans()):
        passes = [one_pass(axes, [3, 1, 2, 5] + [9, 41] * (len(axes) < 3))]
    else:
        passes = [one_pass((axis,), [3, 1, 2, 5, 9, 17, 41]) for axis in axes]
    usual = st.sampled_from([UINT8, FLOAT32, FLOAT64])
    dtype = draw(usual | st.sampled_from(dtypes))
    result = as_dtype(draw(st.just(dtype) | usual | st.sampled_from(dtypes)))
    truncates = draw(st.booleans()) or result == "bool"
    settings = Settings(
        result,
        fill=draw(st.sampled_from([0.0, 0.0, 3.0, -2.5])),
        delta=0.0 if truncates else draw(st.sampled_from([0.0, 7.5])),
        truncates=truncates,
        skips_zeros=draw(st.booleans()),
        is_wide=truncates and kernel.device == "cpu" and draw(st.booleans()),
        method=draw(st.sampled_from(["auto", "auto", "fft"])),
        peak=PEAK,
    )
    nonfinite = draw(st.booleans()) and result.is_float and settings.method != "fft"
    return Case(Param(passes, settings), tuple(shape), dtype, seed, nonfinite=nonfinite)


def sources(case: Case) -> list[np.ndarray]:
    (x,) = case.sources()
    if as_dtype(x.dtype).is_float:
        return [(np.rint(9 * x) if case.seed % 3 == 0 else x).astype(x.dtype)]
    return [np.fmod(x, PEAK).astype(x.dtype) if x.itemsize > 1 else x]


def verify(run: Run) -> None:
    p: Any = run.case.problem
    kernel: Any = run.kernel
    (src,), (result,), dtype = run.sources, run.results, p.result.dtype
    exact, magnitudes = reference.sums(p, src), reference.sums(p, src, magnitudes=True)
    error = ERRORS[p.accumulator] * magnitudes
    if kernel.transforms and spectra.is_guarded(p):
        error = GUARDED_ERROR * magnitudes
    if kernel.transforms and not (spectra.is_guarded(p) and p.accumulator == FLOAT32):
        peak = max(
            np.abs(src.astype(float)).max(initial=0, where=np.isfinite(src)), abs(p.settings.fill)
        )
        spread = ERRORS[spectra.precision(p)] * (
            peak * np.abs(p.passes[0].weights).sum() + abs(p.settings.delta)
        )
        error = np.minimum(error, spread) if spectra.is_guarded(p) else spread
    is_exact = (
        p.has_whole_sums and p.bound < 2**24 and not any(each.divisor > 1 for each in p.passes)
    )
    if p.truncates and (p.has_whole_sums or not any(each.is_box for each in p.passes)):
        assert_within(result, reference.rounded(p, exact), dtype, 0)
    elif dtype.is_float:
        is_exact = is_exact and not (kernel.transforms and p.settings.method == "fft")
        assert_within(result, exact, dtype, error * (not is_exact) + 1.001 * rounding(exact, dtype))
    elif p.truncates:  # A box is summed in an order of its own, so a sum may land on either side.
        wrong = np.count_nonzero(result != reference.rounded(p, exact))
        if wrong > 2 + result.size // 2:
            raise AssertionError(f"{wrong} of {result.size} truncated means are wrong")
    else:
        assert_within(result, np.clip(exact, *reference.saturation(p)), dtype, 0.5 + error)
