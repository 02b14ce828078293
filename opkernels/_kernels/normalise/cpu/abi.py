"""This module defines the arguments that launcher.py passes to kernel.py."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats

LANES = 16


class Buffers(NamedTuple):
    src: Floats  # The kernel casts `src` and `dst` to their real dtype.
    dst: Floats
    workspace: Floats


class Arguments(NamedTuple):
    outer: int
    size: int
    inner: int
    before: int
    after: int
    lrn_constants: Floats  # the bias, the gain and the power
    gathered: int  # whether short contiguous lines are gathered, one per lane
    strips: int
    block: int  # strips per task
    share: int  # floats of workspace for each thread
