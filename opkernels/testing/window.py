"""This module draws and verifies test cases for window operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import interpolate, pool, unpool
from opkernels._core.compare import assert_within, rounding
from opkernels._core.dtypes import FLOAT32, UINT8
from opkernels._core.geometry import Axis
from opkernels._core.kernel import Kernel
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.quantised import Arithmetic, Rounding
from opkernels._kernels.window.reference import combine
from opkernels.testing import quantised
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

SUM_ERROR = 1e-6  # relative to the sum of magnitudes
_MAPS = st.builds(Maps, st.integers(1, 3), near(16) | near(4) | st.just(136), near(6), near(8))


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    maps, layout = draw(_MAPS), draw(st.sampled_from(["NHWC", *LAYOUTS]))
    kind = draw(st.sampled_from(["max", "average", "argmax", "unpool", "interpolate", "whole"]))
    shape: Any = maps.shape(layout)
    y, x = (draw(_axis(size)) for size in maps[2:])
    settings: dict[str, Any] = {"layout": layout, **_settings(y, x)}
    param: Any
    if kind == "whole":
        result = draw(st.sampled_from([None, None, "float32"]))
        kind = draw(st.sampled_from(["max", "average"]))
        param = pool.Param(kind, maps[2:], layout=layout, dtype=result)
    elif kind == "interpolate":
        param = interpolate.Param(
            draw(st.tuples(near(4), near(8))), layout=layout, antialias=draw(st.booleans()),
            method=draw(st.sampled_from(["nearest", "linear", "cubic"])),
            coordinates=draw(st.sampled_from(["half_pixel", "tf_crop_and_resize"])),
            region=(-0.2, 0.1, 0.9, 1.3), fill=7,
        )  # fmt: skip
    elif kind == "unpool":
        del settings["dilation"]
        param = unpool.Param((y.taps, x.taps), out_size=maps[2:], **settings)
        shape = (maps._replace(height=y.out, width=x.out).shape(layout),) * 2
    else:
        flags: Any = {
            name: draw(st.booleans()) for name in ("ceil_mode", "count_padding", "column_major")
        }
        param = pool.Param(kind, (y.taps, x.taps), **settings, **flags)
    dtype = draw(st.sampled_from(dtypes))
    if dtype == UINT8 and _takes_bytes(param):
        constants = draw(quantised.arithmetic("multiply"))._replace(x_factor=0.9375)
        unchanged = Arithmetic(constants.x_zero, rounding=Rounding(constants.x_zero))
        param = param._replace(arithmetic=draw(st.sampled_from([constants, unchanged])))
    elif dtype == UINT8:
        dtype = FLOAT32
    return Case(
        param, shape, dtype, draw(st.integers(0, 2**16)),
        nonfinite=draw(st.booleans()), pitch=draw(st.sampled_from([0, 1, 16])),
    )  # fmt: skip


def _takes_bytes(param: Any) -> bool:
    if isinstance(param, interpolate.Param):
        return param.method != "cubic" and not param.antialias
    return isinstance(param, pool.Param) and param.kind != "argmax" and not param.dtype


def sources(case: Case) -> list[np.ndarray]:
    """Return the case's sources. Unpooling gets its indices from a real argmax pooling."""
    values, *indices = case.sources()
    if not indices:
        return [values]
    u, p = case.param, case.problem
    param = pool.Param("argmax", u.size, stride=u.stride, padding=u.padding, layout=u.layout)
    found = pool.op(case.random(p.dst, 2), param, "reference")  # type: ignore[arg-type]
    return [values, np.ascontiguousarray(found[tuple(map(slice, values.shape))])]


def verify(run: Run) -> None:
    """Compare the result with the reference. All but sums of floats must match exactly."""
    p: Any = run.case.problem
    exact, tolerance = combine(p, run.sources), 0.0
    if p.mode == "sum" and not p.arithmetic:
        tolerance = SUM_ERROR * combine(p, run.sources, magnitudes=True) + rounding(
            exact, p.dst.dtype
        )
    assert_within(run.results[0], exact, p.dst.dtype, tolerance)


def _settings(*axes: Axis) -> dict[str, Any]:
    return {
        "stride": [a.stride for a in axes],
        "dilation": [a.dilation for a in axes],
        "padding": [(a.before, a.after) for a in axes],
    }


def _axis(size: int) -> st.SearchStrategy[Axis]:
    taps, sides = st.sampled_from([3, 2, 1, 5, 9]), st.integers(0, 3)
    axes = st.builds(
        Axis, st.just(size), taps, st.integers(1, 3), st.sampled_from([1, 1, 2]), sides, sides
    )
    return axes.filter(lambda axis: axis.out > 0)
