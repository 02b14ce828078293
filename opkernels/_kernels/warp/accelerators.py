"""This module lists the build options that the CUDA and OpenCL warp kernels share."""

import functools

from opkernels._backends.expression_code import statements
from opkernels._kernels.pixels.accelerators import sample_defines
from opkernels._kernels.warp.problem import Build
from opkernels._kernels.warp.traced import traced


@functools.lru_cache(64)
def defines(build: Build) -> dict[str, object]:
    """INSIDE, ANYWHERE and FILLED set `colour`, and IS_INSIDE and IS_NEAR set `test`."""
    t, names = traced(build), [f"colour[{c}] = {{}}" for c in range(build.channels)]
    return sample_defines(build.conversion) | {
        "RESULT": build.result,
        "CHANNELS": build.channels,
        "SLICES": build.slices,
        "CHANNELS_FIRST": build.channels_first,
        "POSITIONS": build.coordinates.upper(),
        "TRANSPARENT": build.border == "transparent",
        "IS_INSIDE": statements([t.is_inside], ["test = {}"]),
        "IS_NEAR": statements([t.is_near], ["test = {}"]),
        "INSIDE": statements(t.inside, names),
        "ANYWHERE": statements(t.anywhere, names),
        "FILLED": statements(t.filled, names),
    }
