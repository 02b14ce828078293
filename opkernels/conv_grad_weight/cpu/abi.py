"""launcher.py passes these arguments to kernel.py. Sizes and offsets count elements."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer


class Arguments(NamedTuple):
    src: Layer  # with all the groups as one, and a copy of its channels for each tap along z
    gradient: Layer  # with each image as one row
    blocks: Blocks
    column_pitch: int  # between a patch's pixels
    windows: Longs  # for each of a slab's weights, the offset of its input in a window
    places: Longs  # and its offset in the result
    taps: int  # in a plane
    planes: int  # taps along z
    ins: int  # of a group
    outs: int
    in_step: int  # This and the next two are the result's strides.
    plane_step: int
    out_step: int
    slab: int  # input channels of a task
    slabs: int
    block_outs: int  # output channels of a task
    out_blocks: int
    groups: int
    pixel_blocks: int
    split_blocks: int
    weights: int
    panels_start: (
        int  # The rest counts floats of a thread's workspace, which starts with the patch.
    )
    offsets_start: int
    sums_start: int
    share: int


class Finish(NamedTuple):
    weights: int
    splits: int
    task_weights: int
