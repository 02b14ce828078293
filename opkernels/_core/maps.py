"""This module describes the sizes of a batch of feature maps, independently of their layout."""

from collections.abc import Sequence
from typing import NamedTuple

from opkernels._core.tensor import Shape

# For each number of spatial axes, these are the channels-first and the channels-last layout.
LAYOUTS_BY_RANK = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
LAYOUTS = LAYOUTS_BY_RANK[2]


def is_channels_last(layout: str) -> bool:
    return layout[-1] == "C"


def to_channels_last(ndim: int) -> Shape:
    """Return the permutation for `transpose`. `to_channels_first` gives its inverse."""
    return 0, *range(2, ndim), 1


def to_channels_first(ndim: int) -> Shape:
    return 0, ndim - 1, *range(1, ndim - 1)


TO_NHWC, TO_NCHW = to_channels_last(4), to_channels_first(4)


def split_shape(shape: Shape, layout: str) -> tuple[int, int, Shape]:
    """Return the batch, the channels and the spatial sizes of a source."""
    if len(shape) != len(layout):
        count = ("three", "four", "five")[len(layout) - 3]
        raise ValueError(f"src must have {count} axes ({layout}), not shape {shape}")
    channels, sizes = (shape[-1], shape[1:-1]) if layout[-1] == "C" else (shape[1], shape[2:])
    if not all(sizes):
        sides = ("long", "high and wide", "deep, high and wide")[len(sizes) - 1]
        raise ValueError(f"src must be at least one pixel {sides}, not {'×'.join(map(str, sizes))}")
    return shape[0], channels, sizes


def joined_shape(batch: int, channels: int, sizes: Sequence[int], layout: str) -> Shape:
    return (batch, *sizes, channels) if layout[-1] == "C" else (batch, channels, *sizes)


class Maps(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, shape: Shape, layout: str) -> "Maps":
        batch, channels, sizes = split_shape(shape, layout)
        return cls(batch, channels, *sizes)

    def shape(self, layout: str) -> Shape:
        return joined_shape(*self[:2], self[2:], layout)
