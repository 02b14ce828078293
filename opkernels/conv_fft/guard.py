"""The guard makes each output of an FFT filter as accurate as a direct sum of its own window.

An FFT spreads its rounding errors over a whole tile, so they can swamp an output whose window is
dim. The guard bounds a tile's errors from the sizes of its inputs and outputs:

    noise = MEAN_NOISE mean|y| + PEAK_NOISE max|y| + INPUT_NOISE ‖w‖₂ max|x|

An output is kept if its window's magnitude, Σ |x| |w|, is at least MARGIN times that noise. The
guard tries two lower bounds on the magnitude, and recomputes the output if both fall short:

1. |y| itself. This settles nearly every output when x and w each have one sign.
2. The magnitude of a few segments of the window, heaviest first. A segment is part of a column of
   taps. This probe gives up when it is not on pace to succeed within 1 / PROBE_PACE of them.

If a tile's inputs and the weights are whole numbers, its outputs are rounded. They are then exact
if the worst error, WORST_NOISE max|y| + INPUT_NOISE ‖w‖₂ max|x|, is below 1/2. If it is not, the
guard keeps only outputs whose magnitude is so large that a direct sum would round too.

The noise is an empirical bound. The factors are a fifth above the least that cover the errors of
adversarial tiles and filters, such as those in tests/conv_fft/test_guard.py.
"""

from typing import NamedTuple

import numpy as np

from opkernels._core.integers import ceil_div
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

MEAN_NOISE, PEAK_NOISE, INPUT_NOISE, WORST_NOISE = (n * 2.0**-24 for n in (25, 3.2, 13, 20))
MARGIN = 1 + 1 / 1e-5
EXACT_BELOW = 2.0**24  # float32 holds every whole number up to here.
PROBE_PACE, SEGMENT_TAPS = 4, 32
STRIP_ROWS = 8  # Outputs are checked in strips of this height, whose windows share their loads.
COST = 1.3  # This is a guarded filter's usual time, relative to an unguarded one's.


class Segments(NamedTuple):
    """These sizes describe how a filter's columns are cut into segments."""

    taps: int  # in a segment; the last of a column may have fewer
    number: int  # of segments in a filter

    @classmethod
    def of(cls, p: Problem) -> "Segments":
        down = ceil_div(p.y.taps, SEGMENT_TAPS)
        taps = ceil_div(p.y.taps, down)
        return cls(taps, ceil_div(p.y.taps, taps) * p.x.taps)


@np.errstate(all="ignore")
def tables(p: Problem, param: Param) -> tuple[np.ndarray, np.ndarray]:
    """Return the guard's two tables, which have a row for each filter.

    The first holds ‖w‖₂, and 1 or 0 for whether the weights are whole numbers. The second holds the
    (row, column) at which each segment starts, in descending order of Σ |w|.
    """
    weight = packing.rounded_weight(p, param).reshape(-1, p.y.taps, p.x.taps).astype(float)
    norms, whole = np.sqrt(np.square(weight).sum((1, 2))), (weight % 1 == 0).all((1, 2))
    taps = Segments.of(p).taps
    masses = np.add.reduceat(np.abs(weight), range(0, p.y.taps, taps), axis=1)
    down, column = np.divmod(np.argsort(-masses.reshape(len(weight), -1), kind="stable"), p.x.taps)
    starts = np.stack([down * taps, column], -1)
    return np.stack([norms, whole], -1).astype(np.float32), starts.astype(np.int32)
