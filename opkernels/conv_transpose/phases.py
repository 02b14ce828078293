"""Run a transposed convolution of any rank as forward convolutions, one for each phase.

A phase is the outputs whose positions are equal modulo the stride. They all use the same taps, on
neighbouring inputs, so no inserted zero is multiplied. Phases whose windows are alike share one
convolution, as its output channels. A copy then spreads each phase over the result.

With no stride there is one phase, whose convolution writes the result itself. Otherwise the work
goes in slabs of the batch or of the first axis, which bounds the workspace.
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

from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, FLOAT64, INT64
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel, Launch, choose
from opkernels._core.maps import LAYOUTS_BY_RANK, to_channels_last
from opkernels._core.param import BorrowedWeights
from opkernels._core.pipeline import DST, SRC, Buffer, Stage, chain, pipeline
from opkernels._core.sources import Source
from opkernels._core.tensor import Shape, TensorSpec, dense_strides
from opkernels._kernels import strided
from opkernels._kernels.conv import live
from opkernels._kernels.conv.param import Param as Layer
from opkernels._kernels.conv.problem import ONE_PIXEL
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.strided import Copy, StridedView
from opkernels.conv2d import choice
from opkernels.conv_transpose import fold
from opkernels.conv_transpose.param import Param, Problem

SLAB_BYTES = 32 << 20


class Window(NamedTuple):
    """Along one axis, output j of a convolution reads `taps` inputs from `first` + j on.

    Its phases lag behind that by up to `spare` outputs.
    """

    first: int
    taps: int
    dilation: int
    spare: int = 0


class Phase(NamedTuple):
    """A phase has a `start` in the result, a list of the filter's taps and a lag, for each axis."""

    start: Shape
    taps: tuple[Shape, ...]
    lags: Shape


class Slab(NamedTuple):
    images: range
    lines: range  # of a phase, along the first axis
    inputs: range  # of the source, along that axis


Windows = tuple[Window, ...]  # The outputs that no tap reaches have none.


@dataclass(frozen=True, repr=False)
class Phases(Kernel):
    device: str
    family, name, dtypes = "conv_transpose", "conv_transpose_gemm", ALL_FLOATS

    def cost(self, problem: Problem, traits: Any) -> float:
        return math.inf  # It takes every problem, and leaves to others those that they can run.

    def sources(self, problem: Problem) -> list[Source]:
        return [] if problem.border == "zeros" else [fold.source(self.device, problem)]

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        p = problem
        if p.border != "zeros":
            launches = self.prepare(p.padded(), param, device), fold.launch(p, device)
            return chain(launches, [p.padded().dst], device)
        classes, stages = _classes(p.axes), list[Stage]()

        @functools.cache
        def convolution(forward: Forward, windows: Windows) -> Launch:
            phases = classes[windows]
            key = Phases, *(phase.taps for phase in phases)
            layer = param._pack(key, lambda: _layer(param, phases, windows))
            return _kernel(p, forward, param, device).prepare(forward, layer, device)

        if all(a.stride == 1 and max(a.before, a.after) < a.reach for a in p.axes):
            (windows,), axes = classes, list(map(_unstrided, p.axes, p.sizes))
            launch = convolution(_forward(p, p.batch, axes, 1, p.layout), windows)
            return Launch(lambda src, dst, raw: launch.bind(src, dst, raw, None), launch.workspace)
        for slab in _slabs(p, classes):
            source = _source(p, slab, stages, device)
            for windows, phases in classes.items():
                axes, skips = _slab_axes(p, slab, windows)
                forward = _forward(p, len(slab.images), axes, len(phases))
                if copies := list(_spread(p, slab, phases, forward.dst.shape, skips)):
                    sums = Buffer("sums", forward.dst)
                    spread = _copy(forward.dst, p.dst.shape, copies, device, p.pixel_stride)
                    stages.append(Stage(convolution(forward, windows), source, sums))
                    stages.append(Stage(spread, sums, DST))
        return pipeline(stages, device)


def _kernel(p: Problem, forward: Forward, param: Param, device: Device) -> Kernel:
    methods = ("gemm", "direct", "winograd")[: 2 + p.may_transform]
    kernels = [kernel for method in methods for kernel in choice.kernels(method)]
    if param._live:
        return live.choose(kernels, forward, device)
    return choose(kernels, forward, device.kind, device.traits)


def _unstrided(a: Axis, size: int) -> Axis:
    before = a.reach - 1 - a.before
    return Axis(size, a.taps, 1, a.dilation, before, a.size + a.before - size)


def _source(p: Problem, slab: Slab, stages: list[Stage], device: Device) -> Buffer:
    """Return a slab's inputs as channels-last. Add a stage that copies them, if they need one."""
    spec = TensorSpec((len(slab.images), len(slab.inputs), *p.sizes[1:], p.channels), p.dtype)
    view = _channels_last(p, p.sources[0].shape, (slab.images[0], slab.inputs[0]))
    offset = view[0] * p.dtype.itemsize
    is_dense = p.channels_last and (len(slab.images) == 1 or len(slab.inputs) == p.sizes[0])
    if is_dense and offset % device.alignment == 0:
        return SRC._replace(spec=spec, offset=offset)
    gather = Copy(spec.shape, (StridedView.through(spec.shape), view))
    stages.append(
        Stage(_copy(p.sources[0], spec.shape, [gather], device), SRC, Buffer("slab", spec))
    )
    return stages[-1].dst


def _classes(axes: Sequence[Axis]) -> dict[Windows, list[Phase]]:
    """Return every phase, listed by its windows."""

    def along(a: Axis) -> Iterator[tuple[int, Shape, Window]]:
        for start in range(min(a.stride, a.size)):
            places = {tap: start + a.before - tap * a.dilation for tap in reversed(range(a.taps))}
            taps = tuple(tap for tap, place in places.items() if place % a.stride == 0)
            first = places[taps[0]] // a.stride if taps else 0
            dilation = a.dilation // math.gcd(a.dilation, a.stride)
            yield start, taps, Window(first, len(taps), dilation)

    def merged(a: Axis) -> Iterator[tuple[int, Shape, int, Window]]:
        """Give one window to the phases that have equally many taps."""
        phases, firsts = list(along(a)), defaultdict(list)
        for *_, window in phases:
            firsts[window.taps].append(window.first)
        for start, taps, window in phases:
            least, most = min(firsts[window.taps]), max(firsts[window.taps])
            lag = window.first - least
            yield start, taps, lag, window._replace(first=least, spare=most - least)

    classes: dict[Windows, list[Phase]] = defaultdict(list)
    for each in itertools.product(*map(merged, axes)):
        start, taps, lags, windows = zip(*each, strict=True)
        classes[windows if all(taps) else ()].append(Phase(start, taps, lags))
    return dict(classes)


def _layer(param: Param, phases: list[Phase], windows: Windows) -> Layer:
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
    layer = Layer(BorrowedWeights(filters), bias, slope=slope, **settings)
    return live.LiveParam(layer, param._live) if param._live else layer


def _slabs(p: Problem, classes: dict[Windows, list[Phase]]) -> Iterator[Slab]:
    lines, *others = (ceil_div(a.size, a.stride) for a in p.axes)
    channels = max(p.channels, max(map(len, classes.values())) * p.groups * p.group_out)
    room = max(SLAB_BYTES // (math.prod(others) * channels * p.dtype.itemsize), 1)
    images, count = max(room // lines, 1), ceil_div(lines, ceil_div(lines, room))
    down = [windows[0] for windows in classes if windows] or [Window(0, 1, 1)]
    least, most = min(down).first, max(w.first + w.spare + (w.taps - 1) * w.dilation for w in down)
    for image, line in itertools.product(range(0, p.batch, images), range(0, lines, count)):
        own = range(line, min(line + count, lines))
        start = min(max(line + least, 0), p.sizes[0] - 1)
        inputs = range(start, min(max(own.stop + most, start + 1), p.sizes[0]))
        yield Slab(range(image, min(image + images, p.batch)), own, inputs)


def _slab_axes(p: Problem, slab: Slab, windows: Windows) -> tuple[list[Axis], Shape | None]:
    """Return the axes of a slab's convolution, and how many unwanted outputs each starts with.

    With no windows, it has one output, which lies in the padding and stands for them all.
    """
    sizes = len(slab.inputs), *p.sizes[1:]
    counts = len(slab.lines), *(ceil_div(a.size, a.stride) for a in p.axes[1:])
    axes, skips = [Axis(size, stride=size + 1, before=1) for size in sizes], []
    for i, (first, taps, dilation, spare) in enumerate(windows):
        first += 0 if i else slab.lines[0] - slab.inputs[0]
        after = max(first + spare + counts[i] + (taps - 1) * dilation - sizes[i], 0)
        axes[i] = Axis(sizes[i], taps, 1, dilation, max(-first, 0), after)
        skips.append(max(first, 0))
    return axes, tuple(skips) or None


def _forward(p: Problem, batch: int, axes: list[Axis], phases: int, layout: str = "") -> Forward:
    """Return a convolution. With a `layout` it writes the result, and else channels-last sums."""
    (z, y, x), ins = (ONE_PIXEL, ONE_PIXEL, *axes)[-3:], p.channels // p.groups
    return Forward(
        batch, y, x, p.groups, ins, phases * p.group_out, p.dtype,
        layout or LAYOUTS_BY_RANK[len(axes)][1], p.activation, p.precision, z=z,
        pixel_stride=p.pixel_stride if layout else None, guarded=p.may_transform and ins == 1,
    )  # fmt: skip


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
        lags = map(operator.add, skips or (), phase.lags)
        first = i * p.group_out + sum(map(operator.mul, lags, steps))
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
