"""These CPU kernels run the stages of a group norm, which ../problem.py defines.

Tiling: a task of `moments` or `apply` is a chunk of one image's pixels, vectorised along the
channels. A task of `factors` is one group of one image, and works in float64.

Contract: abi.py defines the arguments. Each kernel writes all of `dst`.
"""

from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.scalar_code import activator
from opkernels._backends.cpu.simd import ZERO, fma, lane_sum, load, load_part, splat, store_part
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.norm.cpu.abi import LANES, Buffers, GroupArguments
from opkernels._kernels.prescale import LARGEST, SMALLEST


@inline
def _chunk(a: GroupArguments, task: int) -> tuple[int, int, int]:
    """Return a task's image, the offset of its first element, and its count of pixels."""
    image, chunk = divmod(task, a.chunks)
    first = chunk * a.chunk
    return image, (image * a.pixels + first) * a.columns, min(a.chunk, a.pixels - first)


def moments(isa: str, dtype: DType) -> Callable[..., None]:
    storage, widen = dtype.storage, widening(isa, dtype)

    def run_task(io: Buffers, a: GroupArguments, task: int, thread: int) -> None:
        _, start, pixels = _chunk(a, task)
        for c in range(0, a.columns, LANES):
            src, left = pointer_to(storage, io.src) + (start + c), a.columns - c
            pivot = widen(load_part(src, LANES, left))
            mean = squares = splat(ZERO, LANES)
            for i in range(1, pixels):  # This is Welford's update.
                x = widen(load_part(src + i * a.columns, LANES, left)) - pivot
                step = x - mean
                mean = fma(step, f.like(x, np.float32(1) / np.float32(i + 1)), mean)
                squares = fma(step, x - mean, squares)
            dst = io.dst + (3 * task * a.columns + c)
            store_part(dst, pivot, left)
            store_part(dst + a.columns, mean, left)
            store_part(dst + 2 * a.columns, squares, left)

    return run_task


def factors(isa: str, dtype: DType) -> Callable[..., None]:
    storage, widen = dtype.storage, widening(isa, dtype)

    @inline
    def sums(io: Buffers, a: GroupArguments, task: int, centre: float) -> tuple[float, float]:
        """Return the means of a group's deviations from `centre`, and of their squares."""
        (image, group), width = divmod(task, a.groups), a.columns // a.groups
        total, squares = 0.0, 0.0
        for chunk in range(a.chunks):
            pixels = min(a.chunk, a.pixels - chunk * a.chunk)
            at = io.last + (3 * (image * a.chunks + chunk) * a.columns + group * width)
            for c in range(width):
                d = np.float64(at[c]) - centre + at[a.columns + c]
                total += pixels * d
                squares += pixels * d * d + at[2 * a.columns + c]
        return total / (a.pixels * width), squares / (a.pixels * width)

    @inline
    def source_sums(
        io: Buffers, a: GroupArguments, task: int, centre: float
    ) -> tuple[float, float]:
        """Return the same as `sums`, from the source, with no float32 squares on the way."""
        (image, group), width = divmod(task, a.groups), a.columns // a.groups
        total, squares = 0.0, 0.0
        for pixel in range(image * a.pixels, (image + 1) * a.pixels):
            at = pointer_to(storage, io.src) + (pixel * a.columns + group * width)
            for c in range(width):
                d = np.float64(lane_sum(widen(load(at + c, 1)))) - centre
                total, squares = total + d, squares + d * d
        return total / (a.pixels * width), squares / (a.pixels * width)

    @inline
    def divisor(a: GroupArguments, excess: float, squares: float) -> float:
        variance = squares - excess * excess
        return lane_sum(f.sqrt(splat((0.0 if variance < 0 else variance) + a.epsilon[0], 1)))

    def run_task(io: Buffers, a: GroupArguments, task: int, thread: int) -> None:
        (image, group), width = divmod(task, a.groups), a.columns // a.groups
        mean = np.float32(sums(io, a, task, ZERO)[0])
        excess, squares = sums(io, a, task, mean)
        if not SMALLEST <= divisor(a, excess, squares) < LARGEST:
            excess, squares = source_sums(io, a, task, mean)
        norm = divisor(a, excess, squares)
        dst = io.dst + 3 * image * a.columns
        for c in range(group * width, (group + 1) * width):
            gain = np.float32(a.vectors[c] / norm)
            dst[c], dst[a.columns + c] = mean, gain
            dst[2 * a.columns + c] = a.vectors[a.columns + c] - excess * gain

    return run_task


def apply(
    isa: str, dtype: DType, dst_dtype: DType, build: tuple[Activation, ...]
) -> Callable[..., None]:
    storage, widen, activate = dtype.storage, widening(isa, dtype), activator(isa, build)
    result, narrow = dst_dtype.storage, narrowing(isa, dst_dtype)

    def run_task(io: Buffers, a: GroupArguments, task: int, thread: int) -> None:
        image, start, pixels = _chunk(a, task)
        columns, factors = a.columns, io.last + 3 * image * a.columns
        for i in range(pixels):
            src = pointer_to(storage, io.src) + (start + i * columns)
            dst = pointer_to(result, io.dst) + (start + i * columns)
            for c in range(0, columns, LANES):
                left = columns - c
                x = widen(load_part(src + c, LANES, left)) - load_part(factors + c, LANES, left)
                gain = load_part(factors + (columns + c), LANES, left)
                y = fma(x, gain, load_part(factors + (2 * columns + c), LANES, left))
                slope = load_part(a.vectors + (2 * columns + c), LANES, left)
                store_part(dst + c, narrow(activate(a.activation, y, slope)), left)

    return run_task
