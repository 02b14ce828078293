"""The build options that the CUDA and OpenCL kernels share."""

from opkernels._kernels.pixels.accelerators import reader_defines
from opkernels._kernels.pixels.matrix import Matrix, Row
from opkernels._kernels.resample.problem import Problem
from opkernels._kernels.resample.view import FRACTION, GRAIN, METHODS


def defines(p: Problem, types: dict[str, str]) -> dict[str, object]:
    fmt, matrix, n = p.source.format, p.matrix, p.samples
    if n > 1:
        fmt = fmt._replace(channels="L" * n)
        matrix = Matrix(tuple(Row(tuple(int(i == c) for i in range(n))) for c in range(n)))
    return {
        "SAMPLE": types[p.source.dtype.name],
        "RESULT": types[p.dst.dtype.name],
        "RESULT_BYTES": p.dst.dtype.itemsize,
        "OUTPUTS": len(matrix.rows),
        "CHANNELS_FIRST": p.channels_first,
        "METHOD": METHODS.index(p.filter.method),
        "REPLICATES": p.filter.replicates,
        "SHARPNESS": p.filter.sharpness,
        "FRACTION": FRACTION,
        "GRAIN": GRAIN,
        **reader_defines(fmt, p.source.dtype, matrix),
    }
