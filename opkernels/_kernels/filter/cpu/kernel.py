"""This kernel runs a dense or a separable filter on the CPU, in one pass over memory.

Tiling: a task is a band of rows of one plane, within a strip of columns. It converts each source
row once, with its border, into a ring that holds a window's height of them. A pass along z fills
the ring from several planes. Each later pass makes one line in the workspace, and the last writes
the result's row. Channels stay interleaved, so every pass adds up lines that are shifted.

A tall box takes three additions a row, whatever its height, and no subtraction, so one bright row
cannot spoil the later sums (van Herk, 1992). Its rows are cut into blocks of its height. A window
is then a suffix of one block, which replaces that row in the ring, plus a prefix of the next.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src`, and writes all of
`dst`, or with `has_nan` at least its NaNs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import address_of, call, inline, on_stack, pointer_to
from opkernels._kernels.filter.cpu.abi import Buffers, Call, Lines, Source

REPAIRED = 128  # outputs that are recomputed together
_CALL_WORDS = len(Call._fields)


class Strip(NamedTuple):
    outer: int
    front: int  # the first plane that it reads
    left: int  # the first column that it reads
    pixels: int  # that it reads of a row


def lines() -> Callable[..., None]:
    def run_task(io: Buffers, a: Lines, task: int, thread: int) -> None:
        source, workspace = a.source, io.workspace + thread * a.share
        z, y, x, inner = source.z, source.y, source.x, source.inner
        task, plane = divmod(task, z.out)  # Neighbouring planes share most of their inputs.
        task, left = divmod(task, x.tasks)
        outer, top = divmod(task, y.tasks)
        top, left = top * y.step, left * x.step
        columns, loaded, flag = min(x.step, x.out - left), 0, on_stack(np.int64, 1)
        strip = Strip(outer, plane - z.before, left - x.before, columns + x.taps - 1)
        for row in range(min(y.step, y.out - top)):
            pixel = ((outer * z.out + plane) * y.out + top + row) * x.out + left
            dst = io.dst + pixel * inner * source.out_itemsize
            if a.has_nan:
                call(a.has_nan, dst, columns * inner, flag)
                if not flag[0]:
                    continue
            for i in range(max(loaded, row), row + y.taps):
                _fill_ring(io, a, workspace, strip, top + i - y.before, i % y.taps)
                if a.box.add:
                    _sum_box(a, workspace, i, strip.pixels * inner)
            loaded = row + y.taps
            for i in range(a.call_count):
                routine, step, start, halo = _call_at(a, i)
                if i == a.refills:
                    line = workspace + a.line_start
                    call(source.load, source, line, strip.left, strip.pixels, 0, line)
                shift = row % y.taps * a.planes * a.pitch if i == 0 and not a.box.add else 0
                line = dst if i == a.call_count - 1 else workspace + start
                if a.has_nan:
                    _repair(a, workspace, shift, columns * inner, dst, flag)
                else:
                    call(routine, step, workspace, shift, columns * inner + halo, line)

    return run_task


@inline
def _call_at(a: Lines, i: int) -> tuple[int, int, int, int]:
    words = a.calls + i * _CALL_WORDS
    return words[0], words[1], words[2], words[3]


@inline
def _repair(a: Lines, workspace: Bytes, shift: int, length: int, dst: Bytes, flag: Longs) -> None:
    """Run the only call on those short runs of a row that have a NaN."""
    routine, step, _, _ = _call_at(a, 0)
    for i in range(0, length, REPAIRED):
        run, count = dst + i * a.source.out_itemsize, min(length - i, REPAIRED)
        call(a.has_nan, run, count, flag)
        if flag[0]:
            call(routine, step, workspace, shift + i * a.itemsize, count, run)


@inline
def find_row(io: Buffers, source: Source, outer: int, z: int, y: int) -> int:
    """Return the address of a row of the padded source, or 0 if it is all fill."""
    z, y = bordered(z, source.z.size, source.z.border), bordered(y, source.y.size, source.y.border)
    row = (outer * source.z.size + z) * source.y.size + y
    return (
        0
        if min(z, y) < 0
        else address_of(io.src) + row * source.x.size * source.inner * source.itemsize
    )


@inline
def _fill_ring(io: Buffers, a: Lines, workspace: Bytes, strip: Strip, y: int, slot: int) -> None:
    source, ring = a.source, workspace + slot * a.planes * a.pitch
    # The pass along y pads the result of the pass along z, and not its input.
    combines = a.deep.routine != 0 and bordered(y, source.y.size, source.y.border) >= 0
    planes = workspace + a.planes_start if combines else ring
    for tap in range(source.z.taps if combines else a.planes):
        row, line = find_row(io, source, strip.outer, strip.front + tap, y), planes + tap * a.pitch
        call(source.load, source, row, strip.left, strip.pixels, source.inner, line)
    if combines:
        call(a.deep.routine, a.deep.step, workspace, 0, strip.pixels * source.inner, ring)


@inline
def _sum_box(a: Lines, workspace: Bytes, i: int, length: int) -> None:
    """Take in row `i`, and write the sum of the window that ends there into the line."""
    height, prefix, null = a.source.y.taps, workspace + a.box.prefix_start, pointer_to(np.uint8, 0)
    slot = i % height
    row, ends_block = workspace + slot * a.pitch, slot == height - 1
    call(a.box.add, row, prefix if slot else null, length, prefix)
    if i >= height - 1:
        suffix = null if ends_block else row + a.pitch
        call(a.box.add_for_line, prefix, suffix, length, workspace + a.box.line_start)
    for j in range(1, height - 1 if ends_block else 0):
        call(a.box.add, row + -j * a.pitch, row + (1 - j) * a.pitch, length, row + -j * a.pitch)
