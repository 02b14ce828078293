"""One definition gives a struct's bytes on the host and its declaration on a device."""

import ctypes
import struct
from typing import Annotated, Any, NamedTuple

import pytest

from opkernels._core import structs
from opkernels._core.structs import PER_CALL, CType, Index, Repeated, Unsigned


class Inner(NamedTuple):
    flag: bool
    big: Index


class Outer(NamedTuple):
    count: Unsigned
    data: Annotated[Any, CType.pointer("float")]
    inner: Inner
    gains: Annotated[Any, Repeated(float, 3)]


class CInner(ctypes.Structure):
    _fields_ = [("flag", ctypes.c_int), ("big", ctypes.c_longlong)]


class COuter(ctypes.Structure):
    _fields_ = [
        ("count", ctypes.c_uint),
        ("data", ctypes.c_void_p),
        ("inner", CInner),
        ("gains", ctypes.c_float * 3),
    ]


def test_the_bytes_are_those_of_c():
    wanted = bytes(COuter(7, 4096, CInner(1, -(2**40)), (0.5, 2, 0)))
    value = Outer(7, "array", Inner(True, -(2**40)), [0.5, 2])
    assert structs.packer(value, {"array": 4096}.get)() == wanted
    assert structs.packer(value._replace(count=PER_CALL, data=PER_CALL), id)(7, 4096) == wanted


def test_opencl_leaves_the_pointers_out():
    value = Outer(7, "array", Inner(False, 3), [])
    assert structs.pack(value) == struct.pack("I4xi4xq16x", 7, 0, 3)
    assert structs.pointers_of(value) == ["array"]
    assert "data" not in structs.declaration(Outer, "Outer", False, set())


def test_the_declaration_brings_inner_structs_once():
    declared = set()
    text = structs.declaration(Outer, "Outer", True, declared)
    assert text.index("{ int flag; Index big; } Inner;") < text.index(
        "Inner inner; float gains[3];"
    )
    assert structs.declaration(Inner, "Inner", True, declared) == ""


@pytest.mark.parametrize(
    "change", [{"count": -1}, {"gains": [0] * 4}, {"inner": b"short"}, {"inner": PER_CALL}]
)
def test_a_value_that_does_not_fit_is_refused(change):
    with pytest.raises((ValueError, struct.error)):
        structs.pack(Outer(7, None, Inner(False, 3), [])._replace(**change))
