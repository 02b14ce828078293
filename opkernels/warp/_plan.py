"""A warp's plan takes its coordinates at each call, and keeps a compiled plan for each kind."""

import dataclasses
from typing import Any

from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32
from opkernels._core.entries import entry
from opkernels._core.kernel import Kernel
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.warp.matrices import Matrices
from opkernels._kernels.warp.problem import Problem, table_spec
from opkernels._runtime import discovery, interop
from opkernels._runtime.plan import Plan, as_list
from opkernels.warp._param import Param


class WarpPlan(Plan):
    """This plan's call takes `matrix=` or `map=`, whose batch may change from call to call."""

    _compiles = False

    def __init__(self, problem: Problem, kernel: Kernel, param: Param, device: Device) -> None:
        super().__init__(problem, kernel, param, device)
        self._problem, self._kernel, self._device = problem, kernel, device
        self._inverts = not param.inverse
        self._by_kind: BoundedCache[Plan] = BoundedCache(256)

    @entry
    def __call__(  # type: ignore[override]
        self, src: Array, *, out: Array = None, matrix: Array = None, map: Array = None
    ) -> Array:
        if (matrix is None) == (map is None):
            raise TypeError("give a warp either matrix= or map=")
        transparent = self._problem.build.border == "transparent"
        if transparent and out is None:
            raise TypeError('border="transparent" needs out=, which holds the background')
        if map is None:
            kind, count, table = Matrices.of("matrix", matrix, self._problem.size, self._inverts)
            spec, arrays = table_spec(len(table)), [table, None]
        else:
            kind, count, spec = self._describe(maps := [x for x in as_list(map) if x is not None])
            arrays = [*maps, None][:2]
        key = kind, count, spec
        plan = self._by_kind.fetch(
            key,
            lambda: Plan(with_coordinates(self._problem, *key), self._kernel, None, self._device),
        )
        return plan._run(src, out, *arrays, out if transparent else None)

    def _describe(self, maps: list[Any]) -> tuple[str, int | None, TensorSpec]:
        views = [interop.view(each, "map") for each in maps]
        one = (*self._problem.size, 2)[: 4 - len(maps)]
        if not self._inverts:
            raise ValueError(
                "inverse is for matrices: a map always leads from the result to the source"
            )
        for view in views:
            discovery.home(view, "map")
            if view.dtype != FLOAT32.numpy:
                hint = "; functional.remap takes fixed-point maps" * (view.dtype == "int16")
                raise TypeError(f"map must have dtype float32, not {view.dtype}{hint}")
            if (
                len(maps) > 2
                or view.shape != views[0].shape
                or one not in (view.shape, view.shape[1:])
            ):
                raise ValueError(
                    f"map must have shape {(*self._problem.size, 2)}, or be a pair of shape"
                    f" {self._problem.size}, with or without a batch axis; not"
                    f" {', '.join(str(each.shape) for each in maps)}"
                )
        shape = views[0].shape
        count = shape[0] if len(shape) > len(one) else None
        return "map" if len(maps) == 1 else "two_maps", count, TensorSpec(shape, FLOAT32)


def with_coordinates(p: Problem, kind: str, count: int | None, spec: TensorSpec) -> Problem:
    """Return the problem for `count` matrices or maps, or for one with no batch axis."""
    p = dataclasses.replace(p, build=p.build._replace(coordinates=kind), coordinates=spec)
    if count is None:
        return p
    if p.source.images not in (1, count):
        name = "maps" if p.build.is_mapped else "matrices"
        raise ValueError(f"src has {p.source.images} images, but there are {count} {name}")
    result = p.result._replace(shape=(count, *p.size, p.build.channels * p.build.slices))
    return dataclasses.replace(p, images=count, own_coordinates=True, result=result)
