"""The sizes of a window problem, in the form that every device's kernel takes."""

from typing import NamedTuple

from opkernels._core.structs import Index


class Sizes(NamedTuple):
    images: Index
    channels: Index
    pixel_stride: Index  # This is the result's.
    image: Index  # This counts the elements of a source image.
    area: Index
    period: Index  # After so many images, the bias starts again.
    rows: Index
    taps_y: Index
    columns: Index
    taps_x: Index
