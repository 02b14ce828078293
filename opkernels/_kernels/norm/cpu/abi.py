"""This module defines the arguments that launcher.py passes to the kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats

LANES = 32


class Buffers(NamedTuple):
    dst: Floats  # The kernels cast `dst` and `src` to their real dtypes.
    src: Floats
    last: Floats  # the previous stage's result, in a group norm


class LayerArguments(NamedTuple):
    vectors: Floats
    numbers: Floats  # the problem's weight and epsilon
    rows: int
    columns: int
    block: int  # rows per task


class GroupArguments(NamedTuple):
    vectors: Floats
    epsilon: Floats
    pixels: int
    columns: int
    groups: int
    chunks: int
    chunk: int  # pixels per task
    activation: int
