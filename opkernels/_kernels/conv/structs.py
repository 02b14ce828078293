"""This module defines the structs that describe a convolution to the CUDA and OpenCL kernels."""

from typing import NamedTuple

from opkernels._core import activations, geometry
from opkernels._core.quantised import Arithmetic, Rounding
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.quant import Requantisation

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
    src_zero: int  # This and the next two are for uint8: see `Requantisation`.
    rounding: Rounding
    residual: Arithmetic
    # Only a build with VOLUME reads the first two, and only one with BORDERED the last.
    z: Axis
    result_planes: int
    border: int

    @classmethod
    def of(cls, p: Problem) -> "Conv":
        z, (rounding, _, residual) = p.folded or p.z, p.requantisation or Requantisation()
        return cls(
            Axis.of(p.y), Axis.of(p.x), p.planes, p.groups, p.group_in, p.group_out,
            p.src_pixel_stride, p.out_pixel_stride, p.channels_last,
            activations.selector(p.activation), p.src_zero, rounding, residual or Arithmetic(),
            Axis.of(z), p.result_planes or z.out, geometry.BORDERS.index(p.border),
        )  # fmt: skip


def common_defines(p: Problem) -> dict[str, object]:
    """Return the macros that every convolution kernel is built with, apart from its activations."""
    table = p.requantisation and p.requantisation.table
    return {
        "ELEMENT": p.dtype, "QUANTISED": p.quantised, "RESIDUAL_LAST": p.residual_last,
        "VOLUME": p.is_volume or p.folded is not None, "BORDERED": p.border != "zeros",
        "DOUBLES": p.dtype == "float64", "LOOKS_UP": bool(table),
        "TAKES_RESIDUAL": p.adds_bytes or not p.quantised,
    }  # fmt: skip
