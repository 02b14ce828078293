"""This module compiles CUDA source to a cubin, through the disk cache. It needs no GPU.

NVRTC is called directly, since CuPy forces its own architecture and flushes denormals. The
sources include no header of the toolkit, so none has to be installed.
"""

from typing import Any

from opkernels._core import cache
from opkernels._core.errors import DeviceError
from opkernels._core.sources import Source


def cubin(source: Source, architecture: str) -> bytes:
    text, options = source.text(), _options(architecture)
    return cache.compiled(
        f"{source.function}.{architecture}",
        (text, options, version()),
        lambda: _compile(source.file, text, options)[0],
    )


def report(source: Source, architecture: str) -> str:
    """Compile afresh, and return the ptxas log, which lists registers, spills and warnings."""
    # NVRTC has a cache of its own, and logs nothing on a hit.
    uncached = ("--no-cache",) if version() >= (12, 9) else ()
    options = (*_options(architecture), "--ptxas-options=-v", *uncached)
    return _compile(source.file, source.text(), options)[1]


def version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def capabilities() -> list[int]:
    """Return the compute capabilities that NVRTC compiles for, such as 90."""
    return list(_nvrtc().nvrtcGetSupportedArchs()[1])


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _options(architecture: str) -> tuple[str, ...]:
    return f"-arch={architecture}", "-std=c++17", "-default-device"


def _compile(file: str, text: str, options: tuple[str, ...]) -> tuple[bytes, str]:
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), file.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        message = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"NVRTC could not compile {file} with {options[0]}:\n{message}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), message
    finally:
        nvrtc.nvrtcDestroyProgram(program)
