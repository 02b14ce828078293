"""Pack a frame for the CPU kernels: the addresses of three planes, then `Frame.pitches`."""

import struct
from collections.abc import Callable

from opkernels._backends.cpu.abi import address
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.frame import Frame

FRAME_WORDS = 12
_ADDRESSES = struct.Struct("3q").pack


def packer(frame: Frame, near: bool = False) -> Callable[[Array], bytes]:
    locate = frame.locator(near)

    def pack(arrays: Array) -> bytes:
        (y, u, v), pitches = locate(arrays)
        if y is u is v:
            return _ADDRESSES(start := address(y), start, start) + pitches
        return _ADDRESSES(address(y), address(u), address(v)) + pitches

    return pack
