"""The `stage` routine copies a box of the source into the workspace, with zeros for padding.

Contract: the routine takes every `step_y`th row and `step_x`th column from the box's corner, and
reads nothing outside `src`. It writes rows in order and in whole vectors, so the view needs a spare
cache line after each plane, or after its last pixel. Whatever lies between a pixel's last channel
and the next pixel is left undefined, except that a zero follows an odd number of bfloat16 channels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.lanes import first_lanes
from opkernels._backends.cpu.shuffles import deinterleave, interleave, load_transposed, transpose
from opkernels._backends.cpu.simd import Vector, gather, load, load_rows, prefetch, splat, store
from opkernels._backends.cpu.target import LANES
from opkernels._core.dtypes import BFLOAT16, DType
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE, Box, Buffers, Layer, View
from opkernels._kernels.conv.cpu.elements import widener

PREFETCH_DISTANCE = 8  # the prefetch distance, in rows or in squares


class Run(NamedTuple):
    """A run is the pixels of one row of a box that lie inside the image."""

    src: Any
    remaining: int  # elements from `src` to the end of the source
    pixels: int
    step: int  # elements between the pixels


def stager(
    isa: str, source: DType, dtype: DType, channels_last: bool, planar: bool, patch_dtype: DType
) -> Callable[..., None]:
    """Return the routine, which rounds `source` to `dtype` and then converts as `widener` does."""
    stage_plane = plane_stager(isa, source, dtype, channels_last, planar, patch_dtype)

    def stage(io: Buffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int) -> None:
        area = layer.height * layer.width
        plane = box.image * area * layer.src_pixel_stride
        plane += box.channel * (1 if channels_last else area)
        size = (layer.batch * area - 1) * layer.src_pixel_stride + layer.channels_in
        stage_plane(io, layer, box, view, step_y, step_x, plane, size, 0, box.channels)

    return stage


def plane_stager(
    isa: str, source: DType, dtype: DType, channels_last: bool, planar: bool, patch_dtype: DType
) -> Any:
    """Return a helper that stages `channels` channels, after the view's first `done`.

    They start at offset `plane` of a source of `size` elements, or are zeros if that is negative.
    """
    storage, kind = source.storage, patch_dtype.storage
    in_pairs = patch_dtype == BFLOAT16
    put = _in_whole_pairs if in_pairs else _whole
    copy, widen, lanes = copier(isa, source, dtype, channels_last, planar, patch_dtype, put)
    if in_pairs:
        copy = _interleaving_colours(widen, copy, channels_last, width=4)

    @inline
    def clear(layer: Layer, dst: Any, count: int) -> None:
        for i in range(0, count, lanes):
            store(dst + i, widen(splat(storage(layer.src_zero), lanes), layer))

    @inline
    def stage_plane(
        io: Buffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int,
        plane: int, size: int, done: int, channels: int,
    ) -> None:  # fmt: skip
        begin, end = columns_inside(layer, box, step_x)
        column, height = layer.src_pixel_stride if channels_last else 1, layer.height * (plane >= 0)
        corner, src = plane + (box.left + begin * step_x) * column, pointer_to(storage, io.src)
        planes, pitch = (channels, 1) if planar else (1, view.pitch)
        start = pointer_to(kind, view.data) + (done * view.pitch if planar else done)
        for row in range(box.rows):
            y, dst = box.top + row * step_y, start + row * view.row_pitch
            first, last = (begin, end) if 0 <= y < height else (0, 0)
            for c in range(planes if first else 0):
                clear(layer, dst + c * view.pitch, first * pitch)
            if first < last:
                at = corner + y * layer.width * column
                run = Run(src + at, size - at, last - first, step_x * column)
                copy(layer, run, channels, dst + first * pitch, view.pitch)
            for c in range(planes if last < box.columns else 0):
                clear(layer, dst + (c * view.pitch + last * pitch), (box.columns - last) * pitch)

    return stage_plane


def copier(
    isa: str, source: DType, dtype: DType, channels_last: bool, planar: bool, patch_dtype: DType,
    put: Any,
) -> tuple[Any, Any, int]:  # fmt: skip
    """Return the helper that copies a `Run`, the one that converts a vector, and a vector's lanes.

    `put` is like `store_part`, and stores a vector of a pixel's channels.
    """
    lanes, widen = LANES[isa] * 4 // patch_dtype.itemsize, widener(isa, dtype, patch_dtype)
    if source != dtype:
        widen = _after_rounding(narrowing(isa, dtype), widen)
    if planar != channels_last:
        return _planes(widen, lanes) if planar else _pixels(widen, lanes, put), widen, lanes
    copy = _transposer(widen, source, planar, _whole if planar else put)
    if not planar:
        copy = _interleaving_colours(widen, copy, channels_last, width=3)
    return copy, widen, lanes


@inline
def _whole(dst: Any, vector: Vector, count: int) -> None:
    store(dst, vector)


@inline
def _in_whole_pairs(dst: Any, vector: Vector, count: int) -> None:
    """Store a pixel's channels, with a zero after an odd one for the dot product of pairs."""
    store(dst, first_lanes(vector, count, 0) if count % 2 else vector)


@inline
def columns_inside(layer: Layer, box: Box, step: int) -> tuple[int, int]:
    """Return the range of the box's columns that lie inside the image."""
    begin = min(max((step - 1 - box.left) // step, 0), box.columns)
    return begin, min(max((layer.width - box.left + step - 1) // step, begin), box.columns)


def _after_rounding(narrow: Any, widen: Any) -> Any:
    @inline
    def convert(raw: Vector, layer: Layer) -> Vector:
        return widen(narrow(raw), layer)

    return convert


def _interleaving_colours(widen: Any, general: Any, channels_last: bool, width: int) -> Any:
    """Give a copy helper a fast path for three channels, which leave its vectors mostly empty.

    A pixel of the patch has `width` channels. If that is 4, the last is zero.
    """
    step, span = 3 if channels_last else 1, 3 * LINE

    def from_pixels(colour: int, layer: Layer, src: Any) -> Vector:
        return deinterleave(load(src, span), 3)[colour]

    def from_planes(colour: int, layer: Layer, src: Any) -> Vector:
        first = src + colour * layer.z.src_plane
        prefetch(first + 2 * layer.width)
        return load(first, LINE)

    read = inline(from_pixels if channels_last else from_planes)

    @rowwise
    def channel(index: int, layer: Layer, src: Any) -> Vector:
        return first_lanes(widen(read(min(index, 2), layer, src), layer), LINE * (index < 3), 0)

    @inline
    def copy(layer: Layer, run: Run, channels: int, dst: Any, pitch: int) -> None:
        if channels == 3 and pitch == width and run.step == step and run.pixels >= LINE:
            for start in range(0, run.pixels, LINE):
                x = min(start, run.pixels - LINE)
                store(dst + width * x, interleave(channel(rows(width), layer, run.src + step * x)))
        else:
            general(layer, run, channels, dst, pitch)

    return copy


def _reader(lanes: int) -> Any:
    double = 2 * lanes

    @outline
    def one_by_one(src: Any, step: int, last: int) -> Vector:
        return gather(src, step, lanes, last)

    @inline
    def read(run: Run, at: int, step: int) -> Vector:
        """Load a vector, which may extend past the box but never past the end of the source."""
        if step == 1 and at + lanes <= run.remaining:
            return load(run.src + at, lanes)
        if step == 2 and at + double <= run.remaining:
            return deinterleave(load(run.src + at, double), 2)[0]
        return one_by_one(run.src + at, step, run.remaining - 1 - at)

    return read


def _pixels(widen: Any, lanes: int, put: Any) -> Any:
    read, spills = _reader(lanes), put is _whole

    @inline
    def copy(layer: Layer, run: Run, channels: int, dst: Any, pitch: int) -> None:
        pixels, length = run.pixels, channels
        if run.step == pitch and (spills or pitch == channels):
            pixels, length = 1, (pixels - 1) * pitch + channels
        for x in range(pixels):
            for i in range(0, length, lanes):
                values = widen(read(run, x * run.step + i, 1), layer)
                put(dst + (x * pitch + i), values, length - i)
                prefetch(run.src + (x * run.step + i + 2 * layer.width * layer.src_pixel_stride))

    return copy


def _planes(widen: Any, lanes: int) -> Any:
    read = _reader(lanes)

    @inline
    def copy(layer: Layer, run: Run, channels: int, dst: Any, pitch: int) -> None:
        for c in range(channels):
            for x in range(0, run.pixels, lanes):
                at = c * layer.z.src_plane + x * run.step
                raw = read(run, at, run.step)
                store(dst + (c * pitch + x), widen(raw, layer))
                # Short rows end before the hardware prefetcher detects the pattern.
                prefetch(run.src + (at + PREFETCH_DISTANCE * layer.width))

    return copy


def _transposer(widen: Any, dtype: DType, planar: bool, put: Any) -> Any:
    """Return a copy helper that transposes the source's `lines` (pixels or channels) into lanes."""
    read = _reader(SQUARE)

    @rowwise
    def read_line(i: int, run: Run, at: int, spacing: int, lines: int, step: int) -> Vector:
        return read(run, at + min(i, lines - 1) * spacing, step)

    @outline
    def read_lines(run: Run, at: int, spacing: int, lines: int, step: int) -> Any:
        return transpose(read_line(rows(SQUARE), run, at, spacing, lines, step))

    def read_floats(src: Any, spacing: int) -> Any:
        return load_transposed(src, spacing, SQUARE, SQUARE)

    def read_narrow(src: Any, spacing: int) -> Any:
        return transpose(load_rows(src, spacing, SQUARE, SQUARE))

    read_square = inline(read_floats if dtype == "float32" else read_narrow)

    @rowwise
    def store_line(
        raw: Vector, i: int, layer: Layer, dst: Any, pitch: int, count: int, lanes: int
    ) -> None:
        if i < count:
            put(dst + i * pitch, widen(raw, layer), lanes)

    @inline
    def copy(layer: Layer, run: Run, channels: int, dst: Any, pitch: int) -> None:
        if planar:
            lines, spacing, length, step = run.pixels, run.step, channels, 1
        else:
            lines, spacing, length, step = channels, layer.z.src_plane, run.pixels, run.step
        for done in range(0, lines, SQUARE):
            # Channels are copied last to first, since a partial vector spills into the next pixel.
            line = done if planar else (lines - 1 - done) // SQUARE * SQUARE
            for i in range(0, length, SQUARE):
                at = line * spacing + i * step
                if planar and i % LINE == 0:
                    for j in range(PREFETCH_DISTANCE * SQUARE, (PREFETCH_DISTANCE + 1) * SQUARE):
                        prefetch(run.src + (at + j * spacing))
                if step == 1 and at + (SQUARE - 1) * spacing + SQUARE <= run.remaining:
                    square = read_square(run.src + at, spacing)
                else:
                    square = read_lines(run, at, spacing, lines - line, step)
                first = dst + (i * pitch + line)
                store_line(square, rows(SQUARE), layer, first, pitch, length - i, lines - line)

    return copy
