"""Convert colours on the CPU, with a reader, a transform and a writer fused into one loop.

Tiling: a task converts several lines of cells (_kernels/pixels/cell.py), and a step converts one
register of cells. Memory-bound modes (channel shuffles and float32 matrices) use non-temporal
stores when the frames would not fit in the cache.

Contract: `frames` holds the packed source frame, then the packed result frame. Nothing outside
their rows is read or written. The two frames must not overlap.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.shuffles import mover
from opkernels._backends.cpu.simd import (
    PIECE,
    can_stream,
    end_streaming,
    load_part,
    store_all,
    store_part,
    stream_all,
)
from opkernels._kernels.pixels import cell
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.cpu.cell_code import Step, cell_width
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.lines import range_converter
from opkernels._kernels.pixels.cpu.rows import Rows, prefetch_ahead, row_finder
from opkernels._kernels.pixels.spaces import SPACES
from opkernels.cvt_color.cpu.launcher import Arguments

STREAM_PREFETCH_BYTES = 512  # the prefetch distance of the memory-bound modes


def converter(c: Conversion, isa: str) -> Callable[..., None]:
    convert_line = _line_converter(c, isa)

    def run_task(frames: Longs, a: Arguments, task: int, thread: int) -> None:
        image, line = divmod(task * a.task_lines, a.lines)
        for _ in range(min(a.task_lines, a.all_lines - task * a.task_lines)):
            convert_line(frames, a, image, line)
            image, line = (image, line + 1) if line + 1 < a.lines else (image + 1, 0)
        if a.non_temporal:
            end_streaming()

    return run_task


def _line_converter(c: Conversion, isa: str) -> Any:
    step = Step(c, cell.traced(c, width=cell_width(c)), isa)
    inputs = Rows(step.cell.inputs, c.dtype, step.cells, step.margin)
    outputs = Rows(step.cell.outputs, c.result, step.cells)
    locate_src, locate_dst = inputs.locator(), outputs.locator()
    convert_cells, fast_row = range_converter(step, inputs, outputs), _memory_bound_row(step)
    is_mosaic, repeat_border = bool(c.src.mosaic), _border_repeater(c)
    memory_bound = fast_row is not None

    @inline
    def convert_line(frames: Longs, a: Arguments, image: int, line: int) -> None:
        sources = locate_src(frames, image, line, a.height)
        targets, done = locate_dst(frames + FRAME_WORDS, image, line, a.height), 0
        if memory_bound:
            done = fast_row(
                sources[0], targets[0], a.width, a.non_temporal and can_stream(targets[0])
            )
        if done < a.width:
            convert_cells(sources, targets, done, a.width, a.width)
        if is_mosaic:
            repeat_border(frames + FRAME_WORDS, a, image, line)

    return convert_line


def _border_repeater(c: Conversion) -> Any:
    find_row, step, vector = (
        row_finder(c.result.numpy.type),
        c.dst.planes[0].step,
        64 // c.result.itemsize,
    )
    planes = len(c.dst.planes)

    @inline
    def repeat_border(frame: Longs, a: Arguments, image: int, line: int) -> None:
        """Give a demosaiced image's outermost pixels their neighbours' colours."""
        length = a.width * step
        for plane in range(planes):
            for y in range(max(2 * line, 1), min(2 * line + 2, a.height - 1)):
                row = find_row(frame, plane, image, y)
                for i in range(step):
                    row[i], row[length - step + i] = row[step + i], row[length - 2 * step + i]
                for edge in (0, a.height - 1):
                    if abs(y - edge) == 1:
                        outer = find_row(frame, plane, image, edge)
                        for i in range(0, length, vector):
                            store_part(
                                outer + i, load_part(row + i, vector, length - i), length - i
                            )

    return repeat_border


def _memory_bound_row(step: Step) -> Any:
    """Return a row converter for a mode that does little but move its samples, or else None."""
    c, (src, *more_src), (dst, *more_dst) = step.conversion, step.cell.inputs, step.cell.outputs
    if more_src or more_dst or c.dtype != c.result or c.src.x_shift or c.dst.x_shift:
        return None
    size, results = c.dtype.itemsize, step.cell.results[0][: dst.layout.step]
    if all(not value.operands for value in results):
        lanes, samples = 2 * PIECE // size, src.layout.step
        picks = [value.setting[2] if value.op == "sample" else None for value in results]
        order = [None if at is None else i * samples + at for i in range(lanes) for at in picks]
        # One shuffle replaces the reader, the transform and the writer.
        return _fast_row(
            mover(order, lanes * samples, c.dst.white(c.result)), lanes, samples, len(picks), size
        )
    if size < 4 or c.src.model in SPACES or c.dst.model in SPACES:
        return None
    evaluate = step.evaluator(step.cells)

    @inline
    def convert(start: Any) -> Any:
        return evaluate((start,))

    return _fast_row(convert, step.cells, src.step, dst.step, size)


def _fast_row(convert: Any, lanes: int, src_samples: int, dst_samples: int, size: int) -> Any:
    @inline
    def fast_row(row: Any, out: Any, width: int, non_temporal: bool) -> int:
        """Convert a row's whole vectors, and return the number of pixels converted."""
        whole = width - width % lanes
        if non_temporal and whole:
            converted = convert(row)
            for x in range(0, whole, lanes):
                prefetch_ahead(
                    row + x * src_samples, lanes * src_samples * size, STREAM_PREFETCH_BYTES
                )
                # Load before storing, or 4K aliasing would make the load wait for the store.
                following = convert(row + min(x + lanes, whole - lanes) * src_samples)
                stream_all(out + x * dst_samples, converted)
                converted = following
        else:
            for x in range(0, whole - lanes, 2 * lanes):
                if size > 1:  # Small uint8 frames are already in L2, and need no prefetch.
                    prefetch_ahead(
                        row + x * src_samples, 2 * lanes * src_samples * size, STREAM_PREFETCH_BYTES
                    )
                    prefetch_ahead(
                        out + x * dst_samples, 2 * lanes * dst_samples * size, STREAM_PREFETCH_BYTES
                    )
                first = convert(row + x * src_samples)
                store_all(out + x * dst_samples, first + convert(row + (x + lanes) * src_samples))
            if whole % (2 * lanes):
                x = whole - lanes
                store_all(out + x * dst_samples, convert(row + x * src_samples))
        return whole

    return fast_row
