"""CUDA's side of kernel arguments: every kernel takes one struct, with addresses for its arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opkernels._core import structs
from opkernels._core.structs import Unsigned
from opkernels._core.tensor import Array


def address(array: Array) -> int:
    """Return an array's address. None is a null pointer."""
    return 0 if array is None else array.data.ptr


def packer(arguments: Any) -> Callable[..., bytes]:
    """Return a function from the PER_CALL fields of a struct to its bytes.

    A pointer among those is given as its address. The caller keeps the other arrays alive.
    """
    return structs.packer(arguments, address)


class Divisor(NamedTuple):
    """A number that device code can divide by in three instructions, for dividends below 2³¹."""

    value: Unsigned
    magic: Unsigned
    shift: Unsigned


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, -(-(1 << 31 + shift) // value), shift)
