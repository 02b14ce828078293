"""This module declares the element types."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np


class DType(str):
    """A DType is an element type. It equals its name, so NumPy accepts it as a dtype."""

    name: str
    numpy: np.dtype
    itemsize: int
    kind: str  # This is NumPy's letter, except that bfloat16 has "f" like the other floats.
    storage: type[Any]  # This scalar type holds the bits where a compiler lacks the type itself.
    device_name: str | None  # CUDA and OpenCL code defines a type of this name.

    def __new__(cls, numpy: Any, device_name: str | None = None) -> "DType":
        described = np.dtype(numpy)
        self = super().__new__(cls, str(described))
        self.name, self.numpy, self.itemsize = str(described), described, described.itemsize
        self.kind, self.device_name = described.kind, device_name
        self.storage = np.uint16 if self.is_float and self.itemsize == 2 else described.type
        self.storage = np.uint8 if self.kind == "b" else self.storage
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return of, (self.numpy,)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def limits(self) -> Any:
        """Return the `finfo` or the `iinfo`."""
        return (np.finfo if self.is_float else np.iinfo)(self.numpy)


class _BFloat16(DType):
    """NumPy gets this type from ml_dtypes, whose import takes half a second and so waits for a use.

    Until `numpy` has been read, as `of` does, NumPy does not know the name "bfloat16".
    """

    name, itemsize, kind, storage, device_name = "bfloat16", 2, "f", np.uint16, "BFloat16"

    def __new__(cls) -> "_BFloat16":
        return str.__new__(cls, cls.name)

    @functools.cached_property
    def numpy(self) -> np.dtype:  # type: ignore[override]
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)

    @property
    def limits(self) -> Any:
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)


FLOAT32 = DType(np.float32, "Float32")
FLOAT16 = DType(np.float16, "Float16")
BFLOAT16 = _BFloat16()
FLOAT64 = DType(np.float64, "Float64")
UINT8 = DType(np.uint8, "UInt8")
UINT16 = DType(np.uint16, "UInt16")
INT32 = DType(np.int32, "Int32")
INT64 = DType(np.int64, "Int64")
INT8, INT16 = DType(np.int8, "Int8"), DType(np.int16, "Int16")
UINT32, UINT64 = DType(np.uint32, "UInt32"), DType(np.uint64, "UInt64")
BOOL = DType(np.bool_, "Bool")

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)  # Every device computes with these.
ALL_FLOATS = (*FLOATS, FLOAT64)  # The reference device adds float64.
INDICES = (INT32, INT64)
INTEGERS = (INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64)

_DECLARED = {dtype.name: dtype for dtype in (*ALL_FLOATS, *INTEGERS, BOOL)}


@functools.lru_cache(256)
def of(dtype: Any) -> DType:
    """Return the DType for a NumPy dtype or a name. No kernel accepts an undeclared dtype."""
    described = BFLOAT16.numpy if isinstance(dtype, str) and dtype == BFLOAT16 else np.dtype(dtype)
    return _DECLARED.get(str(described)) or DType(described)


def is_bfloat16(dtype: Any) -> bool:
    """Return whether `dtype` is NumPy's bfloat16, without importing ml_dtypes."""
    return isinstance(dtype, np.dtype) and dtype.type.__name__ == BFLOAT16


def as_storage(array: Any) -> Any:
    """View an array's bits as a type that every array library and buffer can carry."""
    return array.view(BFLOAT16.storage) if is_bfloat16(array.dtype) else array


def listed(dtypes: Iterable[str]) -> str:
    """Name the dtypes that something takes, for an error message."""
    names = list(dtypes)
    text = " or ".join(name for name in names if name != FLOAT64)
    return text + " (or float64, where the device has a kernel for it)" * (FLOAT64 in names)
