"""What the CUDA launchers share: the host's side of kernels_cuda/conv.cuh and repair.cuh."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels.conv import packing, quant
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.runtime.cuda.arguments import ints, pointers
from opkernels.runtime.device import Array
from opkernels.runtime.kernel import Launch

ELEMENTS = {"float32": "float", "float16": "Half", "uint8": "Byte"}
MOST_WORKSPACE = 256 << 20  # bytes; Winograd and FFT take their tiles in batches that fit
_ARRAYS = struct.Struct("3Q")


def element(p: Problem) -> str:
    return ELEMENTS[p.dtype.name]


def arrays(src: Array, dst: Array, residual: Array) -> bytes:
    """What a kernel's struct starts with: `src`, and the fields of `Layer` that a call sets."""
    return _ARRAYS.pack(src.data.ptr, dst.data.ptr, 0 if residual is None else residual.data.ptr)


def layer(p: Problem, param: Param, weights: Array, bias: Array, factor: Array) -> bytes:
    """The rest of `Layer`."""
    q = param.quant
    zeros_and_limits = (q.src[1], q.dst[1], *quant.limits(q, p.activation)) if q else (0,) * 4
    return pointers(weights, bias, factor) + p.geometry().tobytes() + ints(*zeros_and_limits)


def bias_and_factor(p: Problem, param: Param, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For `Layer`, in panels of `width` channels."""
    if param.quant is None:
        return packing.per_channel(p, param.bias, width), packing.per_channel(p, param.slope, width)
    multipliers = quant.multipliers(param.quant, p.groups * p.group_out)
    bias = packing.per_channel(p, param.bias, width, np.int32)
    return bias, packing.per_channel(p, multipliers, width)


def repairable_layer(p: Problem, param: Param, device: Any) -> bytes:
    """As `layer`, with the constants that `finish_directly` takes."""

    def upload() -> list[Array]:
        weights = packing.tap_major(p, param).astype(np.float32)
        return [device.constant(a) for a in (weights, *bias_and_factor(p, param, 1))]

    return layer(p, param, *param._pack((repairable_layer, p.dtype, device), upload))


def single(launch: Callable[[bytes], None], fixed: bytes) -> Launch:
    """One launch, whose struct is `arrays` and then `fixed`."""

    def bind(src: Array, dst: Array, workspace: None, residual: Array = None) -> Callable[[], None]:
        return functools.partial(launch, arrays(src, dst, residual) + fixed)

    return Launch(bind)


def in_turn(*steps: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            step()

    return run


def batch_of(tiles: int, tile_bytes: int) -> int:
    """How many tiles to take at a time, so that the batches are even and the workspace bounded."""
    batches = -(-tiles // max(MOST_WORKSPACE // tile_bytes, 1))
    return -(-tiles // batches) if tiles else 1
