"""What the CUDA launchers share: the host's side of kernels_cuda/conv/conv.cuh and repair.cuh."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cuda.arguments import pointers
from opkernels._core.device import Array
from opkernels._core.kernel import Launch
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

ELEMENTS = {"float32": "float", "float16": "Half", "uint8": "Byte"}
_ARRAYS = struct.Struct("3Q")


def element(p: Problem) -> str:
    return ELEMENTS[p.dtype.name]


def arrays(src: Array, dst: Array, residual: Array) -> bytes:
    """What a kernel's struct starts with: `src`, and the fields of `Layer` that a call sets."""
    return _ARRAYS.pack(src.data.ptr, dst.data.ptr, 0 if residual is None else residual.data.ptr)


def layer(p: Problem, param: Param, weights: Array, bias: Array, factor: Array) -> bytes:
    """The rest of `Layer`, whose size is a multiple of a pointer's."""
    settings = packing.settings(p, param)
    return pointers(weights, bias, factor) + settings + bytes(-len(settings) % 8)


def repairable_layer(p: Problem, param: Param, device: Any) -> bytes:
    """As `layer`, with the constants that `finish_directly` takes."""

    def upload() -> list[Array]:
        weights = packing.tap_major(p, param).astype(np.float32)
        return [device.constant(a) for a in (weights, *packing.bias_and_factor(p, param, 1))]

    return layer(p, param, *param._pack((repairable_layer, p.dtype, device), upload))


def single(launch: Callable[[bytes], None], fixed: bytes) -> Launch:
    """One launch, whose struct is `arrays` and then `fixed`."""

    def bind(src: Array, dst: Array, workspace: None, residual: Array = None) -> Callable[[], None]:
        return functools.partial(launch, arrays(src, dst, residual) + fixed)

    return Launch(bind)
