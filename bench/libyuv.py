"""Call the colour conversions of libyuv through ctypes. Debian's package of it is libyuv0."""

import ctypes
import ctypes.util
import functools

# libyuv names a format by its bytes in a little-endian word, so its ARGB is BGRA in memory.
FUNCTIONS = {
    "YUV2RGB_NV12": "NV12ToRAW",
    "YUV2BGR_NV21": "NV21ToRGB24",
    "YUV2RGB_I420": "I420ToRAW",
    "YUV2BGR_YV12": "I420ToRGB24",
    "YUV2BGRA_NV12": "NV12ToARGB",
    "YUV2RGBA_I420": "I420ToABGR",
    "YUV2BGRA_UYVY": "UYVYToARGB",
}


@functools.cache
def library():
    """Load libyuv, or return None if it is not installed."""
    return (name := ctypes.util.find_library("yuv")) and ctypes.CDLL(name)


def converter(mode, pairs):
    """Return a call that converts each pair's first array into its second, on one thread."""
    function, calls = getattr(library(), FUNCTIONS[mode]), []
    for src, dst in pairs:
        height, width, channels = dst.shape
        y, u, v = ((0, width), *((height * width * n // 4, width // 2) for n in (4, 5)))
        planes = {"I420": (y, u, v), "YV12": (y, v, u), "UYVY": ((0, 2 * width),)}
        arguments = []
        for offset, pitch in planes.get(mode[-4:], (y, (height * width, width))):
            arguments += [ctypes.c_void_p(src.ctypes.data + offset), pitch]
        calls.append(
            [*arguments, ctypes.c_void_p(dst.ctypes.data), width * channels, width, height]
        )
    return lambda: [function(*arguments) for arguments in calls]
