"""This module lists the build options that the CUDA and OpenCL resampling kernels share."""

from opkernels._kernels.pixels.accelerators import pixel_defines
from opkernels._kernels.resample.problem import Problem


def defines(p: Problem) -> dict[str, object]:
    return {
        "RESULT": p.dst.dtype,
        "OUTPUTS": len(p.conversion.dst.channels),
        "CHANNELS_FIRST": p.channels_first,
        "TRANSPOSED": p.orientation.transposed,
        "METHOD": p.filter.method.upper(),
        "REPLICATES": p.filter.replicates,
        "SHARPNESS": p.filter.sharpness,
        **pixel_defines(p.conversion),
    }
