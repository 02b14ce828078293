"""This module packs CUDA kernel arguments. A kernel takes one struct, with arrays as addresses."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from opkernels._core import structs
from opkernels._core.structs import CType, Unsigned
from opkernels._core.tensor import Array

TensorMap = Annotated[bytes, CType("TensorMap", "128s", 64)]


def address(array: Array) -> int:
    """Return an array's address. None is a null pointer."""
    return 0 if array is None else array.data.ptr


def packer(arguments: Any) -> Callable[..., bytes]:
    """Return a function that takes the PER_CALL fields of a struct, and returns the struct's bytes.

    A PER_CALL pointer is passed as an address. The caller keeps the other arrays alive.
    """
    return structs.packer(arguments, address)


class Divisor(NamedTuple):
    """A divisor's magic number lets device code divide values below 2³¹ in three instructions."""

    value: Unsigned
    magic: Unsigned
    shift: Unsigned


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, -(-(1 << 31 + shift) // value), shift)
