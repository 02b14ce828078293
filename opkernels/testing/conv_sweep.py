"""This module lists convolutions that try every setting, which random cases may fail to do."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.geometry import BORDERS, Axis
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel
from opkernels._core.maps import LAYOUTS_BY_RANK, joined_shape
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.quant import Quant
from opkernels.testing.case import Case


class Settings(NamedTuple):
    dtype: str
    layout: str
    outputs: tuple[int, int]
    groups: int
    group_in: int
    group_out: int
    taps_y: int
    taps_x: int
    stride_y: int = 1
    stride_x: int = 1
    dilation_y: int = 1
    dilation_x: int = 1
    padding_y: tuple[int, int] = (0, 0)
    padding_x: tuple[int, int] = (0, 0)
    batch: int = 1
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    pitch: int = 0
    z: tuple[Axis, ...] = ()  # a third axis
    border: str = "zeros"

    def case(self) -> Case:
        rng, channels = np.random.default_rng(0), self.groups * self.group_out
        shape = channels, self.group_in, *(a.taps for a in self.z), self.taps_y, self.taps_x
        spread, quantised = np.sqrt(np.prod(shape[1:])), self.dtype == "uint8"
        weight, bias = rng.standard_normal(shape) / spread, rng.standard_normal(channels)
        quant = None
        if quantised:
            weight, bias = rng.integers(-128, 128, shape, np.int8), (999 * bias).astype(np.int32)
            quant = Quant(src=(1 / 16, 120), weight=(0.01 / spread, 0), dst=(1 / 16, 100))
        y, x = (
            Axis.transposed(
                self.outputs[0], self.taps_y, self.stride_y, self.dilation_y, self.padding_y
            ),
            Axis.transposed(
                self.outputs[1], self.taps_x, self.stride_x, self.dilation_x, self.padding_x
            ),
        )
        sizes, _, stride, dilation, before, after = zip(*self.z, y, x, strict=True)
        layout = LAYOUTS_BY_RANK[len(sizes)][self.layout == "NHWC"]
        padding = list(zip(before, after, strict=True))
        param = Param(
            weight, bias if self.bias else None, stride=stride, padding=padding,
            padding_mode=self.border, dilation=dilation, groups=self.groups, layout=layout,
            activation=self.activation, quant=quant,
        )  # fmt: skip
        sides = [max(n, 1) for n in sizes]
        shape = joined_shape(self.batch, self.groups * self.group_in, sides, layout)
        extras = ("residual",) * (self.residual and not quantised)
        return Case(param, shape, self.dtype, extras=extras, pitch=self.pitch)


def cases(kernel: Kernel, accepts: Callable[[Case], bool]) -> Iterator[Case]:
    """Yield a case with all the settings that the kernel accepts together, then one with each."""
    plain = next((s for s in _plainest(kernel) if accepts(s.case())), None)
    if plain is None:
        return
    changes: list[dict[str, Any]] = [
        {"dilation_y": 2, "dilation_x": 2}, {"stride_y": 2, "stride_x": 2},
        {"groups": plain.groups + 2}, {"padding_y": (1, 1), "padding_x": (1, 1)},
        {"dilation_y": 3}, {"dilation_x": 4}, {"stride_y": 3}, {"stride_x": 4},
        {"padding_y": (2, 0)}, {"padding_x": (1, 3)}, {"taps_x": plain.taps_x + 1},
        {"batch": 3}, {"bias": True}, {"residual": True}, {"activation": "relu"}, {"pitch": 1},
    ]  # fmt: skip
    combined = plain
    for change in changes:
        if accepts((changed := combined._replace(**change)).case()):
            combined = changed
    variants = (
        combined,
        combined._replace(z=(Axis(5, 3, 2, 2, 2, 1),)),
        combined._replace(z=(Axis(3, 2, 1, 1, 1, 4),), layout="NCHW", border="reflect"),
        *(plain._replace(**change) for change in changes),
        combined._replace(layout="NCHW"),
        *(combined._replace(dtype=dtype) for dtype in kernel.dtypes),
        *(combined._replace(border=border) for border in BORDERS),
    )
    yield from filter(accepts, (settings.case() for settings in dict.fromkeys(variants)))


def _plainest(kernel: Kernel) -> Iterator[Settings]:
    """Yield simple convolutions, in which a window of several taps comes first."""
    needs, pack = kernel.needs, kernel.needs.get("packs", 1)
    (taps_y, stride_y, *_), (taps_x, stride_x, *_) = (
        (*needs.get(axis, ()), None, None) for axis in "yx"
    )
    dense, depthwise = (1, round_up(3, pack), round_up(5, pack)), (round_up(5, pack), 1, 1)
    choices = dense, depthwise, (32, 1, 1), (1, 64, 64), (2, 16, 16)
    for outputs, taps, dtype, channels, layout in itertools.product(
        [(6, 7), (1, 1)], [3, 5, 2, 7, 1], kernel.dtypes, choices, ["NHWC", "NCHW"]
    ):
        yield Settings(
            dtype, layout, outputs, *channels,
            taps_y or taps, taps_x or taps, stride_y or 1, stride_x or 1,
        )  # fmt: skip
