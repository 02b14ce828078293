"""Decode what Torch7's torch.save wrote into plain data. Bytecode is skipped, and never run.

Each value starts with its type code. A table, object or closure then has an index, and a repeated
index refers to the earlier value. Integers are little-endian, and a long has 8 bytes.
"""

import dataclasses
import math
import struct
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.limits import MAX_AXES, check_limit

NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN, FUNCTION, OLD_CLOSURE, CLOSURE = range(9)
MAX_DEPTH = 320  # A container takes three levels: itself, its fields and its modules.
_DTYPES = {
    "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8", "Half": "<f2",
    "Float": "<f4", "Double": "<f8",
}  # fmt: skip


@dataclasses.dataclass(eq=False, repr=False)
class Table:
    """A table is a plain Lua table or, if `kind` is set, an object of that class."""

    kind: str = ""
    fields: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return self.kind or "a table"

    def items(self) -> list[Any]:
        """Return the table's array part: the values under the keys 1, 2, 3 and so on."""
        count = next(i for i in range(len(self.fields) + 1) if i + 1 not in self.fields)
        return [self.fields[i + 1] for i in range(count)]


class Reader:
    """A reader decodes a file's values in order.

    Tensors are views of the file's bytes, so unused gradients and buffers are never copied.
    """

    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0
        self._seen: dict[object, Any] = {}

    def value(self, depth: int = 0) -> Any:
        check_limit("its nesting reaches a depth of", depth, MAX_DEPTH)
        if (kind := self._number("<i")) == NIL:
            return None
        if kind == NUMBER:
            return int(number) if (number := self._number("<d")).is_integer() else number
        if kind == STRING:
            return self._text()
        if kind == BOOLEAN:
            return self._number("<i") != 0
        if not NIL <= kind <= CLOSURE:
            raise ModelError(f"it is damaged: no Torch7 value starts at byte {self._at - 4}")
        if (index := object() if kind == FUNCTION else self._number("<i")) in self._seen:
            return self._seen[index]
        table = self._seen[index] = Table()
        if kind == OBJECT:
            self._seen[index] = self._object(table, depth)
        elif kind == TABLE:
            for _ in range(self._number("<i")):
                key, value = self.value(depth + 1), self.value(depth + 1)
                table.fields[id(key) if isinstance(key, np.ndarray) else key] = value
        else:
            table.kind, _, _ = "a function", self._text(), self.value(depth + 1)
        return self._seen[index]

    def _object(self, table: Table, depth: int) -> Any:
        version = self._text()
        table.kind = kind = self._text() if version.startswith("V ") else version
        if kind.startswith("torch.") and kind.endswith("Tensor"):
            return self._tensor(depth)
        if kind.startswith("torch.") and kind.endswith("Storage"):
            dtype = np.dtype(_DTYPES[kind[6:-7].removeprefix("Cuda") or "Float"])
            return np.frombuffer(self._bytes(self._number("<q") * dtype.itemsize), dtype)
        if kind == "nn.DataParallelTable" and version in ("V 2", "V 3"):
            self.value(depth + 1)  # Skip its list of GPU ids.
        if isinstance(state := self.value(depth + 1), Table):
            table.fields = state.fields
        return table

    def _tensor(self, depth: int) -> np.ndarray:
        rank = check_limit("a tensor's rank is", self._number("<i"), 4 * MAX_AXES)
        sizes, steps = (np.frombuffer(self._bytes(8 * rank), "<i8").tolist() for _ in range(2))
        start, storage = self._number("<q") - 1, self.value(depth + 1)
        if not sizes or storage is None or 0 in sizes:
            return np.empty(0, np.float32)
        last = start + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
        whole = isinstance(storage, np.ndarray) and storage.ndim == 1 and storage.flags.c_contiguous
        if (
            not whole
            or min(start, *sizes, *steps) < 0
            or last >= storage.size
            or math.prod(sizes) >> 60
        ):
            raise ModelError(f"it is damaged: a tensor of shape {tuple(sizes)} leaves its storage")
        strides = [step * storage.itemsize * (n > 1) for n, step in zip(sizes, steps, strict=True)]
        return np.lib.stride_tricks.as_strided(storage[start:], sizes, strides)

    def _text(self) -> str:
        return str(self._bytes(self._number("<i")), "latin-1")

    def _number(self, code: str) -> Any:
        return struct.unpack(code, self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._content) - self._at:
            raise ModelError(
                f"it is cut short or damaged: {count:,} bytes cannot be read at byte {self._at:,}"
            )
        self._at += count
        return memoryview(self._content)[self._at - count : self._at]
