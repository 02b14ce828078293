"""Call the colour conversions of NPP, NVIDIA's image library, through ctypes."""

import ctypes
import functools
from ctypes import c_int, c_size_t, c_void_p

import numpy as np

from opkernels import cvt_color
from opkernels._kernels.pixels import reference

FUNCTIONS = {
    "YUV2RGB_NV12": "nppiNV12ToRGB_8u_P2C3R_Ctx",
    "YUV2BGR_NV12": "nppiNV12ToBGR_8u_P2C3R_Ctx",
    "YUV2RGB_I420": "nppiYUV420ToRGB_8u_P3C3R_Ctx",
    "YUV2RGB_YUY2": "nppiYUV422ToRGB_8u_C2C3R_Ctx",
}


class Size(ctypes.Structure):
    _fields_ = (("width", c_int), ("height", c_int))


class Context(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p), ("device", c_int), ("processors", c_int),
        ("processor_threads", c_int), ("block_threads", c_int), ("shared_bytes", c_size_t),
        ("major", c_int), ("minor", c_int), ("stream_flags", c_int), ("reserved", c_int),
    )  # fmt: skip


@functools.cache
def library():
    """Load NPP's colour library, or return None if it is not installed."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nppicc").abs_path)
    except (RuntimeError, OSError):
        return None


def converter(mode):
    """Return a function that converts the batch `src` into `dst`, on CuPy's current stream."""
    import cupy

    function, facts = getattr(library(), FUNCTIONS[mode]), cupy.cuda.runtime.getDeviceProperties(0)
    names = (
        "multiProcessorCount",
        "maxThreadsPerMultiProcessor",
        "maxThreadsPerBlock",
        "sharedMemPerBlock",
        "major",
        "minor",
    )

    def convert(src, dst):
        batch, height, width, _ = dst.shape
        stream = cupy.cuda.get_current_stream().ptr
        context = Context(stream, 0, *(facts[name] for name in names), int(stream != 0))
        if mode.endswith("YUY2"):  # A batch of packed frames converts as one tall image.
            batch, height = 1, batch * height
        for n in range(batch):
            y, luma = src.data.ptr + n * src.strides[0], height * width
            source = {
                "NV12": ((c_void_p * 2)(y, y + luma), width),
                "I420": (
                    (c_void_p * 3)(y, y + luma, y + luma * 5 // 4),
                    (c_int * 3)(width, width // 2, width // 2),
                ),
                "YUY2": (c_void_p(y), 2 * width),
            }[mode[-4:]]
            target = c_void_p(dst.data.ptr + n * dst.strides[0])
            assert function(*source, target, 3 * width, Size(width, height), context) >= 0

    return convert


def expected(mode, frame, src):
    """Return what NPP should give. It uses the matrix of three-channel YUV for every format."""
    pixels = np.stack(reference.read(frame, src), -1).astype(np.uint8)
    return cvt_color.op(pixels, cvt_color.Param(mode[:7]))
