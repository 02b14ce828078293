"""Launch the strided CPU kernels in kernel.py, ufunc_kernel.py and byte_kernel.py."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import ByteConstants, byte_table
from opkernels._backends.cpu.target import LANES as REGISTER_FLOATS
from opkernels._backends.cpu.target import Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.dtypes import UINT8
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, in_sequence, unpacked
from opkernels._core.tensor import Array
from opkernels._kernels.strided.copies import ByteOp, Bytewise, Copy, Problem, Strided, Typed
from opkernels._kernels.strided.cpu.abi import LANES, SQUARE, TILE, WORDS_PER_THREAD, Arguments

ELEMENTS_PER_TASK = 8192
# A transposition's blocks are narrow, so that source cache lines stay cached until their next use.
TRANSPOSE_BLOCK_COLUMNS = 256


class Vectors(Strided):
    device, name, tile = "cpu", "strided_vectors", (SQUARE, LANES)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        copies = [
            (copy.views, _parallel(problem, copy, device.traits)) for copy in problem.launches()
        ]

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            sources, results = unpacked(src), unpacked(dst)
            return in_sequence(*(
                parallel.bind(workspace, results[target.array], *(sources[v.array] for v in views))
                for (target, *views), parallel in copies
            ))  # fmt: skip

        threads = max(parallel.threads for _, parallel in copies)
        return Launch(problem.with_readable_source(bind), 8 * WORDS_PER_THREAD * threads)


def _parallel(p: Problem, copy: Copy, traits: Traits) -> Parallel:
    transposed_axis, last = copy.transposed_axis, len(copy.sizes) - 1
    if last == 0:
        copy, last = copy.with_axis(1).along((1, 0)), 1
    row_axis = _row_axis(copy) if transposed_axis is None else transposed_axis
    copy = copy.along([*(axis for axis in range(last) if axis != row_axis), row_axis, last])
    *sizes, rows, columns = copy.sizes
    op, task = p.byte_op or ByteOp(""), ELEMENTS_PER_TASK * (4 if p.byte_op else 1)
    widest = TRANSPOSE_BLOCK_COLUMNS if transposed_axis is not None else task if p.byte_op else TILE
    block_columns = min(columns, widest)
    block_rows = min(
        rows,
        round_up(task // block_columns, 1 if transposed_axis is None else 2 * SQUARE),
    )
    box = math.prod(sizes), rows, columns
    block = ceil_div(task, block_rows * block_columns), block_rows, block_columns
    steps = np.array([view.steps for view in copy.views], np.int64).T.copy()
    functions, operand_views, values = copy.encoded_chain()
    with np.errstate(over="ignore"):
        arguments = Arguments(
            *box, *block, len(sizes), np.array(sizes, np.int64),
            len(copy.views), np.array([view.start for view in copy.views], np.int64),
            steps[-2], steps[-1], np.array(p.dtype_codes(copy), np.int64), steps,
            len(functions), np.array(functions, np.int64), np.array(operand_views, np.int64),
            np.array(values, np.float32).repeat(LANES),
            *(p.encoded_ufunc(copy) if p.ufunc else (0, 0)),
            ByteConstants.of(op.arithmetic), byte_table(op.table),
        )  # fmt: skip
    build: list[Any]
    if p.byte_op:
        given = [UINT8 if x.dtype.itemsize == 1 else x.dtype for x in (p.dst, *p.sources)]
        factory, build = "byte_kernel:transposed", [op.function, given[0], given[-1]]
        if transposed_axis is None:
            whole = 4 * REGISTER_FLOATS[traits.isa]
            factory, build = "byte_kernel:along_rows", [*build, whole if columns >= whole else 16]
    elif p.ufunc:
        factory, build = "ufunc_kernel:applied", [p.domain]
    else:
        factory = "kernel:chained" if transposed_axis is None else "kernel:transposed"
        build = list(p.copied_dtypes)
    kernel = compiler.function(f"opkernels._kernels.strided.cpu.{factory}", traits.isa, *build)
    return Parallel(kernel, arguments, math.prod(map(ceil_div, box, block)), traits.threads)


def _row_axis(copy: Copy) -> int:
    """Return the axis to use as rows.

    This is the second-last axis, unless the matrices would be so small that computing their offsets
    would dominate. In that case it is the longest axis before the columns.
    """
    *sizes, columns = copy.sizes
    return len(sizes) - 1 if sizes[-1] * columns >= 8 * LANES else int(np.argmax(sizes))


class Ufuncs(Typed, Vectors):
    name = "strided_ufunc_vectors"


class ByteOps(Bytewise, Vectors):
    name, tile = "strided_byte_vectors", (16, 64)


KERNELS = (Vectors(), Ufuncs(), ByteOps())
