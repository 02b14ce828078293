"""This module defines the arguments that launcher.py passes to both kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.gemm.problem import Product


class Buffers(NamedTuple):
    a: Floats  # The kernel casts the arrays to their real dtypes.
    b: Floats
    dst: Floats
    workspace: Floats


class Arguments(NamedTuple):
    product: Product
    batch: Longs  # a BatchAxis for each axis
    batch_axes: int
    scale: Floats
    block_rows: int
    block_columns: int  # a whole number of panels
    down: int  # blocks down a product
    across: int
    staged_pitch: int  # between the staged lines or planes of `a`, or 0 if `a` is read in place
    offsets: Longs  # from the start of a row's chunk of `a` to each of its elements; null for AMX

    # The workspace of one thread holds a panel of `b`, the staged `a` and the totals.
    staged_start: int
    totals_start: int
    share: int
