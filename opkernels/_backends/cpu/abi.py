"""This module defines how Python passes arguments to a CPU kernel.

A kernel's parameters are integers, pointers and blocks. A block is an argument struct: a NamedTuple
of integers, pointers and nested blocks, laid out as 64-bit words. The compiler takes each type from
its annotation.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from opkernels._core.integers import round_up
from opkernels._core.quantised import Arithmetic

# These are arrays in Python. A kernel sees pointers, which it can index, offset and test for null.
Floats: TypeAlias = Annotated[Any, "float32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]
Longs: TypeAlias = Annotated[Any, "int64"]
Doubles: TypeAlias = Annotated[Any, "float64"]
C_FUNCTIONS = ("exp", "log", "log1p", "tanh", "erf", "erfc")  # A kernel may call only these.
_WORD_IN = ctypes.c_size_t.from_buffer
_WORD_AT, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


class ByteConstants(NamedTuple):
    """This is an `Arithmetic` as the helpers in bytes.py read it."""

    floats: Floats  # its first four fields, and then its rounding's range minus the zero point
    zero_point: int

    @classmethod
    def of(cls, arithmetic: Arithmetic) -> "ByteConstants":
        *operands, (zero, least, most) = arithmetic
        return cls(np.array([*operands, least - zero, most - zero], np.float32), zero)


def byte_table(table: bytes) -> np.ndarray | None:
    """Return a table's 256 entries, and then each half with its pieces of 16 as differences."""
    if not table:
        return None
    halves = np.frombuffer(table, np.uint8).reshape(2, 8, 16)
    differences = halves ^ np.pad(halves[:, :-1], ((0, 0), (1, 0), (0, 0)))
    return np.concatenate([halves.ravel(), differences.ravel()])


def _address_in_struct(array: np.ndarray) -> int:
    """Read the data pointer, which follows the object's header in NumPy's C struct."""
    return _WORD_AT(id(array) + _HEADER).value


def _checked(quick: Callable[[np.ndarray], int]) -> Callable[[np.ndarray], int]:
    """Return `quick` if it agrees with NumPy, or else a function that uses the slower `ctypes`."""
    probe = np.zeros(4)
    if all(quick(array) == array.ctypes.data for array in (probe, probe[1:])):
        return quick
    return lambda array: array.ctypes.data


address = _checked(_address_in_struct)


def address_of_bytes(content: bytes) -> int:
    return _WORD_IN(ctypes.c_char_p(content)).value


def pack(block: Sequence[Any]) -> bytes:
    """Pack a block into 64-bit words. None is a null pointer. The caller keeps the arrays alive."""
    words = _words(block, [])
    return struct.pack(f"{len(words)}q", *words)


def _words(block: Sequence[Any], words: list[int]) -> list[int]:
    """Append the block's words to `words`. A nested block gives its own."""
    for field in block:
        if type(field) is int:
            words.append(field)
        elif isinstance(field, np.ndarray):
            words.append(address(field))
        elif isinstance(field, tuple):
            _words(field, words)
        else:
            words.append(field or 0)
    return words


def workspace_layout(**sizes: int) -> dict[str, int]:
    """Lay out one thread's workspace, given the size of each part in floats.

    The result has the offset `NAME_start` of each part but the first, and the total size as
    `share`. Each part is aligned to a pair of cache lines.
    """
    layout, end = {}, 0
    for i, (name, size) in enumerate(sizes.items()):
        if i:
            layout[f"{name}_start"] = end
        end += round_up(size, 32)
    return layout | {"share": end}
