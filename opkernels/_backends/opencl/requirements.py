"""This module says whether an OpenCL device can run the kernels. It does not need PyOpenCL."""

import re
import sys
from typing import Any


def refusal(handle: Any) -> str | None:
    """Return what the device lacks and what to install, or None if it will work."""
    if not handle.compiler_available:
        return "its driver has no compiler; install the vendor's full OpenCL driver"
    version = re.match(r"OpenCL (\d+)\.(\d+)", handle.version)
    language = version and (int(version[1]), int(version[2]))
    if language and language >= (1, 1):  # Version 1.0 has no such query.
        version = re.match(r"OpenCL C (\d+)\.(\d+)", handle.opencl_c_version)
        language = version and (int(version[1]), int(version[2]))
    if language and language < (1, 2):
        return (
            "its driver is too old: it compiles OpenCL C {}.{}, and the kernels need 1.2; install"
            " the vendor's current driver, or Mesa's Rusticl".format(*language)
        )
    if handle.profile == "EMBEDDED_PROFILE" and "cles_khr_int64" not in handle.extensions:
        return "it has no 64-bit integers (cles_khr_int64), which the kernels need"
    if bool(handle.endian_little) != (sys.byteorder == "little"):
        return "its byte order is not the host's"
    return None
