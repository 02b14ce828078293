"""This module describes the sizes of a batch of feature maps, independently of their layout."""

from typing import NamedTuple

from opkernels._core.tensor import Shape

LAYOUTS = ("NCHW", "NHWC")
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)  # axis permutations for `transpose`


class Maps(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, shape: Shape, layout: str) -> "Maps":
        if len(shape) != 4:
            raise ValueError(f"src must have four axes ({layout}), not shape {shape}")
        maps = cls(*shape) if layout == "NCHW" else cls(shape[0], shape[3], shape[1], shape[2])
        if not (maps.height and maps.width):
            raise ValueError(
                f"src must be at least one pixel high and wide, not {maps.height}×{maps.width}"
            )
        return maps

    def shape(self, layout: str) -> Shape:
        batch, channels, height, width = self
        return tuple(self) if layout == "NCHW" else (batch, height, width, channels)
