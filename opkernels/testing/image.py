"""This module draws test cases for the image operators, and verifies their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import cvt_color, preprocess, resize
from opkernels._core.compare import assert_within, rounding
from opkernels._core.dtypes import FLOAT32, of
from opkernels._core.kernel import Kernel
from opkernels._kernels.pixels.formats import FORMATS, Format
from opkernels._kernels.pixels.frame import Frame
from opkernels._kernels.resample import reference
from opkernels._kernels.resample.view import COORDINATES, CROPS, FITS
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

# Each entry needs its own build, so the lists are short. Together they cover every reader, writer,
# filter, sample type and kind of matrix row.
COLOR_BUILDS = [
    *((cvt_color.Param(mode), dtype) for dtype, modes in {
        "uint8": "YUV2RGB_NV12 YUV2BGRA_YV12 YUV2BGR_UYVY BGRA2YUV_I420 RGB2YUV_YUY2 GRAY2RGB"
                 " RGB2GRAY BGR2HSV BayerGB2BGR_EA",
        "uint16": "YUV2RGBA_P010",
        "float32": "BGR2RGBA LAB2RGB",
    }.items() for mode in modes.split()),
    (cvt_color.Param(source="yuv420p10le", target="rgb24", matrix="bt709"), "uint16"),
    (cvt_color.Param(source="bgra", target="nv21", siting="center"), "uint8"),
]  # fmt: skip
RESIZE_BUILDS = [
    ("uint8", "linear", False, (1, 3, 6, 67)), ("float32", "cubic", False, (3,)),
    ("uint16", "area", False, (3,)), ("float32", "nearest", False, (4, 20)),
]  # fmt: skip
PREPROCESS_BUILDS: list[tuple[str, dict[str, Any]]] = [
    ("uint8", {"source": "NV12"}),
    ("uint8", {"source": "YV12", "method": "cubic", "antialias": True, "dtype": "float16"}),
    ("uint8", {"source": "BGR", "dtype": "bfloat16", "rotate": 90}),
    ("uint8", {"source": "UYVY", "order": "BGR", "layout": "NHWC", "dtype": "uint8"}),
    ("uint16", {"source": "P010", "order": "GRAY", "method": "nearest"}),
    ("uint16", {"source": "yuv420p10le", "layout": "NHWC", "rotate": 90}),
    ("float32", {"source": "BGRA", "antialias": True, "layout": "NHWC"}),
]
PITCHES = st.sampled_from([0, 0, 1, 16])


@st.composite
def color_cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """Draw a colour conversion with sizes near `kernel.tile`, which is (rows, pixels)."""
    param, dtype = draw(st.sampled_from([pair for pair in COLOR_BUILDS if pair[1] in dtypes]))
    src, dst = param._formats()
    height, width = (draw(near(edge)) for edge in kernel.tile or (2, 2))
    width += width % 2 * _has_pairs(dst)
    shape = draw(source_shapes(src, dtype, height, width))
    seed, nonfinite = draw(st.integers(0, 2**16)), draw(st.booleans())
    return Case(param, shape, dtype, seed, nonfinite=nonfinite, pitch=draw(PITCHES))


@st.composite
def source_shapes(draw: st.DrawFn, fmt: Format, dtype: str, height: int, width: int) -> tuple:
    width += width % 2 * _has_pairs(fmt)
    height, width = (max(side, 3) if fmt.mosaic else side for side in (height, width))
    frame = Frame(fmt, of(dtype), draw(st.sampled_from([None, 1, 3])), height, width)
    whole, planes = frame.whole(), frame.planes()
    if whole and not (len(planes) > 0 and draw(st.booleans())):
        return whole.shape
    return tuple(plane.shape for plane in planes)


def _has_pairs(fmt: Format) -> bool:
    return fmt.x_shift == len(fmt.planes)


def verify_color(run: Run) -> None:
    expected = tuple(map(np.empty_like, run.results))
    cvt_color.op(tuple(run.sources), run.case.param, "reference", out=expected)
    tolerance = 0.0
    if run.case.dtype == "float32":
        tolerance = 1e-6 * np.abs(run.sources[0][np.isfinite(run.sources[0])]).max(initial=1)
    for result, exact in zip(run.results, expected, strict=True):
        assert_within(result, exact, of(exact.dtype), tolerance)


@st.composite
def resample_cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """Draw a resize or a preprocess whose result is sized near `kernel.tile`: (rows, columns).

    If `kernel.needs` has the key `resize`, the case is a resize with one of those methods. With
    `halves`, the source has twice the result's size.
    """
    size = tuple(draw(near(edge)) for edge in kernel.tile or (2, 2))
    height, width = draw(st.integers(1, 70)), draw(st.integers(1, 70) | st.integers(300, 3000))
    if width > 70 and draw(st.booleans()):
        size = (size[0], draw(st.integers(300, 2500)))
    seed, pitch = draw(st.integers(0, 2**16)), draw(PITCHES)
    if (only := kernel.needs.get("resize")) or draw(st.booleans()):
        dtype, method, antialias, depths = draw(st.sampled_from(RESIZE_BUILDS))
        method = only[0] if only and method not in only else method
        coordinates = draw(st.sampled_from(COORDINATES))
        if kernel.needs.get("halves"):
            height, width, coordinates = 2 * size[0], 2 * size[1], "half_pixel"
        shape = (*draw(st.sampled_from([(), (2,)])), height, width, draw(st.sampled_from(depths)))
        param = resize.Param(size, method=method, antialias=antialias, coordinates=coordinates)
        return Case(param, shape, dtype, seed, pitch=pitch)

    dtype, settings = draw(st.sampled_from(PREPROCESS_BUILDS))
    fit = draw(st.sampled_from(FITS))
    rotate = settings.get("rotate", 0) + draw(st.sampled_from([0, 180]))
    settings = settings | {"rotate": rotate, "mirror": draw(st.booleans())}
    levels = np.random.default_rng(seed).uniform(
        0.5, 2, (3, 1 if settings.get("order") == "GRAY" else 3)
    )
    prepare = preprocess.Param(
        size, fit=fit, crop_fraction=0.875 if fit in CROPS else 1, scale=0.75,
        fill=levels[0], mean=levels[1], std=levels[2], **settings,
    )  # fmt: skip
    shape = draw(source_shapes(FORMATS[prepare.source], dtype, height, width))
    return Case(prepare, shape, dtype, seed, pitch=pitch)


def verify_resample(run: Run) -> None:
    p: Any = run.case.problem
    exact = reference.resample(p, tuple(run.sources) if len(run.sources) > 1 else run.sources[0])
    first = run.sources[0]
    white = np.abs(first).max() if first.dtype == np.float32 else np.iinfo(first.dtype).max
    tolerance = 1e-5 * (max(white, 1) * np.abs(p.gains).max() + np.abs(p.offsets).max())
    if not p.dst.dtype.is_float:
        limits = p.dst.dtype.limits
        exact, tolerance = np.clip(exact, limits.min, limits.max), tolerance + 0.5
    elif p.dst.dtype != FLOAT32:
        tolerance = tolerance + rounding(exact, p.dst.dtype)
    assert_within(run.results[0], exact, p.dst.dtype, tolerance)
