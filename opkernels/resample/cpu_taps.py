"""A filter's taps and weights, for CPU kernels. `view` is one axis of a view: see view.py."""

from typing import Any

import numpy as np

from opkernels.resample.view import (
    BEGIN,
    END,
    FIRST,
    FRACTION,
    GRAIN,
    LAST,
    ONE,
    ORIGIN,
    RADIUS,
    STEP,
    Filter,
)
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline


def tap_finder(kind: Filter) -> Any:
    nearest, linear, area = (kind.method == method for method in ("nearest", "linear", "area"))
    replicates, a = kind.replicates, kind.sharpness

    @inline
    def find(view: Longs, i: int, weights: Floats, room: int) -> tuple[int, int]:
        """The first pixel that output `i` reads, and how many: none if it is filled.

        Their weights are written if there is `room` for them.
        """
        if not view[BEGIN] <= i < view[END]:
            return 0, 0
        centre, radius = view[ORIGIN] + (i - view[BEGIN]) * view[STEP], view[RADIUS]
        if nearest:
            low = high = (centre + ONE // 2) >> FRACTION
        else:
            centre = (centre + (1 << GRAIN - 1)) >> GRAIN << GRAIN
            low, high = ((centre - radius) >> FRACTION) + 1, (centre + radius - 1) >> FRACTION
        first, last = (
            min(max(low, view[FIRST]), view[LAST]),
            min(max(high, view[FIRST]), view[LAST]),
        )
        if last - first < room:
            if not replicates:
                low, high = first, last
            reach, total, previous = radius / ONE, 0.0, -1
            for j in range(low, high + 1):
                distance = abs((j << FRACTION) - centre) / ONE
                if nearest:
                    weight = 1.0
                elif linear:
                    weight = reach - distance
                elif area:
                    weight = min(reach - distance, 2 * reach - 1, 1.0)
                else:
                    x = distance * (2 / reach)
                    weight = (x - 1) * (
                        ((a + 2) * x - 1) * x - 1 if x < 1 else a * (x - 2) * (x - 2)
                    )
                at = min(max(j, first), last) - first
                weights[at] = weight + weights[at] if at == previous else weight
                total, previous = total + weight, at
            norm = np.float32(1 / total)
            for at in range(last - first + 1):
                weights[at] = weights[at] * norm if last > first else np.float32(1)
        return first, last - first + 1

    return find
