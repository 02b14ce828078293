"""The launchers pass these arguments to the kernels. Sizes and offsets count elements."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer


class Tasks(NamedTuple):
    """This struct cuts the work into tasks, for the vector units and the matrix unit alike."""

    src: Layer  # with all the groups as one, and a copy of its channels for each tap along z
    gradient: Layer  # with each image as one row
    blocks: Blocks
    column_pitch: int  # between a patch's pixels
    places: Longs  # for each of a slab's weights, its offset in the result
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


class Arguments(NamedTuple):
    tasks: Tasks
    windows: Longs  # for each of a slab's weights, the offset of its input in a window
    # The rest counts floats of a thread's workspace, which starts with the patch.
    panels_start: int
    offsets_start: int
    sums_start: int
    share: int


class AmxArguments(NamedTuple):
    tasks: Tasks
    windows: Longs  # for each strip, the offset of its first input in a window
    strips: int
    columns: Longs  # for each of a slab's weights, its column in the sums
    patch_size: int  # This and the next are the pitches between pieces.
    rows_size: int
    row_pitch: int  # between the channels of the gradients' rows
    pixel_pitch: int  # between channels-last gradients before they are transposed, or else 0
    sums_pitch: int
    # The rest counts floats of a thread's workspace, which starts with the patch.
    floats_start: int  # an operand before it is split
    pixels_start: int  # the gradients before they are transposed
    rows_start: int
    panel_start: int
    offsets_start: int
    sums_start: int
    share: int


class Finish(NamedTuple):
    weights: int
    splits: int
    task_weights: int
