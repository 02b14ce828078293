"""This module defines the arguments that launcher.py passes to the kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import ByteConstants, Bytes, Floats, Longs
from opkernels._kernels.strided.copies import MAX_SOURCES

LANES, SQUARE = 16, 8
TILE = 1024  # maximum floats per tile
TILE_PITCH = TILE + 2 * LANES
# A thread's workspace holds each view's start offset and then one tile per source. These two sizes
# are in 64-bit words.
OFFSET_WORDS = 16
WORDS_PER_THREAD = OFFSET_WORDS + MAX_SOURCES * TILE_PITCH // 2


class Arguments(NamedTuple):
    # The copy is a batch of matrices. A task takes a block of matrices, rows and columns.
    matrices: int
    rows: int
    columns: int
    block_matrices: int
    block_rows: int
    block_columns: int
    axes: int  # number of outer axes, which index the matrices
    sizes: Longs  # of the outer axes

    views: int
    starts: Longs  # This field and the next three have one entry per view.
    row_steps: Longs
    column_steps: Longs
    dtypes: Longs  # See `Problem.dtype_codes`.
    steps: Longs  # (axes, views)

    ops: int  # See `Copy.encoded_chain`.
    functions: Longs
    operand_views: Longs
    values: Floats  # each op's scalar operand, broadcast to a whole vector

    ufunc: int  # See `Problem.encoded_ufunc`.
    fill: int

    constants: ByteConstants  # of a byte op
    table: Bytes
