"""This module declares the element types."""

import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np


class DType(str):
    """A DType is an element type. It equals its name, so NumPy accepts it as a dtype."""

    name: str
    numpy: np.dtype
    itemsize: int
    kind: str  # This is NumPy's letter, except that bfloat16 has "f" like the other floats.
    storage: type[Any]  # This scalar type holds the bits where a compiler lacks the type itself.
    device_name: str | None  # CUDA and OpenCL code defines a type of this name.

    def __new__(cls, numpy: Any, device_name: str | None = None, kind: str = "") -> "DType":
        described = np.dtype(numpy)
        self = super().__new__(cls, str(described))
        self.name, self.numpy, self.itemsize = str(described), described, described.itemsize
        self.kind, self.device_name = kind or described.kind, device_name
        self.storage = np.uint16 if self.is_float and self.itemsize == 2 else described.type
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return of, (self.numpy,)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def limits(self) -> Any:
        """Return the `finfo` or the `iinfo`."""
        return (ml_dtypes.finfo if self.is_float else np.iinfo)(self.numpy)


FLOAT32 = DType(np.float32, "Float32")
FLOAT16 = DType(np.float16, "Float16")
BFLOAT16 = DType(ml_dtypes.bfloat16, "BFloat16", kind="f")
FLOAT64 = DType(np.float64)
UINT8 = DType(np.uint8, "UInt8")
UINT16 = DType(np.uint16, "UInt16")
INT32 = DType(np.int32)
INT64 = DType(np.int64)

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)  # Every device computes with these.
ALL_FLOATS = (*FLOATS, FLOAT64)  # The reference device adds float64.
INDICES = (INT32, INT64)

_DECLARED = {dtype.numpy: dtype for dtype in (*ALL_FLOATS, UINT8, UINT16, *INDICES)}


@functools.lru_cache(256)
def of(dtype: Any) -> DType:
    """Return the DType for a NumPy dtype or a name. No kernel accepts an undeclared dtype."""
    return _DECLARED.get(np.dtype(dtype)) or DType(dtype)


def as_storage(array: Any) -> Any:
    """View an array's bits as a type that every array library and buffer can carry."""
    return array.view(BFLOAT16.storage) if array.dtype == BFLOAT16.numpy else array


def listed(dtypes: Iterable[str]) -> str:
    """Name the dtypes that something takes, for an error message."""
    names = list(dtypes)
    text = " or ".join(name for name in names if name != FLOAT64)
    return text + " (or float64, on the reference device)" * (FLOAT64 in names)
