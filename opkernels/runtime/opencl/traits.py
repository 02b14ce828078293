"""What a kernel may know of an OpenCL device."""

from typing import NamedTuple


class Traits(NamedTuple):
    is_cpu: bool
    processors: int
