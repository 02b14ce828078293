"""This module moves arrays between devices."""

import numpy as np

from opkernels._backends.host import Host
from opkernels._core import dtypes
from opkernels._core.device import Device
from opkernels._core.entries import entry
from opkernels._core.tensor import Array
from opkernels._runtime import discovery, interop


def move(array: Array, home: Device, device: Device, like: Array = None) -> Array:
    """Copy `array` from `home` to `device`, unless a kernel there can use it with `like`."""
    if home is device and (like is None or device.same_context(array, like)):
        return array
    with home.selected():
        host = home.download(array)
    with device.selected():
        return device.upload(host, like)


@entry
def to_host(array: Array) -> np.ndarray:
    """Wait until `array` is computed, and return it as a NumPy array. A host array is not copied.

    >>> to_host(to_device(np.ones(2), "cpu"))
    array([1., 1.])
    """
    return to_device(array, "cpu")


@entry
def to_device(array: Array, device: str) -> Array:
    """Return `array` as a NumPy, PyOpenCL or CuPy array on `device`.

    An array that is already there is not copied. A tuple of planes gives a tuple.

    >>> to_device(np.ones(2), "cpu")
    array([1., 1.])
    """
    if isinstance(array, tuple):
        return tuple(to_device(plane, device) for plane in array)
    if interop.any_foreign(array):
        with interop.current_stream(array):
            view = interop.view(interop.detached(array, "array"), "array")
            if (moved := to_device(view, device)) is view:
                interop.forbid_resizing(array)
            return moved
    home = discovery.home(array, "array")
    target = home if device == home.kind else discovery.find(device)
    if not isinstance(target, Host) and not (
        dtypes.of(array.dtype).kind in "biufc" and array.dtype.isnative
    ):
        raise TypeError(f"array must hold numbers in native byte order, not {array.dtype}")
    return move(array, home, target)
