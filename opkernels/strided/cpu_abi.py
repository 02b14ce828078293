"""The arguments that cpu.py hands to cpu_kernel.py."""

from typing import NamedTuple

from opkernels.runtime.cpu.abi import Floats, Longs

LANES, SQUARE = 16, 8
SHARE = 16  # words of workspace for each thread


class Arguments(NamedTuple):
    # The box is `sheets` of rows by columns, and a task takes a block of each of the three.
    sheets: int
    rows: int
    columns: int
    block_sheets: int
    block_rows: int
    block_columns: int
    axes: int  # that the sheets are counted along
    sizes: Longs

    walks: int
    starts: Longs  # one of each of these for each walk
    row_steps: Longs
    column_steps: Longs
    steps: Longs  # (axes, walks)

    links: int  # see Move.links
    functions: Longs
    taken: Longs
    values: Floats
