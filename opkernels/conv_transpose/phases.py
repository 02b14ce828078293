"""Run a transposed convolution of any rank as forward convolutions, one for each phase.

A phase is the outputs whose positions are equal modulo the stride. They all use the same taps, on
neighbouring inputs, so no inserted zero is multiplied. Phases whose windows are alike share one
convolution, as its output channels. A copy then spreads each phase over the result.

The work goes in slabs of the batch or of the first axis, which bounds the workspace.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels import conv_direct, conv_gemm
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, FLOAT64, INT64
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch, choose
from opkernels._core.maps import LAYOUTS_BY_RANK, to_channels_last
from opkernels._core.param import BorrowedWeights
from opkernels._core.pipeline import DST, SRC, Buffer, Stage, pipeline
from opkernels._core.tensor import Shape, TensorSpec, dense_strides
from opkernels._kernels import strided
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.strided import Copy, StridedView
from opkernels.conv_transpose.param import Param, Problem

SLAB_BYTES = 32 << 20
_FORWARD_KERNELS = (*conv_gemm._KERNELS, *conv_direct._KERNELS)


class Window(NamedTuple):
    """Along one axis, output j of a phase reads `taps` inputs from `first` + j on."""

    first: int
    taps: int
    dilation: int


class Phase(NamedTuple):
    """A phase has a `start` in the result, and a list of the filter's taps, for each axis."""

    start: Shape
    taps: tuple[Shape, ...]


class Slab(NamedTuple):
    images: range
    lines: range  # of a phase, along the first axis
    inputs: range  # of the source, along that axis


Windows = tuple[Window, ...]  # The outputs that no tap reaches have none.


@dataclass(frozen=True, repr=False)
class Phases(Kernel):
    device: str
    family, name, dtypes = "conv_transpose", "conv_transpose_phases", ALL_FLOATS

    def cost(self, problem: Problem, traits: Any) -> float:
        return 1  # Where the GEMM with col2im can run, it takes fewer launches.

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        p, classes, stages = problem, _classes(problem.axes), []

        @functools.cache
        def convolution(forward: Forward, windows: Windows) -> Launch:
            phases = classes[windows]
            layer = param._pack((Phases, *phases), lambda: _layer(param, phases, windows))
            kernel = choose(_FORWARD_KERNELS, forward, device.kind, device.traits)
            return kernel.prepare(forward, layer, device)

        for slab in _slabs(p, classes):
            shape, source = (len(slab.images), len(slab.inputs), *p.sizes[1:], p.channels), SRC
            if not p.channels_last or shape != p.sources[0].shape:
                source = Buffer("slab", TensorSpec(shape, p.dtype))
                view = _channels_last(p, p.sources[0].shape, (slab.images[0], slab.inputs[0]))
                gather = Copy(shape, (StridedView.through(shape), view))
                stages.append(Stage(_copy(p.sources[0], shape, [gather], device), SRC, source))
            for windows, phases in classes.items():
                forward, skips = _forward(p, slab, windows, len(phases))
                if copies := list(_spread(p, slab, phases, forward.dst.shape, skips)):
                    sums = Buffer("sums", forward.dst)
                    spread = _copy(forward.dst, p.dst.shape, copies, device, p.pixel_stride)
                    stages.append(Stage(convolution(forward, windows), source, sums))
                    stages.append(Stage(spread, sums, DST))
        return pipeline(stages, device)


def _classes(axes: Sequence[Axis]) -> dict[Windows, list[Phase]]:
    """Return every phase, listed by its windows."""

    def along(a: Axis) -> Iterator[tuple[int, Shape, Window]]:
        for start in range(min(a.stride, a.size)):
            places = {tap: start + a.before - tap * a.dilation for tap in reversed(range(a.taps))}
            taps = tuple(tap for tap, place in places.items() if place % a.stride == 0)
            first = places[taps[0]] // a.stride if taps else 0
            yield (
                start,
                taps,
                Window(first, len(taps), a.dilation // math.gcd(a.dilation, a.stride)),
            )

    classes: dict[Windows, list[Phase]] = defaultdict(list)
    for each in itertools.product(*map(along, axes)):
        start, taps, windows = zip(*each, strict=True)
        classes[windows if all(taps) else ()].append(Phase(start, taps))
    return dict(classes)


def _layer(param: Param, phases: list[Phase], windows: Windows) -> conv_gemm.Param:
    """Return the forward layer, whose output channels are ordered (group, phase, output)."""
    weight = param.weight.reshape(param.groups, -1, *param.weight.shape[1:]).swapaxes(1, 2)
    if windows:
        picks: list[Any] = [(..., *np.ix_(*phase.taps)) for phase in phases]
        parts = [weight[each] for each in picks]
    else:
        parts = [np.zeros((*weight.shape[:3], *[1] * len(param.stride)))] * len(phases)
    filters = np.stack(parts, 1).reshape(-1, *parts[0].shape[2:])
    bias, slope = (
        None if values is None else np.tile(values.reshape(param.groups, -1), len(phases)).ravel()
        for values in (param.bias, param.slope)
    )
    settings: dict[str, Any] = {"groups": param.groups, "activation": param.activation}
    return conv_gemm.Param(BorrowedWeights(filters), bias, slope=slope, **settings)


def _slabs(p: Problem, classes: dict[Windows, list[Phase]]) -> Iterator[Slab]:
    lines, *others = (ceil_div(a.size, a.stride) for a in p.axes)
    channels = max(p.channels, max(map(len, classes.values())) * p.groups * p.group_out)
    room = max(SLAB_BYTES // (math.prod(others) * channels * p.dtype.itemsize), 1)
    images, count = max(room // lines, 1), ceil_div(lines, ceil_div(lines, room))
    down = [windows[0] for windows in classes if windows] or [Window(0, 1, 1)]
    least, most = min(down).first, max(w.first + (w.taps - 1) * w.dilation for w in down)
    for image, line in itertools.product(range(0, p.batch, images), range(0, lines, count)):
        own, start = (
            range(line, min(line + count, lines)),
            min(max(line + least, 0), p.sizes[0] - 1),
        )
        inputs = range(start, min(max(own.stop + most, start + 1), p.sizes[0]))
        yield Slab(range(image, min(image + images, p.batch)), own, inputs)


def _forward(p: Problem, slab: Slab, windows: Windows, phases: int) -> tuple[Forward, Shape | None]:
    """Return a slab's convolution, and how many unwanted outputs it starts each axis with.

    With no windows, it has one output, which lies in the padding and stands for them all.
    """
    sizes = len(slab.inputs), *p.sizes[1:]
    counts = len(slab.lines), *(ceil_div(a.size, a.stride) for a in p.axes[1:])
    axes, skips = [Axis(size, stride=size + 1, before=1) for size in sizes], []
    for i, (first, taps, dilation) in enumerate(windows):
        first += 0 if i else slab.lines[0] - slab.inputs[0]
        after = max(first + counts[i] + (taps - 1) * dilation - sizes[i], 0)
        axes[i] = Axis(sizes[i], taps, 1, dilation, max(-first, 0), after)
        skips.append(max(first, 0))
    z, y, x = (ONE_PIXEL, ONE_PIXEL, *axes)[-3:]
    forward = Forward(
        len(slab.images), y, x, p.groups, p.channels // p.groups, phases * p.group_out, p.dtype,
        LAYOUTS_BY_RANK[len(axes)][1], p.activation, "exact", z=z,
    )  # fmt: skip
    return forward, tuple(skips) or None


def _spread(
    p: Problem, slab: Slab, phases: list[Phase], shape: Shape, skips: Shape | None
) -> Iterator[Copy]:
    """Yield the copy of each phase from sums of this shape. With no `skips`, it broadcasts."""
    image, *steps, _ = dense_strides(shape)
    steps, strides = steps if skips else [0] * len(steps), [a.stride for a in p.axes]
    for i, phase in enumerate(phases):
        corner = phase.start[0] + slab.lines[0] * strides[0], *phase.start[1:]
        box = [ceil_div(a.size - at, a.stride) for a, at in zip(p.axes, corner, strict=True)]
        box[0] = min(box[0], len(slab.lines))
        start, (*outer, channel), _ = _channels_last(
            p, p.dst.shape, (slab.images[0], *corner), strides
        )
        first = i * p.group_out + sum(map(operator.mul, skips or (), steps))
        views = (
            StridedView(start, (*outer, p.group_out * channel, channel)),
            StridedView(first, (image, *steps, len(phases) * p.group_out, 1)),
        )
        if min(box) > 0:
            yield Copy((len(slab.images), *box, p.groups, p.group_out), views)


def _channels_last(
    p: Problem, shape: Shape, corner: Shape, steps: Sequence[int] = ()
) -> StridedView:
    """Return a view of the source or the result, with its channels as the last axis."""
    dense = StridedView.through(shape)
    strides = (dense if p.channels_last else dense.along(to_channels_last(len(shape)))).steps
    scaled = itertools.zip_longest(strides, (1, *steps), fillvalue=1)
    return StridedView(sum(map(operator.mul, corner, strides)), tuple(map(math.prod, scaled)))


def _copy(
    src: TensorSpec, shape: Shape, copies: list[Copy], device: Device, stride: int | None = None
) -> Launch:
    bits = src._replace(dtype=INT64) if src.dtype == FLOAT64 else src  # No copy takes float64.
    problem = strided.problem([bits], [shape], copies).with_pixel_stride(stride)
    return choose(strided.KERNELS, problem, device.kind, device.traits).prepare(
        problem, None, device
    )


KERNELS = tuple(map(Phases, ("cpu", "opencl", "cuda")))
