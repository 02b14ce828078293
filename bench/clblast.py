"""CLBlast's convgemm, untuned, through ctypes. Debian's package is libclblast1."""

import ctypes
import functools

import numpy as np

import opkernels

CROSS_CORRELATION = 151


@functools.cache
def library():
    try:
        return ctypes.CDLL("libclblast.so.1")
    except OSError:
        return None


def takes(param):
    return param.groups == 1 and all(before == after for before, after in param.padding)


def convgemm(images, param, shape, device):
    """A call, and its result on the device. Both are NCHW, and it has no bias or activation."""
    arrays = [np.ascontiguousarray(a, np.float32) for a in (images, param.weight, np.zeros(shape))]
    x, weight, y = (opkernels.to_device(a, device) for a in arrays)
    sizes = (
        *images.shape[1:], *weight.shape[2:], *(before for before, _ in param.padding),
        *param.stride, *param.dilation, len(weight), len(images),
    )  # fmt: skip
    arguments = [CROSS_CORRELATION, *map(ctypes.c_size_t, sizes)]
    for array in (x, weight, y):
        arguments += [ctypes.c_void_p(array.data.int_ptr), ctypes.c_size_t(0)]
    arguments += [ctypes.byref(ctypes.c_void_p(x.queue.int_ptr)), None]

    def call(alive=(x, weight)):
        if status := library().CLBlastSconvgemm(*arguments):
            raise RuntimeError(f"CLBlast failed with status {status}")

    return call, y
