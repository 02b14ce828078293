"""This module defines the structs that describe a convolution to the CUDA and OpenCL kernels."""

from typing import NamedTuple

from opkernels._core import activations, geometry
from opkernels._kernels.conv import quant
from opkernels._kernels.conv.problem import Problem

# The accumulators are added to the totals every CHUNK products, to limit rounding error.
CHUNK = 256


class Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    dilation: int
    before: int  # the padding before the first pixel
    out: int

    @classmethod
    def of(cls, a: geometry.Axis) -> "Axis":
        return cls(a.size, a.taps, a.stride, a.dilation, a.before, a.out)


class Conv(NamedTuple):
    y: Axis
    x: Axis
    batch: int  # In three dimensions, this counts the planes of the result.
    groups: int
    group_in: int
    group_out: int
    src_pixel_stride: int  # In NCHW, this and the next are the arrays' channel counts.
    out_pixel_stride: int
    channels_last: bool
    activation: int  # an index into the activations that the kernel was compiled with
    # A uint8 kernel requantizes with these zero points and clamps to these limits.
    src_zero: int
    dst_zero: int
    clamp_min: int
    clamp_max: int
    # Only a build with VOLUME reads the first two, and only one with BORDERED the last.
    z: Axis
    result_planes: int
    border: int

    @classmethod
    def of(cls, p: Problem) -> "Conv":
        z = p.folded or p.z
        return cls(
            Axis.of(p.y), Axis.of(p.x), p.planes, p.groups, p.group_in, p.group_out,
            p.src_pixel_stride, p.out_pixel_stride, p.channels_last,
            activations.selector(p.activation), *zero_points_and_limits(p),
            Axis.of(z), p.result_planes or z.out, geometry.BORDERS.index(p.border),
        )  # fmt: skip


def common_defines(p: Problem) -> dict[str, object]:
    """Return the macros that every convolution kernel is built with, apart from its activations."""
    return {
        "ELEMENT": p.dtype, "QUANTISED": p.quantised, "RESIDUAL_LAST": p.residual_last,
        "VOLUME": p.is_volume or p.folded is not None, "BORDERED": p.border != "zeros",
        "DOUBLES": p.dtype == "float64",
    }  # fmt: skip


def zero_points_and_limits(p: Problem) -> tuple[int, int, int, int]:
    """Return the zero points of the source and the result, and the result's clamping range."""
    src, dst = p.src_quantisation, p.dst_quantisation
    if src is None or dst is None:
        return 0, 0, 0, 0
    return src.zero_point, dst.zero_point, *quant.limits(dst, p.activation)
