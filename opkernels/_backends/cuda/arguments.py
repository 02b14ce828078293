"""The bytes of a kernel's one struct."""

import struct

from opkernels._core.device import Array


def pointers(*arrays: Array) -> bytes:
    """The addresses of `arrays` as fields. None is a null pointer."""
    return struct.pack(f"{len(arrays)}Q", *[0 if a is None else a.data.ptr for a in arrays])


def ints(*values: int) -> bytes:
    """32-bit fields, none negative, filled up to a multiple of 8 bytes."""
    words = [*values] + [0] * (len(values) % 2)
    return struct.pack(f"{len(words)}I", *words)


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor`, from kernels_cuda/common/numbers.cuh."""
    shift = (value - 1).bit_length()
    return value, -(-(1 << 31 + shift) // value), shift
