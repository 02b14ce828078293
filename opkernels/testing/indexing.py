"""This module draws test cases for the indexing families, and verifies their results."""

from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from opkernels._core.compare import assert_within, rounding
from opkernels._core.kernel import Kernel
from opkernels._kernels.indexing import compact, gather, nms, sample, scatter, top_k
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

ERROR = 1e-5  # of the result's largest magnitude
# Kernels that only move bits are built for each width, so these stand for all the types.
_DTYPES = ("float32", "float16", "bfloat16", "int64", "uint8", "bool")
_SMALL = st.sampled_from([1, 2, 3, 5])
_Drawn = tuple[Any, tuple[Any, ...], Any]  # a Param, and the sources' shapes and dtypes


def _gather(draw: st.DrawFn, kernel: Kernel, dtype: str) -> _Drawn:
    shape = draw(_SMALL), draw(st.integers(0, 9)), draw(_SMALL | st.sampled_from([8, 300, 8200]))
    form, axis = draw(st.sampled_from(["slices", "elements", "tuples"])), draw(st.integers(0, 2))
    indices = [draw(st.sampled_from([1, 7, 40]))]
    if form == "elements":
        indices = [indices[0] if i == axis else max(n - i % 2, 0) for i, n in enumerate(shape)]
    elif form == "tuples":
        indices = [*shape[:axis], *indices, draw(st.integers(1, 3 - axis))]
    index_dtype = draw(st.sampled_from(["int64", "int32"])) if dtype == "float32" else "int64"
    if dtype == "int64" and draw(st.booleans()):
        return gather.Param(form, axis, shape), tuple(indices), dtype
    return gather.Param(form, axis), (shape, tuple(indices)), (dtype, index_dtype)


def _scatter(draw: st.DrawFn, kernel: Kernel, dtype: str) -> _Drawn:
    rows, run = draw(st.sampled_from([1, 4, 230])), draw(st.sampled_from([1, 3, 8, 77]))
    count = draw(st.sampled_from([0, 1, 9]))
    shapes = (rows, run), (count,), (count,), (count, run)
    reductions = [r for r in scatter.REDUCTIONS if r != "mean" or dtype not in ("uint8", "bool")]
    return scatter.Param(draw(st.sampled_from(reductions))), shapes, dtype


def _top_k(draw: st.DrawFn, kernel: Kernel, dtype: str) -> _Drawn:
    size = draw(near(64) | near(top_k.TILE) | st.sampled_from([1, 2, 17 * top_k.TILE]))
    lines = st.sampled_from([1, 2] if size > 300 else [1, 3])
    shape = draw(lines), size, draw(lines | st.just(top_k.STRIP + 3 if size < 9 else 1))
    k = min(draw(st.sampled_from([1] if kernel.name.endswith("tree") else [1, 2, 300, size])), size)
    settings: list[dict[str, Any]] = [{"largest": True}, {"largest": False}]
    if k == 1:
        settings += [{**each, "scan": scan} for each in settings for scan in ("first", "last")]
    if "float" in dtype:
        settings += [{"above": above} for above in (0.0, -0.3, 1.5)]
    return top_k.Param(k, 1, **draw(st.sampled_from(settings))), shape, dtype


def _compact(draw: st.DrawFn, kernel: Kernel, dtype: str) -> _Drawn:
    size = draw(st.sampled_from([0, 1, 17000]) | near(128) | near(1024))
    return compact.Param(dtype == "int64" and draw(st.booleans())), (size,), dtype


def _nms(draw: st.DrawFn, kernel: Kernel, dtype: str) -> _Drawn:
    batch, classes = draw(st.sampled_from([(1, 1), (2, 1), (1, 3)]))
    count = draw(_SMALL | st.sampled_from([90, nms.GROUP, nms.GROUP + 70]))
    threshold, most = draw(st.sampled_from([0.5, 0.0, 0.1])), draw(st.sampled_from([None, 1, 20]))
    param = nms.Param(threshold, most, draw(st.sampled_from(nms.FORMATS)))
    return param, ((batch, count, 4), (batch, classes, count)), dtype


def _sample(draw: st.DrawFn, kernel: Kernel, dtype: str) -> _Drawn:
    batch, channels = draw(st.sampled_from([1, 2])), draw(st.sampled_from([1, 3, 16, 20, 261]))
    shapes = (batch, draw(_SMALL), draw(_SMALL), channels), (batch, draw(_SMALL), 13, 2)
    method = draw(st.sampled_from(list(sample.TAPS))) if dtype == "float32" else "linear"
    param = sample.Param(method, draw(st.sampled_from(sample.PADDINGS)), draw(st.booleans()))
    return param, shapes, (dtype, "float32" if dtype == "float16" else dtype)


FAMILIES: dict[str, Callable[..., _Drawn]] = {
    "gather": _gather, "scatter": _scatter, "top_k": _top_k, "compact": _compact, "nms": _nms,
    "sample": _sample,
}  # fmt: skip


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    wanted = (*_DTYPES, "float64") if kernel.family == "nms" else _DTYPES
    dtype = draw(st.sampled_from([dtype for dtype in wanted if dtype in dtypes]))
    seed, nonfinite = draw(st.integers(0, 2**16)), draw(st.booleans())
    case = Case(*FAMILIES[kernel.family](draw, kernel, dtype), seed, nonfinite=nonfinite)
    hypothesis.assume(case.problem.outputs[0].nbytes)  # An empty result has no launch.
    return case


def sources(case: Case) -> list[np.ndarray]:
    """Return random sources with many ties, and indices of which some are out of range."""
    p: Any = case.problem
    rng = np.random.default_rng(case.seed)
    arrays = [
        case.random(spec, i) if spec.dtype != "bool" else rng.random(spec.shape) < 0.3
        for i, spec in enumerate(p.sources)
    ]
    if isinstance(p, gather.Problem):
        reach = max(size for size, _ in p.indexed) + 1
        wild = rng.random(arrays[-1].shape) < 0.05
        tame = rng.integers(-reach, reach, wild.shape)
        arrays[-1] = np.where(wild, arrays[-1], tame).astype(arrays[-1].dtype)
    elif isinstance(p, scatter.Problem):
        arrays[1] = np.sort(rng.integers(-1, len(arrays[0]) + 1, len(arrays[1])))
        arrays[2] = rng.permutation(len(arrays[1]) + 2)[2:] - 1
    elif isinstance(p, nms.Problem):
        order = np.argsort(arrays[1])
        arrays[1] = np.where(np.arange(order.shape[-1]) <= case.seed % 2000, order, -1)
        arrays[0] = (arrays[0] + np.array([0, 0, 1, 1])).astype(arrays[0].dtype)
    elif isinstance(p, sample.Problem):  # These coordinates lose nothing on their way to pixels.
        grid = np.rint(arrays[1].astype(np.float32) * 32) / 32
        grid = np.nan_to_num(grid, nan=np.nan, posinf=3e38, neginf=-np.inf)
        arrays[0], arrays[1] = np.nan_to_num(arrays[0].astype("f"), False, 0, 0, 0), grid
    elif p.dtype.kind == "i" and case.nonfinite:
        extremes = np.array([p.dtype.limits.min, -1, 0, 1, p.dtype.limits.max], p.dtype.numpy)
        arrays[0] = rng.choice(extremes, arrays[0].shape)
    return [x.astype(spec.dtype.numpy) for x, spec in zip(arrays, p.sources, strict=True)]


@np.errstate(all="ignore")
def verify(run: Run) -> None:
    p: Any = run.case.problem
    result, exact = run.results[0], p.reference(*run.sources)
    if exact.dtype == result.dtype and result.dtype != np.float64:
        bits = f"i{result.itemsize}"
        np.testing.assert_array_equal(result.view(bits), exact.view(bits))
    else:
        error = ERROR * np.abs(exact[np.isfinite(exact)]).max(initial=1)
        assert_within(result, exact, p.dst.dtype, error + rounding(exact, p.dst.dtype))
