"""This module packs and declares the structs that the host passes to CUDA and OpenCL kernels.

A struct is defined once, as a NamedTuple. The host packs an instance with `pack` or `packer`, and
device code gets the declaration from a line such as `#from opkernels.x.y import Arguments`.

A field is an `int`, a `bool`, a `float`, another struct, or a type that is annotated with a `CType`
or a `Repeated`. A first field that is named `base` becomes a C++ base class. OpenCL passes buffers
as kernel parameters, so its structs leave the pointers out.
"""

import functools
import inspect
import itertools
import struct
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias

from opkernels._core.integers import round_up


class CType(NamedTuple):
    """A CType is a field's C type, with its format code in the `struct` module."""

    name: str
    code: str
    alignment: int

    @classmethod
    def pointer(cls, target: str) -> "CType":
        return cls(f"{target}*", "Q", 8)


class Repeated(NamedTuple):
    """This annotation makes a field a fixed-length array. Elements that are not given are zero."""

    element: Any
    length: int


Unsigned: TypeAlias = Annotated[int, CType("unsigned", "I", 4)]
Index: TypeAlias = Annotated[int, CType("Index", "q", 8)]  # Device code defines it as 64 bits.

PER_CALL: Any = object()  # This stands for a field that is set anew for each call.

_PLAIN = {int: CType("int", "i", 4), bool: CType("int", "i", 4), float: CType("float", "f", 4)}


class _Layout(NamedTuple):
    """A layout holds the size and alignment of a type, and its members with their offsets."""

    kind: Any
    size: int
    alignment: int
    parts: tuple[tuple[int, "_Layout"], ...] = ()


def _kind(hint: Any) -> Any:
    """Return the CType, the Repeated or the struct that an annotation stands for."""
    return hint.__metadata__[0] if typing.get_origin(hint) is Annotated else _PLAIN.get(hint, hint)


def _is_pointer(kind: Any) -> bool:
    element = _kind(kind.element) if isinstance(kind, Repeated) else kind
    return isinstance(element, CType) and element.name.endswith("*")


@functools.cache
def _fields(definition: Any, pointers: bool) -> dict[str, Any]:
    kinds = {name: _kind(hint) for name, hint in inspect.get_annotations(definition).items()}
    return {name: kind for name, kind in kinds.items() if pointers or not _is_pointer(kind)}


@functools.cache
def _layout(kind: Any, pointers: bool) -> _Layout:
    """Lay a type out as C does."""
    if isinstance(kind, CType):
        return _Layout(kind, struct.calcsize(f"={kind.code}"), kind.alignment)
    if isinstance(kind, Repeated):
        kinds = [_kind(kind.element)] * kind.length
    else:
        kinds = list(_fields(kind, pointers).values())
    end, parts = 0, []
    for part in (_layout(each, pointers) for each in kinds):
        parts.append((round_up(end, part.alignment), part))
        end = parts[-1][0] + part.size
    alignment = max(part.alignment for _, part in parts)
    return _Layout(kind, round_up(end, alignment), alignment, tuple(parts))


def _leaves(layout: _Layout, value: Any, at: int, pointers: bool) -> Iterator[tuple[int, str, Any]]:
    """Yield the offset, the code and the value of each field. A `bytes` value is pre-packed."""
    kind = layout.kind
    if isinstance(value, bytes) and len(value) != layout.size:
        raise ValueError(f"{kind} takes {layout.size} bytes, not {len(value)}")
    if isinstance(kind, CType):
        yield at, kind.code, value
    elif isinstance(value, bytes) or value is PER_CALL:
        yield at, f"{layout.size}s", value
    else:
        if not isinstance(kind, Repeated):
            value = [getattr(value, name) for name in _fields(kind, pointers)]
        for (offset, part), item in zip(layout.parts[: len(value)], value, strict=True):
            yield from _leaves(part, item, at + offset, pointers)


def _format(leaves: list[tuple[int, str, Any]]) -> struct.Struct:
    codes, end = ["="], 0
    for at, code, _ in leaves:
        codes.append(f"{at - end}x{code}")
        end = at + struct.calcsize(f"={code}")
    return struct.Struct("".join(codes))


def packer(value: Any, address: Callable[[Any], int] | None = None) -> Callable[..., bytes]:
    """Pack a struct's fixed fields, and return a fast function that adds the PER_CALL fields.

    The PER_CALL fields must come first. `address` returns the address of an array in a fixed
    pointer field. Without `address`, all pointers are left out.
    """
    layout = _layout(value.__class__, address is not None)
    leaves = list(_leaves(layout, value, 0, address is not None))
    per_call = list(itertools.takewhile(lambda leaf: leaf[2] is PER_CALL, leaves))
    prefix, fixed = _format(per_call), leaves[len(per_call) :]
    values = [address(item) if address and code == "Q" else item for _, code, item in fixed]
    pack_prefix, suffix = (
        prefix.pack,
        _format(fixed).pack(*values).ljust(layout.size, b"\0")[prefix.size :],
    )
    return lambda *fields: pack_prefix(*fields) + suffix


def pack(value: Any) -> bytes:
    """Return the bytes of a struct without its pointers."""
    return packer(value)()


def pointers_of(value: Any) -> list[Any]:
    """Return what the struct's own pointer fields hold, in order."""
    found: list[Any] = []
    for name, kind in _fields(value.__class__, True).items():
        if _is_pointer(kind):
            found += getattr(value, name) if isinstance(kind, Repeated) else [getattr(value, name)]
    return found


def numpy_fields(definition: type) -> list[tuple[str, str]]:
    """Return the fields of a flat struct for `np.dtype(..., align=True)`, to make an array."""
    return [(name, kind.code) for name, kind in _fields(definition, False).items()]


def declaration(definition: type, name: str, pointers: bool, declared: set[Any]) -> str:
    """Return one line of C that declares a struct, after any nested structs not yet `declared`."""
    if definition in declared:
        return ""
    declared.add(definition)
    before, base, members = "", "", ""
    for field, kind in _fields(definition, pointers).items():
        extents = ""
        while isinstance(kind, Repeated):
            extents, kind = f"{extents}[{kind.length}]", _kind(kind.element)
        type_name = kind.name if isinstance(kind, CType) else kind.__name__
        if not isinstance(kind, CType):
            before += declaration(kind, type_name, pointers, declared)
        if field == "base":
            base = f" : {type_name}"
        else:
            members += f"{type_name} {field}{extents}; "
    size = _layout(definition, pointers).size
    check = f"typedef char {name}_has_the_hosts_size[sizeof({name}) == {size} ? 1 : -1]; "
    return f"{before}typedef struct {name}{base} {{ {members}}} {name}; {check}"
