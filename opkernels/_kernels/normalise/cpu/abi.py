"""The arguments that cpu.py hands to cpu_kernel.py."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats

LANES = 16


class Buffers(NamedTuple):
    src: Floats  # or float16
    dst: Floats
    workspace: Floats


class Arguments(NamedTuple):
    outer: int
    size: int
    inner: int
    before: int
    after: int
    numbers: Floats  # the bias, the gain and the power
    logarithm: int
    gathered: int
    strips: int
    block: int  # strips in a task
    share: int  # floats of workspace for each thread
