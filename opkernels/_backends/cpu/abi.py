"""How Python hands arguments to a CPU kernel.

A kernel's parameters are integers, pointers and blocks. A block is a NamedTuple of the same,
laid out as 64-bit words. Annotations tell the compiler which is which.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from opkernels._core.integers import round_up

# Arrays in Python; in a kernel, pointers that can be indexed, added to and tested for null.
Floats: TypeAlias = Annotated[Any, "float32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]
Longs: TypeAlias = Annotated[Any, "int64"]
_WORD_AT, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def _address_in_struct(array: np.ndarray) -> int:
    """Read the data pointer, which follows the object's header in NumPy's C struct."""
    return _WORD_AT(id(array) + _HEADER).value


def _checked(quick: Callable[[np.ndarray], int]) -> Callable[[np.ndarray], int]:
    """Return `quick` if it agrees with NumPy, and otherwise NumPy's own slower way."""
    probe = np.zeros(4)
    if all(quick(array) == array.ctypes.data for array in (probe, probe[1:])):
        return quick
    return lambda array: array.ctypes.data


address = _checked(_address_in_struct)


def pack(block: Sequence[Any]) -> bytes:
    """The words of a block. None is a null pointer; the caller keeps the arrays alive."""
    words = [address(v) if isinstance(v, np.ndarray) else v or 0 for v in block]
    return struct.pack(f"{len(words)}q", *words)


def share_out(**sizes: int) -> dict[str, int]:
    """From the sizes of the parts of a thread's workspace, in floats: the `NAME_start` of each but
    the first, and the `share` that holds them all. Each starts on a pair of cache lines."""
    ends = itertools.accumulate(round_up(size, 32) for size in sizes.values())
    return dict(zip([*(f"{name}_start" for name in list(sizes)[1:]), "share"], ends, strict=True))


def flattened(block: Sequence[Any]) -> list[Any]:
    """With the fields of inner blocks in their place."""
    return [
        v for field in block for v in (flattened(field) if isinstance(field, tuple) else [field])
    ]
