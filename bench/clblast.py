"""Call CLBlast's convgemm, untuned, through ctypes. Debian's package is libclblast1."""

import ctypes
import functools

import numpy as np

import opkernels

CROSS_CORRELATION = 151


@functools.cache
def _library():
    try:
        return ctypes.CDLL("libclblast.so.1")
    except OSError:
        return None


def peers(images, param, shape, device):
    """Return CLBlast as a peer (see conv_peers.py), if it is installed and supports the layer.

    Its time excludes the bias and the ReLU.
    """
    if not _library() or param.groups > 1 or any(a != b for a, b in param.padding):
        return {}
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
    convgemm = _library().CLBlastSconvgemm

    def call(alive=(x, weight, y)):
        if status := convgemm(*arguments):
            raise RuntimeError(f"CLBlast failed with status {status}")

    def result():
        call()
        biased = y.get() + param.bias[:, None, None]
        return biased.clip(0) if param.activation else biased

    return {"CLBlast": [(call, result)]}
