"""The checker's cases for convolution, and its judgement of them."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st

from opkernels.conv.accuracy import assert_conv_close
from opkernels.conv.param import Param
from opkernels.conv.problem import ACTIVATIONS, Axis
from opkernels.runtime.kernel import Kernel
from opkernels.testing.case import Case
from opkernels.testing.sizes import near

PRODUCTS = 2e7  # in a case, at most about; the reference is slow


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """A convolution kernel's `tile` is (pixels, output channels, input channels)."""
    pixels, width, depth = kernel.tile or (4, 4, 4)
    groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
    group_out, group_in = draw(near(width)), draw(near(depth) | near(16))
    in_a_row = draw(st.booleans())  # so that the count of pixels lands on a tile's edge
    y = draw(_axis(st.just(1) if in_a_row else st.integers(1, 12)))
    x = draw(_axis(near(pixels) if in_a_row else st.integers(1, 20)))
    if draw(st.integers(0, 4)) == 0:
        y, x = Axis(y.out), Axis(x.out)
    batch = draw(st.sampled_from([1, 1, 2, 5]))
    per_input = batch * y.out * x.out * y.taps * x.taps * groups * group_out
    group_in = min(group_in, max(int(PRODUCTS / per_input), depth if depth <= 64 else 1))

    seed = draw(st.integers(0, 2**16))
    rng, channels = np.random.default_rng(seed), groups * group_out
    weight = rng.standard_normal((channels, group_in, y.taps, x.taps), np.float32)
    activation, layout = draw(st.sampled_from(ACTIVATIONS)), draw(st.sampled_from(["NHWC", "NCHW"]))
    param = Param(
        weight * np.float32(3 / np.sqrt(weight[0].size)),  # so that ReLU6 clips some results
        rng.standard_normal(channels, np.float32) if draw(st.booleans()) else None,
        stride=(y.stride, x.stride),
        padding=((y.before, y.after), (x.before, x.after)),
        dilation=(y.dilation, x.dilation),
        groups=groups,
        activation=activation,
        slope=rng.uniform(-1, 1, channels) if activation == "leaky_relu" else None,
        layout=layout,
    )
    sizes = {"N": batch, "C": groups * group_in, "H": y.size, "W": x.size}
    return Case(
        param,
        tuple(sizes[axis] for axis in layout),
        draw(st.sampled_from(dtypes)),
        seed,
        extras=("residual",) * draw(st.booleans()),
        nonfinite=draw(st.integers(0, 3)) == 3,
    )


@st.composite
def _axis(draw: st.DrawFn, outputs: st.SearchStrategy[int]) -> Axis:
    taps, stride = (
        draw(st.sampled_from([1, 3, 3, 2, 5, 7, 11])),
        draw(st.sampled_from([1, 1, 1, 2, 3])),
    )
    axis = Axis(1, taps, stride, draw(st.sampled_from([1, 1, 1, 2, 13])))
    padded = (draw(outputs) - 1) * stride + axis.reach + draw(st.integers(0, stride - 1))
    before = draw(st.integers(0, min(axis.reach + 1, padded - 1)))
    after = draw(st.integers(0, min(axis.reach + 1, padded - 1 - before)))
    return axis._replace(size=padded - before - after, before=before, after=after)


def judge(
    case: Case, results: list[np.ndarray], sources: list[np.ndarray], extras: dict[str, np.ndarray]
) -> None:
    assert_conv_close(results[0], sources[0], case.param, extras.get("residual"))
