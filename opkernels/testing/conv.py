"""This module draws test cases for convolution, and verifies their results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels._core.activations import Activation
from opkernels._core.compare import assert_within
from opkernels._core.dtypes import FLOAT32, UINT8, DType
from opkernels._core.dtypes import of as as_dtype
from opkernels._core.geometry import BORDERS, Axis
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel
from opkernels._core.maps import LAYOUTS_BY_RANK, TO_NHWC, joined_shape
from opkernels._core.param import BorrowedWeights
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv import reference
from opkernels._kernels.conv.accuracy import assert_conv_close
from opkernels._kernels.conv.param import GuardedParam, Param
from opkernels._kernels.conv.prologue import Prologue
from opkernels._kernels.conv.quant import Quant
from opkernels.testing import quantised
from opkernels.testing.activation import activations_for
from opkernels.testing.case import Case, Run
from opkernels.testing.sizes import near

MAX_PRODUCTS = 2e7  # This roughly caps a case's multiply-adds, because the reference is slow.


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """Draw a convolution with sizes near `kernel.tile`: (pixels, output channels, input channels).

    These keys of `kernel.needs` constrain the case:

    - `row`: a GEMV, which is a 1×1 convolution of a single pixel.
    - `depthwise`: one input channel and one output channel in each group.
    - `one_output`: one output channel in each group.
    - `group_sizes`: groups with one of these counts of both inputs and outputs, in packs of 16.
    - `y` and `x`: that axis's (taps, stride, dilation), where None allows any value.
    - `z`: the (stride, dilation) of a third axis.
    - `layout`: "NHWC" or "NCHW".
    - `packs`: NHWC, with channel counts that are multiples of this number.
    - `loose_outputs`: `packs` does not apply to the output channels.
    """
    pixels, width, depth = kernel.tile or (4, 4, 4)
    needs, dtype = kernel.needs, draw(st.sampled_from(dtypes))
    if needs.get("depthwise"):
        groups, group_out, group_in = draw(near(width) | near(64)), 1, 1
    elif sizes := needs.get("group_sizes"):
        group_out = group_in = draw(st.sampled_from(sizes))
        groups = 16 * draw(st.integers(2, 9)) // group_in
    else:
        groups = draw(st.sampled_from([1, 1, 1, 2, 3, 19]))
        group_out, group_in = draw(near(width)), draw(near(depth) | near(16))
    group_out = 1 if needs.get("one_output") else group_out
    in_a_row = draw(st.booleans())  # One row lets the pixel count land on a tile's edge.
    down = st.just(1) if in_a_row else st.integers(1, 12) | st.integers(1, 40)
    across = near(pixels) if in_a_row else st.integers(1, 20) | st.integers(1, 40)
    y, x = (
        draw(drawn_axis(down, *needs.get("y", ()))),
        draw(drawn_axis(across, *needs.get("x", ()))),
    )
    if draw(st.integers(0, 4)) == 4 and "x" not in needs and "y" not in needs:
        y, x = Axis(y.out), Axis(x.out)
    batch, prologue = draw(st.sampled_from([1, 1, 2, 5])), None
    if (
        getattr(kernel, "takes_prologue", False)
        and dtype != "uint8"
        and draw(st.integers(0, 3)) == 3
    ):
        prologue, groups = draw(_prologues(as_dtype(dtype))), 1
        y, x = (Axis(axis.size, 1, axis.stride) for axis in (y, x))
        if getattr(kernel, "takes_pooling", False) and prologue.shifted and draw(st.booleans()):
            y, x = (Axis(axis.out * axis.stride, 1, axis.stride) for axis in (y, x))
            prologue = prologue._replace(pooled=True)
        group_in = round_up(group_in, draw(st.sampled_from([8, 8, 1])))
    if needs.get("row"):
        batch, groups, y, x = 1, 1, Axis(1), Axis(1)
        group_in *= draw(st.sampled_from([1, 5]))
    axes, border = [y, x], "zeros"
    if not (prologue or needs.get("row")):
        if getattr(kernel, "takes_volumes", False) and draw(st.integers(0, 3)) == 3:
            taps = draw(st.sampled_from([3, 1, 2]))
            axes = [draw(drawn_axis(st.integers(1, 4), taps, *needs.get("z", ()))), y, x]
        elif "y" not in needs and draw(st.integers(0, 7)) == 7:
            axes = [x]
        if getattr(kernel, "takes_borders", False) and draw(st.integers(0, 3)) == 3:
            border = draw(st.sampled_from(BORDERS[1:]))
    per_input = batch * math.prod(a.out * a.taps for a in axes) * groups * group_out
    if "group_sizes" not in needs:
        least = depth if depth <= 64 and groups < 19 else 1
        group_in = min(group_in, max(int(MAX_PRODUCTS / per_input), least))
    if pack := needs.get("packs"):
        if needs.get("depthwise"):
            groups = round_up(groups, pack)
        else:
            group_in = round_up(group_in, pack)
            group_out = group_out if needs.get("loose_outputs") else round_up(group_out, pack)

    seed = draw(st.integers(0, 2**16))
    rng, channels = np.random.default_rng(seed), groups * group_out
    shape = (channels, group_in, *(a.taps for a in axes))
    if dtype == "uint8":
        operands = _quantised_operands(draw, rng, shape)
    else:
        operands = _float_operands(draw, rng, shape, draw(activations_for(kernel, dtype)))
    if draw(st.booleans()):
        del operands["bias"]
    if seed % 2 and dtype != "uint8":  # A network passes a transposed matrix like this.
        operands["weight"] = BorrowedWeights(np.asfortranarray(operands["weight"]))
    layout = (
        "NHWC"
        if pack or prologue
        else needs.get("layout") or draw(st.sampled_from(["NHWC", "NCHW"]))
    )
    layout = LAYOUTS_BY_RANK[len(axes)][layout == "NHWC"]
    guarded = group_in == 1 and kernel.name.startswith("fft") and seed % 3
    if guarded:
        operands |= {"activation": None, "slope": None}
    param = (GuardedParam if guarded else Param)(
        **operands,
        stride=[a.stride for a in axes],
        padding=[(a.before, a.after) for a in axes],
        padding_mode=border,
        dilation=[a.dilation for a in axes],
        groups=groups,
        layout=layout,
    )
    if seed % 5 == 4 and param.activation and not param.quant:
        param = param._replace(residual_last=True)
    if seed % 2 and param.quant and param.quant.residual:
        epilogue = param._epilogue(UINT8)._replace(residual=draw(quantised.arithmetic("add")))
        param = param._replace(requantisation=epilogue, residual_last=True)
    ins = groups * group_in
    if prologue:
        param = param._replace(prologue=prologue)
    if getattr(kernel, "takes_neighbours", False) and len(axes) == 2:
        param = param._replace(means=draw(st.sampled_from([None, as_dtype(dtype)])))
        if ins := draw(st.sampled_from([0, 0, 8, 40, 104])):
            # With so few digits the sums are exact, and so the reference rounds them alike.
            weight, bias = np.rint(rng.standard_normal((2, groups, ins, 1, 1))) / 4
            first = Param(weight, bias[:, 0, 0, 0], activation="relu6", layout=layout)
            param = param._replace(expansion=first)
    is_plain = (layout, border) == ("NHWC", "zeros") and not (prologue or param.quant)
    if is_plain and getattr(kernel, "takes_planar_source", False) and seed % 7 < 2:
        param, layout = param._replace(planar_source=as_dtype(dtype)), "NCHW"
        dtype = FLOAT32 if getattr(kernel, "rounds_source", False) and seed % 7 else dtype
    return Case(
        param,
        joined_shape(batch, ins or groups, [a.size for a in axes], layout),
        dtype,
        seed,
        extras=("residual",) * (bool(param.quant.residual) if param.quant else draw(st.booleans())),
        nonfinite=draw(st.integers(0, 3)) == 3,
        pitch=draw(st.sampled_from([0, 1, 20])),
    )


def _prologues(dtype: DType) -> st.SearchStrategy[Prologue]:
    """Draw a gate or a pre-activation. Each is a build of its own, so there are only a few."""
    return st.sampled_from(
        [
            Prologue(dtype, per_image=True, shifted=False, activation=None),
            Prologue(FLOAT32, per_image=False, shifted=True, activation="relu"),
        ]
    )


def _float_operands(
    draw: st.DrawFn, rng: np.random.Generator, shape: tuple[int, ...], activation: Activation
) -> dict[str, Any]:
    weight = rng.standard_normal(shape, np.float32)
    return {
        # This scale makes ReLU6 clip some of the results.
        "weight": weight * np.float32(3 / np.sqrt(weight[0].size)),
        "bias": rng.standard_normal(len(weight), np.float32),
        "activation": activation,
        "slope": rng.uniform(-1, 1, len(weight)) if activation == "leaky_relu" else None,
        "precision": draw(st.sampled_from(["exact", "exact", "fast"])),
    }


def _quantised_operands(
    draw: st.DrawFn, rng: np.random.Generator, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Draw quantised operands, scaled so that the results span a byte and a few saturate."""
    kind, channels = draw(st.sampled_from([np.uint8, np.int8])), shape[0]
    least, most = np.iinfo(kind).min, np.iinfo(kind).max
    weight = rng.integers(least, most, shape, kind, endpoint=True)
    zeros, others = quantised.ZEROS, quantised.QUANTISATIONS
    src_zero, weight_zero = draw(zeros), draw(zeros) + least
    centred = weight.reshape(channels, -1).astype(np.int64) - weight_zero
    spread = 74 * np.sqrt(np.square(centred).sum(1) + 1)
    scales = 64 / spread if draw(st.booleans()) else 2.0 ** np.round(np.log2(64 / spread.mean()))
    middle = centred.sum(1) * (127.5 - src_zero)
    activation = draw(st.sampled_from([None, "relu", "relu6", "silu"]))
    return {
        "weight": weight,
        "bias": (rng.normal(0, spread) - middle).astype(np.int32),
        "activation": activation,
        "quant": Quant(
            src=(1 / 16, src_zero),
            weight=(scales, weight_zero),
            dst=(1 / 16, draw(zeros)),
            residual=draw(st.none() | others),
            before_activation=draw(others) if activation == "silu" else None,
        ),
    }


@st.composite
def drawn_axis(
    draw: st.DrawFn,
    outputs: st.SearchStrategy[int],
    taps: int | None = None,
    stride: int | None = None,
    dilation: int | None = None,
) -> Axis:
    taps = taps or draw(st.sampled_from([1, 3, 3, 2, 5, 7, 11]))
    stride = stride or draw(st.sampled_from([1, 1, 1, 2, 3]))
    axis = Axis(1, taps, stride, dilation or draw(st.sampled_from([1, 1, 1, 2, 13])))
    padded = (draw(outputs) - 1) * stride + axis.reach + draw(st.integers(0, stride - 1))
    before = draw(st.integers(0, min(axis.reach + 1, padded - 1)))
    after = draw(st.integers(0, min(axis.reach + 1, padded - 1 - before)))
    return axis._replace(size=padded - before - after, before=before, after=after)


def verify(run: Run) -> None:
    (result, *means), src, param = run.results, run.sources[0], run.case.param
    if param.prologue:
        src = param.prologue.apply(run.sources, param.stride)
    if param.planar_source:
        src = src.transpose(TO_NHWC).astype(param.planar_source)
        param = param._replace(planar_source=None)
    if first := param.expansion:
        with np.errstate(over="ignore"):
            p = first._problem(TensorSpec.of(src))
            src = reference.convolve(p, src, first.weight, first.bias).astype(src.dtype)
        param = param._replace(expansion=None)
    assert_conv_close(result, src, param, run.extras.get("residual"), kernel=run.kernel.name)
    if means:  # They are taken before the result is rounded.
        with np.errstate(invalid="ignore"):
            exact, size = (
                f(result.astype(float)).mean((1, 2), keepdims=True) for f in (np.array, abs)
            )
        limits = as_dtype(result.dtype).limits
        assert_within(means[0], exact, param.means, size * limits.eps + limits.smallest_subnormal)
