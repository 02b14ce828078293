"""This kernel folds the border of a padded gradient back into the array, on the CPU.

Tiling: a task is one plane of the result, and a vector holds `lanes` of a pixel's channels.

Contract: the arrays are (outer, z, y, x, inner). The kernel writes all of `dst`.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.casts import caster
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import Vector, load_part, splat, store_part
from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._kernels.conv.cpu.abi import Buffers
from opkernels.conv_transpose.abi import Fold


def fold(isa: str, dtype: DType, lanes: int) -> Callable[..., None]:
    real = FLOAT64 if dtype == FLOAT64 else FLOAT32
    stored, zero = dtype.storage, real.storage(0)
    widen, narrow = caster(isa, dtype, real), caster(isa, real, dtype)

    @inline
    def summed(a: Fold, src: Any, z: int, y: int, x: int, count: int) -> Vector:
        total, table = splat(zero, lanes), a.table
        for i in range(table[a.z.first + z], table[a.z.first + z + 1]):
            for j in range(table[a.y.first + y], table[a.y.first + y + 1]):
                for k in range(table[a.x.first + x], table[a.x.first + x + 1]):
                    pixel = (table[i] * a.y.padded + table[j]) * a.x.padded + table[k]
                    total = total + widen(load_part(src + pixel * a.inner, lanes, count))
        return narrow(total)

    def run_task(io: Buffers, a: Fold, task: int, thread: int) -> None:
        outer, z = divmod(task, a.z.size)
        src = pointer_to(stored, io.src) + outer * a.z.padded * a.y.padded * a.x.padded * a.inner
        for y in range(a.y.size):
            for x in range(a.x.size):
                dst = pointer_to(stored, io.dst) + ((task * a.y.size + y) * a.x.size + x) * a.inner
                for c in range(0, a.inner, lanes):
                    store_part(dst + c, summed(a, src + c, z, y, x, a.inner - c), a.inner - c)

    return run_task
