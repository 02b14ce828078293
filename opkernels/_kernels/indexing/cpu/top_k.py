"""These CPU kernels find the best elements of lines.

Tiling: `best` takes a contiguous line in vectors, or a strip of neighbouring lines with a SIMD lane
for each. `select` takes one line. It collects the elements that beat the worst one kept so far, and
whenever its buffer is full, sorts it and keeps `k`. So most of a long line is only scanned.

Contract: ../top_k.py defines the arguments. The kernels write all of `dst`, and do not depend on
the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.jit import inline, outline, pointer_to
from opkernels._backends.cpu.simd import Vector, load, load_every, load_part, splat, store
from opkernels._kernels.indexing.cpu.keys import if_below, keys_of, lane_numbers, least_lane
from opkernels._kernels.indexing.top_k import DIGITS, STRIP, CpuArguments

LANES = 16
FEW = 40  # Up to so many pairs, an insertion sort is the faster.
LEAST, FARTHEST = np.iinfo(np.int64).min, np.iinfo(np.int32).max


class Buffers(NamedTuple):
    dst: Longs
    src: Bytes
    workspace: Longs


def _types(itemsize: int) -> tuple[Any, Any]:
    """Return the types of an element's bits and of its key."""
    return np.dtype(f"i{itemsize}").type, np.dtype(f"i{max(itemsize, 4)}").type


@inline
def _keys(a: CpuArguments, words: Vector, nan: int) -> Vector:
    return keys_of(words, a.keys.flip, a.keys.infinity, nan)


@inline
def _better(a: CpuArguments, old: Vector, found: Vector, new: Vector, places: Vector) -> Any:
    """Return each lane's better key and its place. The new ones come later in the line."""
    if a.keys.backwards:
        return if_below(old, new, old, new), if_below(old, new, found, places)
    return if_below(new, old, new, old), if_below(new, old, places, found)


def best(itemsize: int) -> Callable[..., None]:
    bits, key = _types(itemsize)

    @inline
    def along(a: CpuArguments, line: Any) -> Any:
        first = _keys(a, splat(line[0], LANES), a.keys.first_nan)
        least = _keys(a, load_part(line, LANES, a.size), a.keys.nan)
        lanes, zeros, size = lane_numbers(least), splat(key(0), LANES), splat(key(a.size), LANES)
        # Lanes past the end repeat the first element, and the last vector overlaps the one before.
        least, found = if_below(lanes, size, least, first), if_below(lanes, size, lanes, zeros)
        for i in range(LANES, a.size, LANES):
            at = min(i, a.size - LANES)
            new = _keys(a, load(line + at, LANES), a.keys.nan)
            least, found = _better(a, least, found, new, lanes + splat(key(at), LANES))
        smallest, start = least_lane(least), least_lane(first)
        if min(smallest, start) > a.keys.bound:
            return -1
        if start < smallest:
            return 0
        found, far = zeros - found if a.keys.backwards else found, splat(key(FARTHEST), LANES)
        return abs(np.int64(least_lane(if_below(splat(smallest, LANES), least, far, found))))

    @inline
    def across(a: CpuArguments, src: Any, dst: Longs, width: int, scratch: Longs) -> None:
        least, found = pointer_to(key, scratch), pointer_to(key, scratch + STRIP)
        for j in range(0, width, LANES):
            store(least + j, _keys(a, load_part(src + j, LANES, width - j), a.keys.first_nan))
            store(found + j, splat(key(0), LANES))
        for i in range(1, a.size):
            for j in range(0, width, LANES):
                new = _keys(a, load_part(src + (i * a.inner + j), LANES, width - j), a.keys.nan)
                old, places = load(least + j, LANES), load(found + j, LANES)
                old, places = _better(a, old, places, new, splat(key(i), LANES))
                store(least + j, old)
                store(found + j, places)
        for j in range(width):
            dst[j] = found[j] if least[j] <= a.keys.bound else -1

    def run_task(io: Buffers, a: CpuArguments, task: int, thread: int) -> None:
        src, strips = pointer_to(bits, io.src), (a.inner + STRIP - 1) // STRIP
        for unit in range(task * a.block, min((task + 1) * a.block, a.units)):
            if a.inner == 1:
                io.dst[unit] = along(a, src + unit * a.size)
            else:
                outer, first = unit // strips, unit % strips * STRIP
                across(
                    a, src + (outer * a.size * a.inner + first), io.dst + (outer * a.inner + first),
                    min(STRIP, a.inner - first), io.workspace + thread * a.share,
                )  # fmt: skip

    return run_task


@outline
def _sort(pairs: Longs, spare: Longs, starts: Longs, count: int) -> int:
    """Sort (key, index) pairs by key, stably, and return their count.

    This is a radix sort that skips the bytes in which all the keys agree.
    """
    if count <= FEW:
        for i in range(1, count):
            key, index, j = pairs[2 * i], pairs[2 * i + 1], i
            while j and pairs[2 * j - 2] > key:
                pairs[2 * j], pairs[2 * j + 1], j = pairs[2 * j - 2], pairs[2 * j - 1], j - 1
            pairs[2 * j], pairs[2 * j + 1] = key, index
        return count
    lowest, varying = pairs[0], 0
    for i in range(count):
        lowest = min(lowest, pairs[2 * i])
    for i in range(count):
        varying |= pairs[2 * i] - lowest
    src, dst, is_in_spare = pairs, spare, False
    for shift in range(0, 64, 8):
        if not varying >> shift & DIGITS - 1:
            continue
        for digit in range(DIGITS):
            starts[digit] = 0
        for i in range(count):
            starts[src[2 * i] - lowest >> shift & DIGITS - 1] += 2
        total = 0
        for digit in range(DIGITS):
            starts[digit], total = total, total + starts[digit]
        for i in range(count):
            digit = src[2 * i] - lowest >> shift & DIGITS - 1
            store(dst + starts[digit], load(src + 2 * i, 2))
            starts[digit] += 2
        src, dst, is_in_spare = dst, src, not is_in_spare
    for i in range(2 * count if is_in_spare else 0):
        pairs[i] = spare[i]
    return count


def select(itemsize: int) -> Callable[..., None]:
    bits, key = _types(itemsize)

    @inline
    def collect(a: CpuArguments, line: Any, pairs: Longs) -> int:
        spare, starts = pairs + 2 * a.capacity, pairs + 4 * a.capacity
        count, bound, keys = 0, a.keys.bound, pointer_to(key, starts + DIGITS)
        for first in range(0, a.size, LANES):
            if a.inner == 1:
                words = load_part(line + first, LANES, a.size - first)
            else:
                words = load_every(line + first * a.inner, a.inner, LANES, a.size - first)
            new = _keys(a, words, a.keys.nan)
            if least_lane(new) > bound:
                continue
            if count > a.capacity - LANES:
                _sort(pairs, spare, starts, count)
                count, worst = a.k, pairs[2 * a.k - 2]
                bound = worst - 1 if worst > LEAST else worst
            store(keys, new)
            for i in range(min(LANES, a.size - first)):
                pairs[2 * count], pairs[2 * count + 1] = keys[i], first + i
                count += keys[i] <= bound
        return _sort(pairs, spare, starts, count)

    def run_task(io: Buffers, a: CpuArguments, task: int, thread: int) -> None:
        pairs = io.workspace + thread * a.share
        for unit in range(task * a.block, min((task + 1) * a.block, a.units)):
            outer, inner = unit // a.inner, unit % a.inner
            line = pointer_to(bits, io.src) + (outer * a.size * a.inner + inner)
            count = collect(a, line, pairs)
            for i in range(a.k):
                io.dst[(outer * a.k + i) * a.inner + inner] = pairs[2 * i + 1] if i < count else -1

    return run_task
