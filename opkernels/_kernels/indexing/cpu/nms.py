"""This CPU kernel suppresses overlapping boxes.

Tiling: a task takes one class of one image. The workspace holds the kept boxes' corners and areas
as five arrays, and each candidate is tested against a chunk of them at a time, in a loop that LLVM
vectorises.

Contract: ../nms.py defines the arguments. The kernel writes all of `dst`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.elements import widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import load, store
from opkernels._core.dtypes import FLOAT64, DType
from opkernels._kernels.indexing.nms import FORMATS, CpuArguments

CHUNK = 128
ORDERED, CORNERS, CENTRED = range(len(FORMATS))


class Buffers(NamedTuple):
    dst: Longs
    boxes: Bytes
    order: Longs
    workspace: Bytes


@inline
def _unchanged(vector: Any) -> Any:
    return vector


def suppress(isa: str, dtype: DType) -> Callable[..., None]:
    real, storage = np.float64 if dtype == FLOAT64 else np.float32, dtype.storage
    widen = _unchanged if dtype == FLOAT64 else widening(isa, dtype)
    zero, half = real(0), real(0.5)

    @inline
    def side(a: CpuArguments, p: Any, q: Any) -> Any:
        if a.sizes.format == CENTRED:
            return p - q * half, p + q * half
        return (q, p) if a.sizes.format == CORNERS and p > q else (p, q)

    @inline
    def is_covered(a: CpuArguments, kept: Any, count: int, box: Any) -> bool:
        (x0, y0, x1, y1, area), limit = box, pointer_to(real, a.limit)[0]
        for first in range(0, count, CHUNK):
            hits = np.int32(0)
            for j in range(first, min(first + CHUNK, count)):
                u0, v0, u1, v1 = (
                    kept[j],
                    kept[a.pitch + j],
                    kept[2 * a.pitch + j],
                    kept[3 * a.pitch + j],
                )
                width = (u1 if u1 < x1 else x1) - (u0 if u0 > x0 else x0)
                height = (v1 if v1 < y1 else y1) - (v0 if v0 > y0 else y0)
                shared = (width if width > zero else zero) * (height if height > zero else zero)
                hits = np.int32(hits + (shared / (kept[4 * a.pitch + j] + area - shared) > limit))
            if hits:
                return True
        return False

    def run_task(io: Buffers, a: CpuArguments, task: int, thread: int) -> None:
        s, kept = a.sizes, pointer_to(real, io.workspace) + 5 * a.pitch * thread
        boxes = pointer_to(storage, io.boxes) + task // s.classes * s.count * 4
        dst, given, count = io.dst + task * s.most, kept + s.most, 0
        for i in range(s.count):
            index = io.order[task * s.count + i]
            if count == s.most or not 0 <= index < s.count:
                break
            store(given, widen(load(boxes + 4 * index, 4)))
            (x0, x1), (y0, y1) = side(a, given[0], given[2]), side(a, given[1], given[3])
            box = x0, y0, x1, y1, (x1 - x0) * (y1 - y0)
            if not is_covered(a, kept, count, box):
                place = kept + count
                place[0], place[a.pitch], place[2 * a.pitch], place[3 * a.pitch] = x0, y0, x1, y1
                place[4 * a.pitch], dst[count] = box[4], task * s.count + index
                count += 1
        for i in range(count, s.most):
            dst[i] = -1

    return run_task
