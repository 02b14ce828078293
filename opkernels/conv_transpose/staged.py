"""Run a transposed convolution on any device as a GEMM followed by col2im.

The GEMM multiplies each source pixel by every tap, so no inserted zero is ever multiplied. The
products are stored in the workspace. A window kernel then does the col2im: each output gathers and
sums the products that land on it.

The products are parts of a sum, so they must stay float32. A 16-bit source is therefore widened
first, unless each output has exactly one product. Then the GEMM's epilogue finishes the outputs,
and the col2im only moves them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkernels import conv_gemm, transpose
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32, FLOATS, DType
from opkernels._core.kernel import Kernel, Launch, choose
from opkernels._core.maps import LAYOUTS, is_channels_last
from opkernels._core.param import BorrowedWeights
from opkernels._core.pipeline import chain
from opkernels._core.tensor import TensorSpec, dense_strides
from opkernels._kernels import strided, window
from opkernels._kernels.window.problem import Problem as Windows
from opkernels._kernels.window.problem import Table
from opkernels.conv_transpose.param import Param, Problem

PRODUCTS = "products"  # the start of the `_pack` key of the GEMM's own Param
_WIDEN = transpose.Param((0, 1, 2, 3), dtype=FLOAT32)


@dataclass(frozen=True, repr=False)
class Staged(Kernel):
    device: str
    family, name, dtypes = "conv_transpose", "conv_transpose_gemm", FLOATS

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return "it takes one or two dimensions" if len(problem.axes) > 2 else None

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        p, taps = problem.as_image(), math.prod(axis.taps for axis in problem.axes)
        (source,), finishes = p.sources, p.dtype != FLOAT32 and _has_one_product(p)
        stages: list[Any] = []
        if p.dtype != FLOAT32 and not finishes:
            stages.append((strided.KERNELS, _WIDEN._problem(source)))
            source = source._replace(dtype=FLOAT32)
        layer = param._pack(
            (PRODUCTS, p.dtype, finishes), lambda: as_layer(param, p.dtype, finishes)
        )
        gemm = layer._problem(source)
        if device.kind == "cpu":  # Unlike TF32, the matrix unit's fast products are not exact.
            gemm = replace(gemm, precision="exact")
        stages.append((conv_gemm._KERNELS, gemm))
        if p.layout == "NHWC" and p.groups > 1:  # col2im needs each tap's channels contiguous.
            grouped = TensorSpec((gemm.pixels, p.groups, taps, p.group_out), source.dtype)
            stages.append((strided.KERNELS, transpose.Param((0, 2, 1, 3))._problem(grouped)))
        col2im = _col2im(p, gemm.dst)
        stages.append((window.KERNELS, col2im if finishes else _with_epilogue(col2im, param)))
        launches = [
            choose(kernels, stage, device.kind, device.traits).prepare(stage, layer, device)
            for kernels, stage in stages
        ]
        return chain(launches, [stage.dst for _, stage in stages[:-1]], device)


def _has_one_product(p: Problem) -> bool:
    readers = (axis.readers(size)[0] for axis, size in zip(p.axes, p.sizes, strict=True))
    return all((present.sum(1) == 1).all() for present in readers)


@np.errstate(over="ignore")
def as_layer(param: Param, dtype: DType = FLOAT32, finishes: bool = False) -> conv_gemm.Param:
    """Return the 1×1 convolution that multiplies each pixel by every tap.

    Its output channels are ordered (group, tap, output) in NHWC, and (group, output, tap) in NCHW.
    If it `finishes` the outputs, it has the bias and the activation. Otherwise it runs in float32,
    on weights that are rounded to `dtype`. TF32 holds 16-bit floats exactly.
    """
    weight = param.weight.reshape(
        param.groups, len(param.weight) // param.groups, param.weight.shape[1], -1
    )
    layout = LAYOUTS[is_channels_last(param.layout)]
    order = (0, 3, 2, 1) if layout == "NHWC" else (0, 2, 3, 1)
    filters = weight.transpose(order).reshape(-1, weight.shape[1], 1, 1)

    def for_each_tap(values: np.ndarray | None) -> np.ndarray | None:
        if values is None:
            return None
        spread = values.reshape(param.groups, 1, -1, 1).repeat(weight.shape[3], 3)
        return spread.transpose(order).ravel()

    settings: dict[str, Any] = {"groups": param.groups, "layout": layout}
    if finishes:
        settings |= {"bias": for_each_tap(param.bias), "slope": for_each_tap(param.slope)}
        settings["activation"] = param.activation
    elif dtype != FLOAT32:
        filters, settings["precision"] = filters.astype(dtype), "fast"
    return conv_gemm.Param(BorrowedWeights(filters), **settings)


def _col2im(p: Problem, products: TensorSpec) -> Windows:
    planes, pixels, taps = p.groups * p.group_out, p.sizes, [axis.taps for axis in p.axes]
    if p.layout == "NHWC":
        *pixel_steps, tap_y, tap_x, _ = dense_strides((*pixels, *taps, planes))
    else:
        tap_y, tap_x, *pixel_steps = dense_strides((*taps, *pixels))
    tables = []
    for axis, size, step, tap_step in zip(p.axes, pixels, pixel_steps, (tap_y, tap_x), strict=True):
        present, pixel, tap = axis.readers(size)
        tables.append(Table.of(present, pixel * step + tap * tap_step))
    y, x = tables
    return Windows(
        "sum", products, p.batch, planes, p.layout, y, x,
        pixel_stride=p.pixel_stride, result_dtype=p.dtype,
    )  # fmt: skip


@np.errstate(over="ignore")
def _with_epilogue(col2im: Windows, param: Param) -> Windows:
    bias, slopes = (
        b"" if v is None else v.astype(np.float32).tobytes() for v in (param.bias, param.slope)
    )
    return replace(col2im, bias=bias, activation=param.activation, slopes=slopes)


KERNELS = tuple(map(Staged, ("cpu", "opencl", "cuda")))
