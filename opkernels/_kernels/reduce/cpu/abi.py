"""This module defines the arguments that launcher.py passes to kernel.py."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats

LANES = 32
BATCH = 16  # This many vectors are combined before they join the total.


class Buffers(NamedTuple):
    dst: Floats  # The kernel casts these, and `identity`, to their real dtypes.
    src: Floats
    carries: Floats


class Arguments(NamedTuple):
    identity: Floats
    length: int  # elements for each outer index
    inner: int
    parts: int
    span: int  # elements in a part
    divisor: int
    strips: int
    block: int  # strips per task
    exclusive: int
    reverse: int
