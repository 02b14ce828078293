"""This module draws and verifies test cases for the gradients and the transposed convolution."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import conv_grad_bias, conv_grad_input, conv_grad_weight, conv_transpose
from opkernels._core.compare import assert_within, rounding
from opkernels._core.dtypes import FLOAT16, FLOAT32, FLOAT64
from opkernels._core.geometry import BORDERS, Axis
from opkernels._core.kernel import Kernel
from opkernels._core.maps import LAYOUTS_BY_RANK, joined_shape
from opkernels._kernels.conv.accuracy import BOUNDS, FEW_RESULTS, WORST_ELEMENT, assert_activated
from opkernels.conv_grad_weight.reference import sums
from opkernels.conv_transpose.reference import along_channels, scattered
from opkernels.testing.activation import activations_for
from opkernels.testing.case import Case, Run
from opkernels.testing.conv import drawn_axis
from opkernels.testing.sizes import near

MAX_PRODUCTS = 4e6
TRANSPOSED_ERROR = 3e-6  # relative to the sum of magnitudes, before the result is rounded


@st.composite
def _geometry(
    draw: st.DrawFn, width: int, needs: Mapping[str, Any]
) -> tuple[list[Axis], dict[str, Any]]:
    """Draw the axes and the settings. These keys of a kernel's `needs` narrow them:

    in_place: some stride, no dilation, and channels last.
    sliding: no dilation, and channels last.
    halo: 3 taps and no stride along x, with a multiple of 8 outputs.
    """
    rank, is_last = draw(st.sampled_from([2, 3, 2, 1])), "in_place" in needs or "sliding" in needs
    outputs = (st.integers(1, 3), st.integers(1, 12), st.integers(1, 20) | near(width))[-rank:]
    taps = st.sampled_from([3, 1, 2]) if rank == 3 else st.none()
    dilation = 1 if rank == 3 or is_last else None
    drawn = [draw(drawn_axis(count, draw(taps), None, dilation)) for count in outputs]
    if "in_place" in needs and all(a.stride == 1 for a in drawn):
        i = draw(st.integers(0, rank - 1))
        drawn[i] = draw(drawn_axis(outputs[i], draw(taps), 2, 1))
    if needs.get("halo"):
        drawn[-1] = draw(drawn_axis(st.sampled_from([24, 8, 56, 64, 72]), 3, 1, dilation))
    return drawn, {
        "stride": [a.stride for a in drawn], "padding": [(a.before, a.after) for a in drawn],
        "dilation": [a.dilation for a in drawn],
        "layout": draw(st.sampled_from(LAYOUTS_BY_RANK[rank][is_last:])),
    }  # fmt: skip


def _settings_of_gradients(draw: st.DrawFn) -> dict[str, Any]:
    return {
        "padding_mode": draw(st.just("zeros") | st.sampled_from(BORDERS)),
        "precision": draw(st.sampled_from(["exact", "exact", "fast"])),
    }


def _case(draw: st.DrawFn, param: Any, shape: Any, dtype: str) -> Case:
    seed, pitch = draw(st.integers(0, 2**16)), draw(st.sampled_from([0, 1, 16]))
    return Case(param, shape, dtype, seed, nonfinite=draw(st.booleans()), pitch=pitch)


@st.composite
def transposed_cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    in_place, width = kernel.needs.get("in_place", False), (kernel.tile or (8, 8))[1]
    (drawn, settings), dtype = draw(_geometry(8, kernel.needs)), draw(st.sampled_from(dtypes))
    groups, outs = draw(st.sampled_from([1, 1, 3])), draw(near(width))
    ins = draw(st.sampled_from([16, 80, 32] if in_place else [5, 1, 16]))
    if kernel.needs.get("depthwise"):
        groups, ins, outs = 8 * draw(st.integers(1, 9)), 1, 1
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    weight = rng.standard_normal((groups * ins, outs, *(a.taps for a in drawn)))
    param: Any
    if draw(st.booleans()):
        size, settings = [a.size for a in drawn], settings | _settings_of_gradients(draw)
        settings |= {"padding_mode": "zeros"} if in_place else {}
        param = conv_grad_input.Param(weight, size, groups=groups, **settings)
    else:
        activation = draw(activations_for(kernel, dtype))
        param = conv_transpose.Param(
            weight, rng.standard_normal(groups * outs) if draw(st.booleans()) else None,
            output_padding=[(a.padded - a.reach) % a.stride for a in drawn], activation=activation,
            slope=rng.uniform(-1, 1, groups * outs) if activation == "leaky_relu" else None,
            groups=groups, **settings,
        )  # fmt: skip
    return _case(
        draw, param, joined_shape(2, groups * ins, [a.out for a in drawn], param.layout), dtype
    )


def verify_transposed(run: Run) -> None:
    p: Any = run.case.problem
    operands = run.sources[0], run.case.param.weight, run.case.param.bias
    sizes: list[Any] = [None if array is None else np.abs(array) for array in operands]
    before, magnitudes = scattered(p, *operands), scattered(p, *sizes)
    error = WORST_ELEMENT * BOUNDS[FLOAT64][0] if p.dtype == FLOAT64 else TRANSPOSED_ERROR
    if p.may_transform:  # It has the bounds of `conv2d`, whose Winograd shares errors in a tile.
        is_dense = all(a.reach == a.taps for a in p.axes) and p.dtype != FLOAT64
        error = WORST_ELEMENT * BOUNDS[_counted_as(p)][is_dense]
        peak = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        magnitudes = np.maximum(magnitudes, peak * is_dense)
    slope = along_channels(p, run.case.param.slope)
    bound = error + float(p.dtype.limits.eps) * (p.dtype.itemsize == 2)
    assert_activated(
        run.results[0], p.dtype, p.activation, slope, before, error * magnitudes, bound
    )


def _counted_as(p: Any) -> Any:
    return FLOAT16 if p.precision == "fast" and p.dtype == FLOAT32 else p.dtype


@st.composite
def weight_cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """Draw a case. If `kernel.needs` has the key `depthwise`, that says whether the layer is."""
    pixels, width, height = kernel.tile or (8, 4, 4)
    (drawn, settings), dtype = draw(_geometry(pixels, kernel.needs)), draw(st.sampled_from(dtypes))
    batch, layout = draw(st.sampled_from([2, 1, 9, 0, 40])), settings["layout"]
    result = draw(st.sampled_from([None, None, "float32"]))
    groups = draw(st.sampled_from([1, 1, 3]))
    ins, outs = draw(near(height) | near(64)), draw(near(width))
    if is_depthwise := kernel.needs.get("depthwise", draw(st.integers(0, 2)) == 2):
        groups, ins, outs = draw(near(16) | near(64)), 1, 1
    work = math.prod(max(a.out * a.taps, a.padded) for a in drawn) * groups * outs
    batch = min(batch, max(int(MAX_PRODUCTS / (work * ins)), 1))
    ins = min(ins, max(int(MAX_PRODUCTS / work), 1))
    x, gradient = (
        joined_shape(batch, groups * channels, sizes, layout)
        for channels, sizes in [(ins, [a.size for a in drawn]), (outs, [a.out for a in drawn])]
    )
    if is_depthwise and "sliding" not in kernel.needs and draw(st.integers(0, 2)) == 2:
        return _case(draw, conv_grad_bias.Param(layout=layout, dtype=result), gradient, dtype)
    settings |= _settings_of_gradients(draw)
    param = conv_grad_weight.Param([a.taps for a in drawn], groups=groups, dtype=result, **settings)
    return _case(draw, param._replace(inputs_last=draw(st.booleans())), (x, gradient), dtype)


def verify_weight(run: Run) -> None:
    """Bound each sum's error by its magnitudes, and the norm of the errors by that of the sums."""
    p: Any = run.case.problem
    exact, magnitudes = sums(p, run.sources), sums(p, [np.abs(x) for x in run.sources])
    is_fast, dtype = _counted_as(p.layer) != p.layer.dtype, p.result_dtype
    bound = BOUNDS[FLOAT16 if is_fast else p.accumulator][0]
    tolerance = WORST_ELEMENT * bound * magnitudes + rounding(exact, dtype)
    finite = assert_within(result := run.results[0], exact, dtype, tolerance)
    error, norm = (
        np.sqrt(np.square(a).sum()) for a in (result[finite] - exact[finite], exact[finite])
    )
    bound = max(BOUNDS[_counted_as(p.layer)][0], BOUNDS[dtype][0])
    if np.count_nonzero(exact[finite]) >= FEW_RESULTS and error > bound * norm:
        raise AssertionError(f"the relative L2 error is {error / norm:.3g}, above {bound:g}")
