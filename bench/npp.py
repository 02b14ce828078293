"""Call the colour conversions and warps of NPP, NVIDIA's image library, through ctypes."""

import ctypes
import functools
from ctypes import c_double, c_int, c_size_t, c_void_p

import numpy as np

from opkernels import cvt_color
from opkernels._kernels.pixels import reference

FUNCTIONS = {
    "YUV2RGB_NV12": "nppiNV12ToRGB_8u_P2C3R_Ctx",
    "YUV2BGR_NV12": "nppiNV12ToBGR_8u_P2C3R_Ctx",
    "YUV2RGB_I420": "nppiYUV420ToRGB_8u_P3C3R_Ctx",
    "YUV2RGB_YUY2": "nppiYUV422ToRGB_8u_C2C3R_Ctx",
}
METHODS = {"nearest": 1, "linear": 2, "cubic": 4}


class Size(ctypes.Structure):
    _fields_ = (("width", c_int), ("height", c_int))


class Rect(ctypes.Structure):
    _fields_ = (("x", c_int), ("y", c_int), ("width", c_int), ("height", c_int))


class Context(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p), ("device", c_int), ("processors", c_int),
        ("processor_threads", c_int), ("block_threads", c_int), ("shared_bytes", c_size_t),
        ("major", c_int), ("minor", c_int), ("stream_flags", c_int), ("reserved", c_int),
    )  # fmt: skip


@functools.cache
def library(name="nppicc"):
    """Load a part of NPP, or return None if it is not installed."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError):
        return None


def _context():
    """Describe the card and CuPy's current stream."""
    import cupy

    facts, stream = _facts(), cupy.cuda.get_current_stream().ptr
    names = (
        "multiProcessorCount", "maxThreadsPerMultiProcessor", "maxThreadsPerBlock",
        "sharedMemPerBlock", "major", "minor",
    )  # fmt: skip
    return Context(stream, 0, *(facts[name] for name in names), int(stream != 0))


@functools.cache
def _facts():
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(0)


def warper(method, matrix=None, maps=None):
    """Return a function that warps a batch. NPP leaves what has no source as it is."""

    def warp(src, dst):
        (_, height, width, channels), (_, rows, columns, _) = src.shape, dst.shape
        kind = "Remap" if maps else "WarpAffine" if len(matrix) == 2 else "WarpPerspective"
        sample = {"uint8": "8u", "uint16": "16u", "float32": "32f"}[src.dtype.name]
        function = getattr(library("nppig"), f"nppi{kind}_{sample}_C{channels}R_Ctx")
        for a, b in zip(src, dst, strict=True):
            target = c_void_p(b.data.ptr), b.strides[0]
            if maps:
                x, y = ((c_void_p(each.data.ptr), each.strides[0]) for each in maps)
                rest = *x, *y, *target, Size(columns, rows)
            else:
                rest = *target, Rect(0, 0, columns, rows), (c_double * matrix.size)(*matrix.flat)
            source = (
                c_void_p(a.data.ptr),
                Size(width, height),
                a.strides[0],
                Rect(0, 0, width, height),
            )
            assert function(*source, *rest, METHODS[method], _context()) >= 0

    return warp


def converter(mode):
    """Return a function that converts the batch `src` into `dst`."""
    function = getattr(library(), FUNCTIONS[mode])

    def convert(src, dst):
        (batch, height, width, _), context = dst.shape, _context()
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
    pixels = np.stack([_at_full_size(each, frame) for each in reference.samples(frame, src)], -1)
    return cvt_color.op(pixels, cvt_color.Param(mode[:7]))


def _at_full_size(plane, frame):
    return plane.repeat(frame.height // plane.shape[1], 1).repeat(frame.width // plane.shape[2], 2)
