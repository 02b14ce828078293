"""These helpers locate a task's operands, and copy parts of them as float32."""

from typing import Any

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.elements import widening
from opkernels._backends.cpu.jit import inline, outline, pointer_to, rowwise
from opkernels._backends.cpu.shuffles import load_transposed
from opkernels._backends.cpu.simd import Vector, gather, load_part, store, store_rows
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import SQUARE
from opkernels._kernels.gemm.cpu.abi import Arguments, Buffers
from opkernels._kernels.gemm.problem import Matrix


def block_finder(src: DType, dst: DType) -> Any:
    stored, result = src.storage, dst.storage

    @inline
    def find_block(io: Buffers, args: Arguments, task: int) -> Any:
        """Return the task's `a` and `b`, its first row of `dst`, its rows and its columns."""
        p, (index, task) = args.product, divmod(task, args.down * args.across)
        top, left = task % args.down * args.block_rows, task // args.down * args.block_columns
        count, right = min(args.block_rows, p.rows - top), min(left + args.block_columns, p.columns)
        a, b = pointer_to(stored, io.a), pointer_to(stored, io.b)
        out = pointer_to(result, io.dst) + (index * p.rows + top) * p.columns
        for axis in range(args.batch_axes):
            index, at = divmod(index, args.batch[3 * axis])
            a, b = a + at * args.batch[3 * axis + 1], b + at * args.batch[3 * axis + 2]
        return a, b, out, top, count, left, right

    return find_block


@inline
def offset(matrix: Matrix, at: int, k: int) -> int:
    """Locate the element at depth `k` in row `at` of `a`, or in column `at` of `b`."""
    line, place = (at, k) if matrix.along_depth else (k, at)
    return line * matrix.pitch + place * matrix.step


def packers(lanes: int, isa: str, dtype: DType) -> tuple[Any, Any]:
    """Return the helpers that copy lines of a matrix as float32, as they lie and transposed."""
    widen = widening(isa, dtype)

    @rowwise
    def widened(raw: Vector) -> Vector:
        return widen(raw)

    @outline
    def copy(
        src: Any, matrix: Matrix, lines: int, length: int, padded: int, dst: Floats, pitch: int
    ) -> None:
        """Copy `length` elements of each line, and fill the line up to `padded` with any values."""
        step = matrix.step
        for line in range(lines):
            start, at = src + line * matrix.pitch, 0
            while at < padded:
                if step == 1:
                    raw = load_part(start + at, lanes, max(length - at, 0))
                else:
                    first = min(at, length - 1)
                    raw = gather(start + first * step, step, lanes, (length - 1 - first) * step)
                store(dst + (line * pitch + at), widen(raw))
                at += lanes

    @outline
    def transpose(
        src: Any, matrix: Matrix, lines: int, length: int, dst: Floats, width: int
    ) -> None:
        """Copy the lines into the columns of a panel. Spare columns repeat the last line."""
        pitch = matrix.pitch
        for strip in range(width // lanes):
            first, k = min(strip * lanes, lines - 1), 0
            start, target = src + first * pitch, dst + strip * lanes
            while k + SQUARE <= length and (strip + 1) * lanes <= lines and matrix.step == 1:
                square = load_transposed(start + k, pitch, lanes, SQUARE)
                store_rows(target + k * width, width, widened(square))
                k += SQUARE
            for rest in range(k, length):
                raw = gather(start + rest * matrix.step, pitch, lanes, (lines - 1 - first) * pitch)
                store(target + rest * width, widen(raw))

    return copy, transpose
