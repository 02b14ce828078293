"""This module draws test cases for the warp kernels, and verifies their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opkernels import preprocess, warp
from opkernels._core.compare import assert_within
from opkernels._core.dtypes import FLOAT32
from opkernels._core.kernel import Kernel, packed
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.pixels.reference import store
from opkernels._kernels.warp import reference
from opkernels._kernels.warp.matrices import Matrices
from opkernels._kernels.warp.problem import Problem, table_spec
from opkernels.preprocess._plan import as_warp
from opkernels.testing.case import Case, Run
from opkernels.testing.image import PITCHES, source_shapes
from opkernels.testing.sizes import near
from opkernels.warp._plan import with_coordinates

# Each entry needs its own build: a dtype, the coordinates, the channels or a format, and settings.
BUILDS: list[tuple[str, str, int | str, dict[str, Any]]] = [
    ("uint8", "affine", 3, {"fill": (1, 2, 3)}),
    ("uint8", "perspective", 1, {"method": "cubic", "border": "reflect_101"}),
    ("uint16", "map", 4, {"method": "nearest", "border": "wrap"}),
    ("float32", "two_maps", 6, {"border": "transparent"}),
    ("uint8", "affine", "NV12", {"scale": 0.5, "mean": (1, 2, 3), "fill": 7, "dtype": "float16"}),
]


@dataclass(frozen=True)
class WarpCase(Case):
    """This case has `count` matrices or maps, or one with no batch axis if that is None."""

    coordinates: str = "affine"
    count: int | None = None

    @property
    def problem(self) -> Problem:
        p: Any = super().problem
        if isinstance(self.param, preprocess.Param):
            return as_warp(p, self.coordinates, self.count)
        lead = () if self.count is None else (self.count,)
        spec = {
            "map": TensorSpec((*lead, *p.size, 2), FLOAT32),
            "two_maps": TensorSpec((*lead, *p.size), FLOAT32),
        }.get(self.coordinates, table_spec(self.count or 1))
        return with_coordinates(p, self.coordinates, self.count, spec)

    def extra(self, name: str, stream: int) -> np.ndarray:
        """Return coordinates that turn the result about a point in the source, or just outside."""
        if name == "background":
            return super().extra(name, stream)
        p, rng, n = self.problem, np.random.default_rng(self.seed), self.count or 1
        matrices = np.tile(np.eye(3), (n, 1, 1))
        matrices[:, :2, :2] = rng.normal(size=(n, 2, 2)) * rng.choice([0.05, 0.3, 2], (n, 1, 1))
        matrices[:, :2, 2] = rng.uniform(-0.1, 1.1, (n, 2)) * (p.source.width, p.source.height)
        if self.coordinates == "perspective":
            matrices[:, 2, :2] = rng.normal(size=(n, 2)) / sum(p.size)
        if not p.build.is_mapped:
            matrices[-1, 0, 0] *= np.nan if self.nonfinite else 1
            return Matrices.of("matrix", matrices, p.size, inverts=False).table
        grid = np.dstack([*np.indices(p.size)[::-1], np.ones(p.size)])
        points = (grid[None, :, :, None] * matrices[:, None, None, :2]).sum(-1).astype(np.float32)
        if self.nonfinite:
            points.flat[rng.integers(0, points.size, 4)] = np.nan, np.inf, -3e38, 3e9
        if self.coordinates == "two_maps":
            points = points[..., int(name == "map_y")]
        return points.reshape(p.coordinates.shape)


def case_of(build: Any, size: tuple[int, int], shape: tuple, **fields: Any) -> WarpCase:
    dtype, coordinates, source, settings = build
    if isinstance(source, str):
        param: Any = preprocess.Param(size, source=source, **settings)
    else:
        param = warp.Param(size, **settings)
    extras = ["coordinates"] + ["map_y"] * (coordinates == "two_maps")
    extras += ["background"] * (settings.get("border") == "transparent")
    return WarpCase(param, shape, dtype, extras=tuple(extras), coordinates=coordinates, **fields)


@st.composite
def cases(draw: st.DrawFn, kernel: Kernel, dtypes: Sequence[str]) -> Case:
    """Draw a warp whose result is sized near `kernel.tile`, which is (rows, columns)."""
    dtype, _, source, _ = build = draw(st.sampled_from([b for b in BUILDS if b[0] in dtypes]))
    rows, columns = (draw(near(edge)) for edge in kernel.tile or (2, 2))
    height, width = (draw(st.integers(1, 9) | st.integers(40, 150)) for _ in range(2))
    shape = (*draw(st.sampled_from([(), (3,)])), height, width, source)
    if isinstance(source, str):
        shape = draw(source_shapes(FORMATS[source], dtype, height, width))
    return case_of(
        build, (rows, columns), shape, count=draw(st.sampled_from([None, 3])),
        seed=draw(st.integers(0, 2**16)), nonfinite=draw(st.booleans()), pitch=draw(PITCHES),
    )  # fmt: skip


def verify(run: Run) -> None:
    """A warp is one formula on every device, so no difference is allowed."""
    p: Any = run.case.problem
    expected = np.empty_like(run.results[0])
    store(reference.warp(p, packed(run.sources), *map(run.extras.get, p.extras)), expected)
    assert_within(run.results[0], expected, p.dst.dtype, 0)
