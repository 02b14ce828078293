"""What a kernel may know of an OpenCL device."""

from typing import NamedTuple

from opkernels._core.sources import Source


class Traits(NamedTuple):
    is_cpu: bool
    processors: int  # compute units
    lanes: int  # floats in a native vector
    most_items: int  # in a work-group
    local_bytes: int
    buffer_bytes: int  # in one allocation
    # Builds that turned out to allow smaller work-groups than they need, for want of registers.
    unfit: frozenset[Source] = frozenset()
