"""This module lists the build options that the CUDA and OpenCL resampling kernels share."""

from opkernels._kernels.pixels.accelerators import reader_defines
from opkernels._kernels.pixels.matrix import Matrix, Row
from opkernels._kernels.resample.problem import Problem


def defines(p: Problem) -> dict[str, object]:
    fmt, matrix, n = p.source.format, p.matrix, p.samples
    if n > 1:
        fmt = fmt._replace(channels="L" * n)
        matrix = Matrix(tuple(Row(tuple(int(i == c) for i in range(n))) for c in range(n)))
    return {
        "RESULT": p.dst.dtype,
        "OUTPUTS": len(matrix.rows),
        "CHANNELS_FIRST": p.channels_first,
        "METHOD": p.filter.method.upper(),
        "REPLICATES": p.filter.replicates,
        "SHARPNESS": p.filter.sharpness,
        **reader_defines(fmt, p.source.dtype, matrix),
    }
