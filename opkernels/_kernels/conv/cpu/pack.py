"""This module launches pack_kernel.py."""

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import CPU
from opkernels._core import dtypes
from opkernels._core.dtypes import DType
from opkernels._core.integers import ceil_div, even_part
from opkernels._core.kernel import Launch
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv.cpu.abi import LINE, Packing, Transform
from opkernels._kernels.conv.layout import Layout, padded

MAX_COLUMNS = 4608  # in a chunk, which should stay in L2
THREAD_WEIGHTS = 1 << 14  # Fewer are not worth another thread.


def launch(layout: Layout, src: TensorSpec, rounding: DType) -> Launch:
    """Return the launch for a layout whose tables hold offsets into `src`."""
    (_, blocks, width), (steps, halves, run) = layout.rows.shape, layout.depth.shape
    (isa, threads, _), size = CPU.traits, int(np.prod(src.shape))
    rows = padded(layout.rows, LINE).astype(np.int64, order="C")
    chunk = even_part(steps, max(MAX_COLUMNS // (halves * run), 1))
    columns = padded(layout.depth, chunk, 0).reshape(-1, chunk * halves * run).astype(np.int64)
    y, x = (Transform(len(m), m.shape[1], m) for m in layout.transforms or [np.ones((1, 1))] * 2)
    starts, bases, targets = _bundles(columns)
    arguments = Packing(
        size, rows, np.ascontiguousarray(columns), starts, bases, targets, blocks, width, halves,
        steps, chunk, columns.shape[1], len(columns), y, x, 2 * LINE * (columns.shape[1] + 1),
    )  # fmt: skip
    kernel = compiler.function(
        f"{__package__}.pack_kernel:packer", isa, src.dtype, rounding, dtypes.of(layout.dtype), run,
        bool(layout.transforms),
    )  # fmt: skip
    threads = min(threads, ceil_div(size, THREAD_WEIGHTS))
    parallel = Parallel(kernel, arguments, rows.size // LINE * len(columns), threads)
    return Launch(parallel.bind, 4 * arguments.share * parallel.threads)


def _bundles(columns: np.ndarray) -> list[np.ndarray]:
    """Return the first bundle of each chunk, each bundle's offset, and where its lanes belong."""
    starts, bases, targets = [0], list[int](), list[int]()
    for chunk in columns.tolist():
        for offset, place in sorted((at, i) for i, at in enumerate(chunk) if at >= 0):
            if len(bases) == starts[-1] or offset - bases[-1] >= LINE:
                bases.append(offset)
                targets += [len(chunk)] * LINE  # A lane that nothing wants goes to a spare line.
            targets[offset - bases[-1] - LINE] = place
        starts.append(len(bases))
    return [np.array(table, np.int64) for table in (starts, bases, targets)]
