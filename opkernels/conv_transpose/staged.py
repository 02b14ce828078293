"""Run a transposed convolution on any device as a GEMM followed by col2im.

The GEMM multiplies each source pixel by every tap, so no inserted zero is ever multiplied. The
products are stored in the workspace, in the source's dtype. A window kernel then does the col2im:
each output gathers and sums the products that land on it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels import conv_gemm, transpose
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOATS
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel, Launch, choose, in_sequence
from opkernels._core.param import BorrowedWeights
from opkernels._core.tensor import Array, TensorSpec, dense_strides
from opkernels._kernels import strided, window
from opkernels._kernels.window.problem import Problem as Windows
from opkernels._kernels.window.problem import Table
from opkernels.conv_transpose.param import Param, Problem

ALIGNMENT = 256
PRODUCTS = "products"  # the `_pack` key of the GEMM's own Param


@dataclass(frozen=True, repr=False)
class Staged(Kernel):
    device: str
    family, name, dtypes = "conv_transpose", "conv_transpose_gemm", FLOATS

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        p, taps = problem, problem.y.taps * problem.x.taps
        layer = param._pack(PRODUCTS, lambda: as_layer(param))
        stages: list[Any] = [(conv_gemm._KERNELS, layer._problem(*p.sources))]
        if p.layout == "NHWC" and p.groups > 1:  # col2im needs each tap's channels contiguous.
            shape = (stages[0][1].pixels, p.groups, taps, p.group_out)
            stages.append(
                (
                    strided.KERNELS,
                    transpose.Param((0, 2, 1, 3))._problem(TensorSpec(shape, p.dtype)),
                )
            )
        stages.append((window.KERNELS, _col2im(p, stages[0][1].dst, param)))
        launches = [
            choose(kernels, stage, device.kind, device.traits).prepare(stage, layer, device)
            for kernels, stage in stages
        ]
        between = [stage.dst for _, stage in stages[:-1]]
        sizes = (round_up(operand.nbytes, ALIGNMENT) for operand in between)
        *starts, end = itertools.accumulate(sizes, initial=0)
        scratch = TensorSpec.bytes(max(launch.workspace for launch in launches))

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            inner = (device.part(workspace, *part) for part in zip(starts, between, strict=True))
            shared_scratch = device.part(workspace, end, scratch) if scratch.nbytes else None
            pairs = itertools.pairwise([src, *inner, dst])
            return in_sequence(
                *(
                    step.bind(*pair, shared_scratch)
                    for step, pair in zip(launches, pairs, strict=True)
                )
            )

        return Launch(bind, workspace=end + scratch.nbytes)


def as_layer(param: Param) -> conv_gemm.Param:
    """Return the 1×1 convolution that multiplies each pixel by every tap.

    Its output channels are ordered (group, tap, output) in NHWC, and (group, output, tap) in NCHW.
    """
    weight = param.weight.reshape(
        param.groups, len(param.weight) // param.groups, param.weight.shape[1], -1
    )
    filters = weight.transpose((0, 3, 2, 1) if param.layout == "NHWC" else (0, 2, 3, 1))
    return conv_gemm.Param(
        BorrowedWeights(filters.reshape(-1, weight.shape[1], 1, 1)),
        groups=param.groups,
        layout=param.layout,
    )


def _col2im(p: Problem, products: TensorSpec, param: Param) -> Windows:
    planes, pixels, taps = p.groups * p.group_out, p.maps[2:], (p.y.taps, p.x.taps)
    if p.layout == "NHWC":
        *pixel_steps, tap_y, tap_x, _ = dense_strides((*pixels, *taps, planes))
    else:
        tap_y, tap_x, *pixel_steps = dense_strides((*taps, *pixels))
    tables = []
    for axis, size, step, tap_step in zip(
        (p.y, p.x), pixels, pixel_steps, (tap_y, tap_x), strict=True
    ):
        present, pixel, tap = axis.readers(size)
        tables.append(Table.of(present, pixel * step + tap * tap_step))
    with np.errstate(over="ignore"):
        bias, slopes = (
            b"" if v is None else v.astype(np.float32).tobytes() for v in (param.bias, param.slope)
        )
    y, x = tables
    return Windows(
        "sum", products, p.maps.batch, planes, p.layout, y, x,
        bias=bias, activation=p.activation, slopes=slopes, pixel_stride=p.pixel_stride,
    )  # fmt: skip


KERNELS = tuple(map(Staged, ("cpu", "opencl", "cuda")))
