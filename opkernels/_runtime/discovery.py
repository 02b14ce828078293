"""This module finds the device for a name or an array. Backends are imported on first use."""

import importlib
import re
import sys
import threading
from collections.abc import Callable
from types import ModuleType

import numpy as np

from opkernels._backends.host import CPU, REFERENCE
from opkernels._core import cache
from opkernels._core.device import Device
from opkernels._core.entries import entry
from opkernels._core.errors import DeviceError
from opkernels._core.tensor import Array

ACCELERATORS = ("opencl", "cuda")
_INSTALL = {
    "opencl": 'install the "opencl" extra and your GPU\'s OpenCL driver, or the "pocl" extra'
    ' for a CPU driver: pip install ".[opencl]" in a clone of opkernels',
    "cuda": 'install an NVIDIA driver and the "cuda12" or "cuda13" extra, to match the CUDA'
    ' version that nvidia-smi shows: pip install ".[cuda13]" in a clone of opkernels',
}
_NAME = re.compile(r"(opencl|cuda)(?::([0-9]+))?")
_found: dict[str, ModuleType] = {}
_lock = threading.Lock()
# This maps each loaded backend's array type to its `home` function, as a fast path.
home_by_array_type: dict[type, Callable[[Array], Device]] = {}


def backend(kind: str) -> ModuleType:
    """Return an accelerator's backend module, with `ARRAY`, `devices`, `default` and `home`."""
    if kind not in _found:
        with _lock:  # Otherwise two threads could each make an object for the same device.
            try:
                cache.redirect_library_caches(kind)
                module = importlib.import_module(f"opkernels._backends.{kind}.device")
                module.devices()
            except (ImportError, OSError, DeviceError) as error:
                cause = " ".join(str(error).split())
                raise DeviceError(f"no {kind} device ({cause}); {_INSTALL[kind]}") from error
            _found[kind], home_by_array_type[module.ARRAY] = module, module.home
    return _found[kind]


def find(name: str) -> Device:
    if name == "cpu":
        return CPU
    if name == "reference":
        return REFERENCE
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise (ValueError if isinstance(name, str) else TypeError)(
            'device must be "cpu", "opencl", "opencl:N", "cuda", "cuda:N" or "reference",'
            f" not {name!r}"
        )
    module = backend(match[1])
    if match[2] is None:
        return module.default().checked()
    if int(match[2]) >= len(module.devices()):
        present = ", ".join(device.name for device in module.devices())
        raise DeviceError(f"there is no device {name!r}; this machine has {present}")
    return module.devices()[int(match[2])].checked()


def home(array: Array, argument: str) -> Device:
    """Return the device that holds `array`. `argument` is its name in the error message."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray:
            _check_subclass(array, argument)
        return CPU
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return backend("cuda").home(array)
    if (arrays := sys.modules.get("pyopencl.array")) and isinstance(array, arrays.Array):
        return backend("opencl").home(array)
    raise TypeError(
        f"{argument} must be a NumPy, CuPy, PyOpenCL, PyTorch or DLPack array,"
        f" not {type(array).__name__}"
    )


def _check_subclass(array: np.ndarray, argument: str) -> None:
    """Refuse an array with arithmetic of its own, such as one with a mask or with units."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{argument} is a masked array, and its mask would be ignored: use its filled(value)"
        )
    if type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise TypeError(
            f"{argument} is a {type(array).__name__}, whose own arithmetic would be ignored:"
            " use np.asarray for its bare values"
        )


@entry
def devices() -> list[str]:
    """Return the names of the devices that work on this machine.

    >>> devices()[0]
    'cpu'
    """
    names = [CPU.name]
    for kind in ACCELERATORS:
        try:
            names += [device.name for device in backend(kind).devices() if not device.refusal]
        except DeviceError:
            continue
    return [*names, REFERENCE.name]


@entry
def synchronize(device: str) -> None:
    """Wait until `device` has finished every call made so far.

    >>> synchronize("cpu")
    """
    find(device).synchronize()
