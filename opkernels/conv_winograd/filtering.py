"""What every device's Winograd kernels share: their names, their tiles and what they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels.conv.problem import Problem
from opkernels.conv_winograd.matrices import Filter
from opkernels.runtime.integers import ceil_div
from opkernels.runtime.kernel import Kernel

NONE = Filter(1, 1)
SIZES = [(3, 3), (5, 5), (1, 3), (3, 1), (1, 5), (5, 1), (1, 7), (7, 1)]


def pairs(squares: Sequence[Filter], rows: Sequence[Filter]) -> list[tuple[Filter, Filter]]:
    """The filters down and across. A row serves either way up."""
    return [(f, f) for f in squares] + [pair for f in rows for pair in ((NONE, f), (f, NONE))]


@dataclass(frozen=True, repr=False)
class Filtering(Kernel):
    y: Filter
    x: Filter
    dtypes = ("float32", "float16")

    @property
    def name(self) -> str:
        return f"winograd_{self.y.outputs}x{self.x.outputs}_{self.y.taps}x{self.x.taps}"

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (self.y.taps, 1, 1), "x": (self.x.taps, 1, 1)}

    @property
    def points(self) -> int:
        return self.y.inputs * self.x.inputs

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        taps = problem.y.taps, problem.x.taps
        if taps not in SIZES:
            sizes = ", ".join(f"{h}×{w}" for h, w in SIZES)
            return f"Winograd takes kernels of {sizes}, not {taps[0]}×{taps[1]}"
        if not problem.dense:
            return "Winograd takes no stride or dilation"
        if taps != (self.y.taps, self.x.taps):
            return f"it is for {self.y.taps}×{self.x.taps} kernels, not {taps[0]}×{taps[1]}"
        # Taps in the padding add to the error and not to the sum, and large tiles have no room.
        large = self.points > 36 or max(self.y.inputs, self.x.inputs) > 10
        if large and any(axis.size < axis.taps for axis in (problem.y, problem.x)):
            return "its tile is too large to be accurate on an image smaller than the kernel"
        return None

    def _tiles(self, p: Problem) -> int:
        return p.batch * ceil_div(p.y.out, self.y.outputs) * ceil_div(p.x.out, self.x.outputs)

    def _transformed(self, taps: np.ndarray) -> np.ndarray:
        """(rows, columns, filters) as (points, filters), in float64."""
        with np.errstate(all="ignore"):
            down = np.einsum("ir,rsc->isc", self.y.weight_matrix, taps.astype(np.float64))
            return np.einsum("js,isc->ijc", self.x.weight_matrix, down).reshape(self.points, -1)
