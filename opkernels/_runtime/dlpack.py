"""This module reads DLPack's read-only flag, which a CuPy array has no place for."""

import ctypes
from typing import Any

_VERSIONED, _FLAGS_OFFSET, _READ_ONLY = b"dltensor_versioned", 24, 1  # DLManagedTensorVersioned
_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_writable(array: Any) -> bool:
    """Return whether a CUDA array's library lets others write to it.

    An export from before DLPack 1.0 cannot say, and counts as read-only, as it does in NumPy.
    """
    try:
        capsule = array.__dlpack__(stream=-1, max_version=(1, 0))  # -1 asks for no synchronisation.
        tensor = _pointer(capsule, _VERSIONED)
    except (BufferError, TypeError, ValueError):
        return False
    return not ctypes.c_uint64.from_address(tensor + _FLAGS_OFFSET).value & _READ_ONLY
