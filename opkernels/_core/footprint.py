"""This module measures the memory that an object keeps alive, so that caches can count bytes."""

import functools
import gc
from types import CellType, FunctionType, MethodType

import numpy as np

from opkernels._core.device import Device
from opkernels._core.kernel import Kernel

MIN_BYTES = 256  # Each block counts as at least this, for the objects around it.
_CONTAINERS = tuple, list, dict, functools.partial, CellType, MethodType


_SCALARS, _SHARED = {int, float, bool, str, type(None)}, (type, Device, Kernel)


def blocks(root: object) -> dict[int, int]:
    """Return the size of each array and byte string that `root` holds, by the object's `id`.

    The search follows containers, closures and the library's own objects, except for devices and
    kernels, which all plans share.
    """
    sizes, seen, pending = {}, set(), [root]
    while pending:
        if id(item := pending.pop()) in seen or type(item) in _SCALARS or isinstance(item, _SHARED):
            continue
        seen.add(id(item))
        package = type(item).__module__.partition(".")[0]
        if isinstance(item, np.ndarray) and isinstance(item.base, np.ndarray | bytes | bytearray):
            pending.append(item.base)
        elif isinstance(item, bytes | bytearray):
            sizes[id(item)] = max(len(item), MIN_BYTES)
        elif package in ("numpy", "cupy", "pyopencl") and hasattr(item, "nbytes"):
            sizes[id(item)] = max(item.nbytes, MIN_BYTES)
        elif isinstance(item, FunctionType):
            pending += item.__closure__, item.__defaults__, item.__kwdefaults__
        elif isinstance(item, _CONTAINERS) or package == "opkernels":
            pending += gc.get_referents(item)
    return sizes
