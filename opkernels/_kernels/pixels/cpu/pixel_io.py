"""This module generates a SIMD pixel reader and writer for each layout on the CPU.

Both take a row from `row_finder`, and access the first `count` of the `lanes` pixels that start at
an even column `x`. A reader returns a tuple with one vector per channel, and a writer takes such a
tuple. Subsampled chroma has half as many lanes.
"""

from typing import Any

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.shuffles import deinterleave, interleave
from opkernels._backends.cpu.simd import load_part, store_part
from opkernels._kernels.pixels.formats import PACKED, PAIRS, SEMIPLANAR, Format


def row_finder(fmt: Format, sample: type) -> Any:
    shift = fmt.rows - 1

    @inline
    def find(frame: Longs, image: int, y: int) -> Any:
        """Return the start of row `y` in the three planes. cpu/frame.py packs `frame`."""
        half = y >> shift
        return (
            pointer_to(sample, frame[0]) + (frame[3] + y * frame[4] + image * frame[5]),
            pointer_to(sample, frame[1]) + (frame[6] + half * frame[7] + image * frame[8]),
            pointer_to(sample, frame[2]) + (frame[9] + half * frame[10] + image * frame[11]),
        )

    return find


def reader(fmt: Format, lanes: int) -> Any:
    channels, luma_at, chroma_at = len(fmt.channels), fmt.luma_at, 1 - fmt.luma_at
    samples, double, half = channels * lanes, 2 * lanes, lanes // 2

    def packed(row: Any, x: int, count: int) -> Any:
        return deinterleave(load_part(row[0] + x * channels, samples, count * channels), channels)

    def pairs(row: Any, x: int, count: int) -> Any:
        both = deinterleave(load_part(row[0] + 2 * x, double, 2 * count), 2)
        u, v = deinterleave(both[chroma_at], 2)
        return both[luma_at], u, v

    def semiplanar(row: Any, x: int, count: int) -> Any:
        u, v = deinterleave(load_part(row[1] + x, lanes, (count + 1) & -2), 2)
        return load_part(row[0] + x, lanes, count), u, v

    def planar(row: Any, x: int, count: int) -> Any:
        at, some = x >> 1, (count + 1) >> 1
        return (
            load_part(row[0] + x, lanes, count),
            load_part(row[1] + at, half, some),
            load_part(row[2] + at, half, some),
        )

    return inline({PACKED: packed, PAIRS: pairs, SEMIPLANAR: semiplanar}.get(fmt.layout, planar))


def writer(fmt: Format) -> Any:
    """Return the writer for `fmt`.

    In 4:2:0, it writes chroma only if `first` is set, which marks the upper row of a pair.
    """
    channels, luma_at = len(fmt.channels), fmt.luma_at

    def packed(row: Any, x: int, count: int, pixels: Any, first: bool) -> None:
        store_part(row[0] + x * channels, interleave(pixels), count * channels)

    def pairs(row: Any, x: int, count: int, pixels: Any, first: bool) -> None:
        luma, chroma = pixels[0], interleave((pixels[1], pixels[2]))
        store_part(
            row[0] + 2 * x, interleave((chroma, luma) if luma_at else (luma, chroma)), 2 * count
        )

    def semiplanar(row: Any, x: int, count: int, pixels: Any, first: bool) -> None:
        store_part(row[0] + x, pixels[0], count)
        if first:
            store_part(row[1] + x, interleave((pixels[1], pixels[2])), (count + 1) & -2)

    def planar(row: Any, x: int, count: int, pixels: Any, first: bool) -> None:
        store_part(row[0] + x, pixels[0], count)
        if first:
            store_part(row[1] + (x >> 1), pixels[1], (count + 1) >> 1)
            store_part(row[2] + (x >> 1), pixels[2], (count + 1) >> 1)

    return inline({PACKED: packed, PAIRS: pairs, SEMIPLANAR: semiplanar}.get(fmt.layout, planar))
