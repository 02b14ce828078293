"""This module defines a window problem's sizes in the form that every device's kernel takes."""

from typing import NamedTuple

from opkernels._core.structs import Index


class Sizes(NamedTuple):
    images: Index
    channels: Index
    pixel_stride: Index  # of the output, in elements
    image: Index  # elements per source image
    area: Index  # pixels per plane, for computing indices
    rows: Index  # of the output
    taps_y: Index
    columns: Index  # of the output
    taps_x: Index
