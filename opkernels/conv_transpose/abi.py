"""fold.py passes these arguments to its kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Longs


class Axis(NamedTuple):
    """The table lists the padded places of pixel i from `table[first + i]` to the next's start."""

    size: int
    padded: int
    first: int


class Fold(NamedTuple):
    table: Longs
    z: Axis
    y: Axis
    x: Axis
    inner: int
