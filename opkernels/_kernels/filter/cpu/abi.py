"""The launchers pass these arguments to the filter kernels. Offsets and pitches count bytes."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Bytes, Doubles, Longs

VECTORS = 8  # the registers that accumulate at once


class Buffers(NamedTuple):
    src: Bytes
    dst: Bytes
    workspace: Bytes


class Axis(NamedTuple):
    size: int
    taps: int
    before: int
    out: int
    border: int
    step: int  # outputs in a task
    tasks: int


class Source(NamedTuple):
    """This describes the arrays, for the routine that loads the source's rows."""

    z: Axis
    y: Axis
    x: Axis
    inner: int
    itemsize: int
    out_itemsize: int
    numbers: Doubles  # the fill, and the factor of every input
    load: int  # the address of load(source, row, left, pixels, channels, dst)


class Step(NamedTuple):
    """A step makes a line from a weighted sum of lines in the workspace."""

    terms: int
    offsets: Longs
    mirrors: Longs
    weights: Bytes  # in the accumulator's dtype, as the signs are
    signs: Bytes
    wrap: int  # Offsets are taken modulo this, once they are shifted.
    numbers: Doubles  # the result's factor or divisor, its addend, and its least and greatest value


class Call(NamedTuple):
    routine: int  # the address of combine(step, workspace, shift, length, dst), or 0 for none
    step: int  # an address
    start: int  # of its result in the workspace
    halo: int  # the elements that it computes beyond a task's own


class Box(NamedTuple):
    """These sum a tall box by blocks of rows. Each routine is add(a, b, length, dst)."""

    add: int  # 0 if there is no such box
    add_for_line: int  # This one gives the dtype of the line.
    prefix_start: int
    line_start: int


class Lines(NamedTuple):
    """A thread's workspace starts with a ring, which has `planes` rows for each tap along y."""

    source: Source
    planes: int
    pitch: int
    itemsize: int  # in the ring
    deep: Call  # the pass along z, which fills the ring from `z.taps` rows at `planes_start`
    planes_start: int
    box: Box
    calls: Longs  # the `Call`s that follow the ring, of which the last writes the result
    call_count: int
    refills: int  # the number of the call whose input has its border filled again, or -1
    line_start: int  # that input
    has_nan: int  # the address of has_nan(line, length, flag), if only the NaNs are wanted
    share: int


class Spectra(NamedTuple):
    source: Source
    sides: Longs  # of a tile
    points: int  # complex points, which number half a tile's elements
    twiddles: Bytes  # This and the next are as in ../../fft/roots.py.
    last_twiddles: Bytes
    weights: Bytes  # their spectrum
    # These hold the noise for inputs up to 1, the addend, and the least and the greatest result.
    numbers: Doubles
    whole_weights: int
    convolve: int  # the address of convolve(these arguments, tile)
    share: int
