"""The CPU's cost model: a kernel counts its work, and each kind of work has a price in cycles.

`python -m bench.fit_costs` fits the prices to timings of every kernel.
"""

import operator
from typing import NamedTuple

from opkernels._backends.cpu.target import LANES
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.problem import Problem


class Features(NamedTuple):
    """Counts of vectors, unless said otherwise."""

    products: float = 0  # multiply-adds
    pairs: float = 0  # the same, of int16
    loads: float = 0  # beside those
    unaligned: float = 0  # the same, across cache lines
    kept: float = 0  # sums stored
    copied: float = 0  # on the way in or out
    transposed: float = 0  # the same, as squares
    gathered: float = 0  # single elements
    scattered: float = 0  # pixels of which a square takes only a part
    runs: float = 0  # rows and planes started there
    near: float = 0  # lines of weights from a shared cache
    far: float = 0  # and from memory
    winograd: float = 0  # into or out of a transform
    butterflies: float = 0
    distant: float = 0  # of those, the ones beyond L1
    spectra: float = 0  # complex products

    def plus(self, *others: "Features") -> "Features":
        return Features(*map(sum, zip(self, *others, strict=True)))


# Fitted on two cores of Zen 1, and on sixteen of Emerald Rapids; NEON and plain SSE take the first.
# Two are set by reasoning: `transposed` on AVX2, which the fit cannot tell from `scattered`, and
# `pairs` on AVX-512, where VNNI makes it one instruction.
COEFFICIENTS = {
    "avx2": Features(
        products=0.91, pairs=1.9, loads=0.27, unaligned=0.84, kept=12, copied=4.1, transposed=4,
        gathered=2, scattered=2.1, runs=11, near=2.1, far=6.4, winograd=1.7, butterflies=11,
        distant=4.9, spectra=3.1,
    ),
    "avx512": Features(
        products=0.49, pairs=0.49, loads=0.7, unaligned=1.5, kept=15, copied=6.7, transposed=2.7,
        gathered=2, scattered=1.2, runs=3.9, near=3.4, far=4.2, winograd=2.4, butterflies=13,
        distant=8.2, spectra=3.5,
    ),
}  # fmt: skip
# Below a few microseconds the call is all that counts, so small problems stay with GEMM.
HANDICAP = 10_000


def cycles(work: Features, isa: str) -> float:
    return sum(map(operator.mul, work, COEFFICIENTS.get(isa, COEFFICIENTS["avx2"])))


def moving(
    p: Problem, isa: str, rows: float, columns: int, channels: int, planar: bool, step: int = 1
) -> Features:
    """Staging or writing `rows` rows, to or from a view that is `planar` or not."""
    lanes, runs = LANES[isa], rows * (channels if planar else 1)
    if step > 2 and not p.channels_last:
        return Features(gathered=rows * columns * channels, runs=runs)
    if planar == p.channels_last and channels > 1:
        squares = rows * ceil_div(columns, SQUARE) * ceil_div(channels, SQUARE)
        apart = planar and p.groups * max(p.group_in, p.group_out) > LINE and channels > 3
        return Features(transposed=squares * SQUARE, scattered=apart * squares * SQUARE, runs=runs)
    vectors = channels * ceil_div(columns, lanes) if planar else columns * channels / lanes
    return Features(copied=rows * vectors, runs=runs)


def repairing(p: Problem) -> Features:
    """Summing every output again, one by one, where a transform is not to be trusted."""
    return Features(runs=p.pixels * p.groups * p.group_out * 16 * p.few_products)


def streaming(floats: float, rows: int, block: int) -> Features:
    """Reading weights once for each `block` of the `rows` that they multiply.

    The more there are, the farther away they stay. Enough rows hide the wait.
    """
    lines, mebibytes = ceil_div(rows, block) * floats / LINE, floats / (1 << 18)
    waiting = min(0.25 + 6 / min(rows, block), 1.5)
    return Features(near=lines * min(mebibytes, 1), far=lines * min(mebibytes / 16, 1) * waiting)
