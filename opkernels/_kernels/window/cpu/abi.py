"""The arguments that cpu.py hands to cpu_kernel.py."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.window.sizes import Sizes

LANES = 16


class Buffers(NamedTuple):
    dst: Floats  # or another dtype
    src: Floats
    indices: Longs


class Taps(NamedTuple):
    """A table, one field at a time."""

    counts: Longs
    offsets: Longs
    weights: Floats
    numbers: Longs


class Arguments(NamedTuple):
    sizes: Sizes
    y: Taps
    x: Taps
    bias: Floats
    slopes: Floats
    fill: Floats
    lanes: Longs  # `area` times the number of each
    block_rows: int  # of a task, counted through the images
    block_channels: int
