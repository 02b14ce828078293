"""These CPU kernels find the best elements of lines.

Tiling: `best` takes a contiguous line, or a strip of neighbouring lines with a SIMD lane for each.
`select` takes one line. It collects the elements that beat the worst one kept so far, and whenever
its buffer is full, merge-sorts it and keeps `k`. So most of a long line is only scanned. The loops
are written for LLVM to vectorise.

Contract: ../top_k.py defines the arguments. The kernels write all of `dst`, and do not depend on
the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.jit import inline, outline, pointer_to
from opkernels._kernels.indexing.top_k import STRIP, CpuArguments

CHUNK = 64  # elements that are passed over at once if none is a candidate
LEAST = np.iinfo(np.int64).min


class Buffers(NamedTuple):
    dst: Longs
    src: Bytes
    workspace: Longs


def _keys(itemsize: int, is_float: bool) -> tuple[Any, Any, Any, Any, Any]:
    """Return the types of bits and of keys, and three helpers that make keys."""
    bits, key = (np.dtype(f"i{size}").type for size in (itemsize, max(itemsize, 4)))
    magnitudes = np.iinfo(bits).max

    @inline
    def key_or(a: CpuArguments, word: Any, nan: Any) -> Any:
        if not is_float:
            return key(key(word) ^ key(a.keys.flip))
        magnitude = key(word & magnitudes)
        signed = key(-magnitude) if word < 0 else magnitude
        return key(nan) if magnitude > key(a.keys.infinity) else key(signed ^ key(a.keys.flip))

    @inline
    def key_of(a: CpuArguments, word: Any) -> Any:
        return key_or(a, word, a.keys.nan)

    @inline
    def least_of(a: CpuArguments, words: Any, count: int) -> Any:
        least = key_of(a, words[0])
        for i in range(count):
            least = min(least, key_of(a, words[i]))
        return least

    return bits, key, key_or, key_of, least_of


def best(itemsize: int, is_float: bool) -> Callable[..., None]:
    bits, key, key_or, key_of, least_of = _keys(itemsize, is_float)

    @inline
    def along(a: CpuArguments, line: Any) -> Any:
        least = least_of(a, line, a.size)
        if key_or(a, line[0], a.keys.first_nan) < least:
            return 0
        if least > a.keys.bound:
            return -1
        # The index is reversed by a XOR, so that one minimum finds the first or the last.
        turn, found = np.int32(-a.keys.backwards), np.int32(0x7FFFFFFF)
        for i in range(a.size):
            place = np.int32(np.int32(i) ^ turn)
            found = min(found, place if key_of(a, line[i]) == least else np.int32(0x7FFFFFFF))
        return np.int64(found ^ turn)

    @inline
    def across(a: CpuArguments, src: Any, dst: Longs, width: int, scratch: Longs) -> None:
        least, found = pointer_to(key, scratch), pointer_to(key, scratch + STRIP)
        for j in range(width):
            least[j], found[j] = key_or(a, src[j], a.keys.first_nan), 0
        for i in range(1, a.size):
            row = src + i * a.inner
            for j in range(width):
                new, old, place = key_of(a, row[j]), least[j], found[j]
                wins = (new < old) | ((new == old) & (a.keys.backwards != 0))
                least[j], found[j] = min(new, old), key(i) if wins else place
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
                    min(STRIP, a.inner - first), io.workspace + 4 * thread * a.capacity,
                )  # fmt: skip

    return run_task


@outline
def _sort(pairs: Longs, spare: Longs, count: int) -> int:
    """Sort (key, index) pairs by key with a stable merge sort, and return their count."""
    src, dst, width, swapped = pairs, spare, 1, False
    while width < count:
        at = 0
        while at < count:
            middle, end = min(at + width, count), min(at + 2 * width, count)
            i, j = at, middle
            if j < end and src[2 * j] < src[2 * j - 2]:
                while i < middle and j < end:
                    right = int(src[2 * j] < src[2 * i])
                    taken = j if right else i
                    dst[2 * at], dst[2 * at + 1] = src[2 * taken], src[2 * taken + 1]
                    i, j, at = i + 1 - right, j + right, at + 1
            while at < end:
                taken = i if i < middle else at
                dst[2 * at], dst[2 * at + 1] = src[2 * taken], src[2 * taken + 1]
                i, at = i + 1, at + 1
        src, dst, width, swapped = dst, src, 2 * width, not swapped
    for i in range(2 * count if swapped else 0):
        pairs[i] = spare[i]
    return count


def select(itemsize: int, is_float: bool) -> Callable[..., None]:
    bits, _, _, key_of, least_of = _keys(itemsize, is_float)

    @inline
    def collect(a: CpuArguments, line: Any, pairs: Longs, spare: Longs) -> int:
        count, bound = 0, a.keys.bound
        for first in range(0, a.size, CHUNK):
            end = min(first + CHUNK, a.size)
            if a.inner == 1 and end - first == CHUNK and least_of(a, line + first, CHUNK) > bound:
                continue
            for i in range(first, end):
                key = key_of(a, line[i * a.inner])
                if key > bound:
                    continue
                if count == a.capacity:
                    _sort(pairs, spare, count)
                    count, worst = a.k, pairs[2 * a.k - 2]
                    bound = worst - 1 if worst > LEAST else worst
                pairs[2 * count], pairs[2 * count + 1] = key, i
                count += 1
        return _sort(pairs, spare, count)

    def run_task(io: Buffers, a: CpuArguments, task: int, thread: int) -> None:
        pairs = io.workspace + 4 * thread * a.capacity
        for unit in range(task * a.block, min((task + 1) * a.block, a.units)):
            outer, inner = unit // a.inner, unit % a.inner
            line = pointer_to(bits, io.src) + (outer * a.size * a.inner + inner)
            count = collect(a, line, pairs, pairs + 2 * a.capacity)
            for i in range(a.k):
                io.dst[(outer * a.k + i) * a.inner + inner] = pairs[2 * i + 1] if i < count else -1

    return run_task
