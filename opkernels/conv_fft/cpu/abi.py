"""launcher.py passes these arguments to kernel.py. Sizes and pitches count floats.

A bin is one SIMD vector of frequencies: their real parts, and then their imaginary parts. A node is
a node of the FFT's tree, which _kernels/fft/roots.py explains.
"""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats
from opkernels._kernels.conv.cpu.abi import Layer, Repair
from opkernels.conv_fft.guard import Segments


class Fft(NamedTuple):
    """An Fft holds the sizes, the twiddle factors and the routines of one tile's transform."""

    rows: int
    columns: int
    points: int  # complex points, which number half the tile's elements
    bins: int
    twiddles: Floats  # (nodes, 2), for the nodes that are longer than one vector
    # The levels within a vector run transposed, with one vector in each lane. Their twiddle factors
    # have the shape (squares, nodes of a vector, 2, lanes).
    last_twiddles: Floats
    forward: int  # the addresses of the routines in transform.py
    inverse: int


class Filters(NamedTuple):
    """These are the arguments of the kernel that transforms the weights."""

    fft: Fft
    taps_y: int
    taps_x: int
    group_in: int
    group_out: int
    slab: int
    share: int


class Guard(NamedTuple):
    """These are the arguments of the routine in guard_kernel.py."""

    routine: int  # its address, or 0 if the problem is not guarded
    filters: Floats  # This and `starts` are the `tables` of ../guard.py.
    starts: Floats
    segments: Segments
    lane_numbers: Floats
    inputs_start: int  # in a thread's workspace


class Arguments(NamedTuple):
    layer: Layer
    fft: Fft
    weights: Floats  # (groups, slabs, bins, group_out, slab) bins
    repair: Repair  # recomputes every output of a plane
    few_products: int
    add_outliers: int  # the address of the routine in outliers.py
    guard: Guard

    tiles_y: int  # in an image
    tiles_x: int
    slab: int  # input channels that are multiplied together
    slabs: int
    block_tiles: int
    block_outs: int
    tile_blocks: int
    out_blocks: int

    # One thread's workspace holds a few planes of one tile each, then the input spectra, then the
    # accumulator buffer, and then the guard's plane.
    planes: int
    plane_pitch: int
    inputs_pitch: int  # between the frequencies of (bins, block_tiles, slab) bins
    acc_pitch: int  # between the frequencies of (bins, block_tiles, block_outs) bins
    inputs_start: int
    acc_buf_start: int
    share: int
