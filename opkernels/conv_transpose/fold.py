"""Add the gradient of each pixel of a border to that of the pixel which it repeats."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._core.device import Accelerator, Device
from opkernels._core.dtypes import FLOAT64
from opkernels._core.geometry import bordered
from opkernels._core.kernel import Launch
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels.conv_transpose.abi import Axis, Fold
from opkernels.conv_transpose.param import Problem

GROUP = 128


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("ELEMENT")]
    src: Annotated[Array, CType.pointer("const ELEMENT")]
    table: Annotated[Array, CType.pointer("const Index")]  # See `Axis`.
    z: Axis
    y: Axis
    x: Axis
    inner: Index
    items: Index


def source(kind: str, p: Problem) -> Source:
    return Source.of(f"conv/fold{SUFFIXES[kind]}", ELEMENT=p.dtype, DOUBLES=p.dtype == FLOAT64)


def launch(p: Problem, device: Device) -> Launch:
    """Return the launch whose source is the gradient of the padded array."""
    inner, items = p.groups * p.group_out if p.channels_last else 1, math.prod(p.dst.shape)
    parts, axes = list[np.ndarray](), []
    for a in (ONE_PIXEL, ONE_PIXEL, *p.axes)[-3:]:
        repeated = bordered(np.arange(a.padded) - a.before, a.size, p.border)
        first = sum(map(len, parts))
        ends = np.cumsum([first + a.size + 1, *np.bincount(repeated)])
        parts += ends, np.argsort(repeated, kind="stable")
        axes.append(Axis(a.size, a.padded, first))
    (z, y, x), table = axes, device.constant(np.concatenate(parts).astype(np.int64))
    if isinstance(device, Accelerator):
        arguments = Arguments(PER_CALL, PER_CALL, table, z, y, x, inner, items)
        bind = device.binder(source(device.kind, p), items, GROUP, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))
    isa, threads, _ = device.traits
    kernel = compiler.function(
        f"{__package__}.fold_kernel:fold", isa, p.dtype, 16 if inner > 1 else 1
    )
    planes = items // (inner * y.size * x.size)
    return Launch(Parallel(kernel, Fold(table, z, y, x, inner), planes, threads).bind)
