"""This module holds the CPU's cost model: cost features times cost coefficients, in cycles.

`python -m bench.fit_costs` fits the coefficients to timings of every kernel.
"""

import operator
from typing import NamedTuple

from opkernels._backends.cpu.target import LANES, SHARED_AMX, Traits
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.problem import Problem


class Features(NamedTuple):
    """Cost features count a kernel's operations, in vectors unless a field says otherwise."""

    products: float = 0  # multiply-adds, or dot products of bytes or of bfloat16
    pairs: float = 0  # multiply-adds of int16 pairs
    loads: float = 0  # loads that feed the multiply-adds
    unaligned: float = 0  # loads that cross cache lines
    kept: float = 0  # accumulators stored
    copied: float = 0  # copied by `stage` or `write`
    transposed: float = 0  # transposed by `stage` or `write`
    gathered: float = 0  # elements read one by one
    scattered: float = 0  # pixels of which a transpose uses only some channels
    runs: float = 0  # rows and planes that `stage` or `write` starts
    near: float = 0  # cache lines of weights from a shared cache
    far: float = 0  # cache lines of weights from main memory
    winograd: float = 0  # read or written by a Winograd transform
    butterflies: float = 0
    distant: float = 0  # butterflies whose data does not fit in L1
    spectra: float = 0  # complex products
    tile_products: float = 0  # on the matrix unit
    tile_loads: float = 0
    tile_stores: float = 0  # tiles of sums that go to L2, or come back
    drained: float = 0  # sums that leave the matrix unit
    pieces: float = 0  # cache lines of bfloat16 pieces that are split from floats
    copied_lines: float = 0  # cache lines that are staged for the matrix unit as they are

    def plus(self, *others: "Features") -> "Features":
        return Features(*map(sum, zip(self, *others, strict=True)))


# The "avx2" row was fitted on two cores of Zen 1, and the "avx512" row on sixteen of Emerald
# Rapids. NEON and plain SSE use the "avx2" row. Two values are reasoned, not fitted: `transposed`
# on AVX2, which the fit cannot tell from `scattered`, and `pairs` on AVX-512, where VNNI makes a
# pair one instruction. On AVX-512, `transposed` is twice its fitted value, which chooses better on
# Zen 5. The "amx" row, for processors with the matrix unit, was fitted on one thread of Emerald
# Rapids whose core was shared about half of the time.
COEFFICIENTS = {
    "avx2": Features(
        products=0.91, pairs=1.9, loads=0.27, unaligned=0.84, kept=12, copied=4.1, transposed=4,
        gathered=2, scattered=2.1, runs=11, near=2.1, far=6.4, winograd=1.7, butterflies=11,
        distant=4.9, spectra=3.1,
    ),
    "avx512": Features(
        products=0.49, pairs=0.49, loads=0.7, unaligned=1.5, kept=15, copied=6.7, transposed=5.4,
        gathered=2, scattered=1.2, runs=3.9, near=3.4, far=4.2, winograd=2.4, butterflies=13,
        distant=8.2, spectra=3.5,
    ),
    "amx": Features(
        products=0.28, pairs=0.49, loads=0.58, unaligned=1.3, kept=2.9, copied=6.7, transposed=4.5,
        gathered=2, scattered=0.71, runs=4.5, near=4.2, far=5.8, winograd=3.9, butterflies=12,
        distant=7.5, spectra=2, tile_products=29, tile_loads=7.3, tile_stores=55, drained=8.3,
        pieces=8.7, copied_lines=6,
    ),
}  # fmt: skip
# With hyperthreads, a program that uses every processor always shares its cores. That slows the
# matrix unit more than the vector units, by this much more than in the fit.
HYPERTHREAD_SLOWDOWN = 1.4
COEFFICIENTS["shared amx"] = COEFFICIENTS["amx"]._replace(
    **{
        name: HYPERTHREAD_SLOWDOWN * getattr(COEFFICIENTS["amx"], name)
        for name in ("tile_products", "tile_loads", "tile_stores", "pieces")
    }
)
# These cycles are added to the cost of every algorithm but GEMM. Below a few microseconds the call
# overhead dominates, so small problems stay with GEMM.
HANDICAP = 10_000


def coefficients(traits: Traits) -> Features:
    if traits.matrix_unit:
        return COEFFICIENTS["shared amx" if SHARED_AMX in traits.features else "amx"]
    return COEFFICIENTS.get(traits.isa, COEFFICIENTS["avx2"])


def cycles(features: Features, traits: Traits) -> float:
    return sum(map(operator.mul, features, coefficients(traits)))


def copy_features(
    p: Problem, isa: str, rows: float, columns: int, channels: int, planar: bool, step: int = 1
) -> Features:
    """Return the cost features of staging or writing `rows` rows of a view, `planar` or not."""
    lanes, runs = LANES[isa], rows * (channels if planar else 1)
    if step > 2 and not p.channels_last:
        return Features(gathered=rows * columns * channels, runs=runs)
    if planar == p.channels_last and channels > 1:
        squares = rows * ceil_div(columns, SQUARE) * ceil_div(channels, SQUARE)
        apart = planar and p.groups * max(p.group_in, p.group_out) > LINE and channels > 3
        return Features(transposed=squares * SQUARE, scattered=apart * squares * SQUARE, runs=runs)
    vectors = channels * ceil_div(columns, lanes) if planar else columns * channels / lanes
    return Features(copied=rows * vectors, runs=runs)


def transposed_result_features(p: Problem, isa: str) -> Features:
    """Return the cost features of writing an NCHW result from channels-last accumulators."""
    if p.channels_last:
        return Features()
    area, outs = p.y.out * p.x.out, max(p.group_out, 2)
    return copy_features(p, isa, p.batch * p.groups, area, outs, planar=False)


def repair_features(p: Problem) -> Features:
    """Return the cost features of recomputing every output directly, if `p.few_products`."""
    return Features(runs=p.pixels * p.groups * p.group_out * 16 * p.few_products)


def weight_features(floats: float, rows: int, block: int) -> Features:
    """Return the cost features of reading the weights once for each `block` of `rows` GEMM rows.

    The larger the weights, the more of them come from a shared cache or from main memory. A block
    with enough rows hides the latency.
    """
    lines, mebibytes = ceil_div(rows, block) * floats / LINE, floats / (1 << 18)
    waiting = min(0.25 + 6 / min(rows, block), 1.5)
    return Features(near=lines * min(mebibytes, 1), far=lines * min(mebibytes / 16, 1) * waiting)
