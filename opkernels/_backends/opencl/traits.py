"""Traits are the properties of an OpenCL device that a kernel's support and cost may depend on."""

from typing import NamedTuple

from opkernels._core.sources import Source


class Traits(NamedTuple):
    is_cpu: bool
    processors: int  # compute units
    lanes: int  # floats in a native vector
    max_group_size: int  # the largest work-group size
    local_bytes: int
    buffer_bytes: int  # the largest single allocation
    # These builds turned out to use too many registers for the work-group size that they need.
    unfit: frozenset[Source] = frozenset()
    has_float64: bool = True
