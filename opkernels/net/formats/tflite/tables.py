"""Decode FlatBuffers tables, each defined by one line of text with only the fields that we need."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from opkernels._core.errors import ModelError
from opkernels.net.limits import MAX_LAYERS, check_limit

Fields = dict[str, Any]
MAX_TABLES = 4 * MAX_LAYERS  # in one vector
_FIELD = re.compile(r"(\d+)\.(\w+):([\w|]+)(\[\])?(?:=(\d+))?")
_SHARING = 4  # Tables may share their parts, but not so much that decoding outgrows the file.


class Decoder:
    """A decoder turns the tables of one file into dicts.

    A field is written `slot.name:type[]=default`. Its type is a number's, `string`, an enum written
    `A|B`, a table of `schema`, or `any` for something that is left undecoded. A vector of int32
    becomes a list, and one of other numbers a view of the file.
    """

    def __init__(self, content: bytes, schema: Mapping[str, str]) -> None:
        self._content, self._schema, self._decoded = content, schema, 0

    def root(self, line: str) -> Fields:
        return self.table(Table(self._content, 0).Indirect(0), line)

    def table(self, position: int | None, line: str) -> Fields:
        """Decode the table at `position`. An absent table has the default of every field."""
        self._spend(8)
        table, found = Table(self._content, position or 0), {}
        for slot, name, kind, is_vector, default in _fields(line):
            offset = table.Offset(4 + 2 * int(slot)) if position else 0
            if is_vector:
                found[name] = self._vector(table, offset, kind) if offset else ()
            elif kind == "string":
                found[name] = self._string(table, offset) if offset else ""
            elif kind == "any":
                found[name] = table.Indirect(table.Pos + offset) if offset else None
            elif kind in self._schema:
                at = table.Indirect(table.Pos + offset) if offset else None
                found[name] = self.table(at, self._schema[kind])
            else:
                flags = getattr(number_types, f"{'Uint8' if '|' in kind else kind.title()}Flags")
                value = table.Get(flags, table.Pos + offset) if offset else int(default or 0)
                found[name] = named(kind.split("|"), value) if "|" in kind else value
        return found

    def _string(self, table: Table, offset: int) -> str:
        characters = self._vector(table, offset, "uint8")
        self._spend(len(characters))
        return bytes(characters).decode(errors="backslashreplace")

    def _vector(self, table: Table, offset: int, kind: str) -> Any:
        start, length = table.Vector(offset), table.VectorLen(offset)
        # NumPy checks that the vector lies within the file.
        values = np.frombuffer(
            self._content, "uint32" if kind in self._schema else kind, length, start
        )
        if kind in self._schema:
            check_limit(f"its {kind.lower()}s number", length, MAX_TABLES)
            places = (table.Indirect(start + 4 * i) for i in range(length))
            return [self.table(at, self._schema[kind]) for at in places]
        if kind != "uint8":  # Bytes are weights, which have a limit of their own.
            self._spend(values.nbytes)
        return values.tolist() if kind == "int32" else values

    def _spend(self, size: int) -> None:
        self._decoded += size
        if self._decoded > _SHARING * len(self._content):
            raise ModelError("it is damaged: its tables describe far more than the file holds")


def named(names: list[str], code: int) -> str:
    """Return the name of an enum's value. A later schema may have values that we do not know."""
    return names[code] if 0 <= code < len(names) else f"number {code}"


@functools.cache
def _fields(line: str) -> list[tuple[str, ...]]:
    return _FIELD.findall(line)
