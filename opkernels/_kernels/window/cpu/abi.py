"""This module defines the arguments that launcher.py passes to kernel.py."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import ByteConstants, Floats, Longs
from opkernels._kernels.window.sizes import Sizes

LANES = 16


class Buffers(NamedTuple):
    dst: Floats  # The kernel casts `dst` and `src` to their real dtypes.
    src: Floats
    indices: Longs


class Taps(NamedTuple):
    """This is a `Table` as a struct of arrays."""

    counts: Longs  # taps present for each output
    offsets: Longs
    weights: Floats
    numbers: Longs


class Arguments(NamedTuple):
    sizes: Sizes
    y: Taps
    x: Taps
    fill: Floats
    lane_offsets: Longs  # each SIMD lane's number times `area`
    block_rows: int  # output rows per task, which may span images
    block_columns: int
    block_channels: int
    constants: ByteConstants
