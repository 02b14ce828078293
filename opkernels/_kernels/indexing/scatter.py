"""A scatter returns its data with some rows replaced by updates, or combined with them.

Its sources are the data, the rows' numbers in ascending order, the update that goes to each of
those, and the updates. A row's updates are applied in that order, so the result is deterministic.
A number that names no row, or no update, is skipped. A mean includes the data, and for integers is
rounded down.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOATS, INT64
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.param import BaseParam, one_of
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.indexing import family
from opkernels._kernels.indexing.family import ANY, GROUP, WHOLE, Indexing
from opkernels._runtime.operator import Input

REDUCTIONS = ("none", "add", "mean", "mul", "max", "min")
_ON_BOOLEANS = {"add": "max", "mul": "min"}
_UFUNCS = {"add": np.add, "mean": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Problem(family.Problem):
    reduction: str

    @property
    def converts(self) -> bool:
        """Return whether the kernel computes on floats, and does not only move their bits."""
        return self.dtype.is_float and self.reduction != "none"

    def reference(self, *arrays: Any) -> np.ndarray:
        data, rows, order, updates = arrays
        result = data.astype(np.float64 if self.converts else data.dtype, order="C")
        table = result.reshape(-1, updates.shape[1])
        valid = (rows >= 0) & (rows < len(table)) & (order >= 0) & (order < len(updates))
        rows, updates = rows[valid], updates[order[valid]].astype(result.dtype)
        if self.reduction == "none":
            is_last = np.diff(rows, append=-1) != 0
            table[rows[is_last]] = updates[is_last]
        else:
            _UFUNCS[self.reduction].at(table, rows, updates)
        if self.reduction == "mean":
            counts = np.bincount(rows, minlength=len(table))[:, None] + 1
            table[...] = table / counts if self.converts else table // counts.astype(table.dtype)
        return result


class Param(BaseParam):
    """The updates are a matrix, whose width is the length of the data's rows."""

    reduction: str

    def __init__(self, reduction: str = "none") -> None:
        self._freeze(reduction=one_of("reduction", reduction, REDUCTIONS))

    def _problem(self, *sources: TensorSpec) -> Problem:
        data, rows, order, updates = sources
        if updates.dtype != data.dtype:
            raise TypeError(f"its updates must have dtype {data.dtype}, not {updates.dtype}")
        if self.reduction == "mean" and not (data.dtype.is_float or data.dtype.itemsize == 8):
            raise TypeError(f"a mean needs floats or 64-bit integers, not {data.dtype}")
        count, run = updates.shape
        if not rows.shape == order.shape == (count,) or math.prod(data.shape) % max(run, 1):
            raise ValueError(f"updates of shape {updates.shape} do not fit their data or rows")
        reduction = _ON_BOOLEANS.get(self.reduction) if data.dtype.kind == "b" else None
        return Problem(sources, data, reduction or self.reduction)


class Sizes(NamedTuple):
    elements: Index
    run: Index
    updates: Index
    chunk: Index  # elements per thread or task
    reduction: Index

    @classmethod
    def of(cls, p: Problem, chunk: int) -> "Sizes":
        updates, run = p.operands[-1].shape
        return cls(math.prod(p.result.shape), run, updates, chunk, REDUCTIONS.index(p.reduction))


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Stored")]
    src: Annotated[Array, CType.pointer("const Stored")]
    rows: Annotated[Array, CType.pointer("const Index")]
    order: Annotated[Array, CType.pointer("const Index")]
    updates: Annotated[Array, CType.pointer("const Stored")]
    sizes: Sizes


class _Chunks(Indexing):
    def prepare(self, p: Problem, param: Any, device: Cpu) -> Launch:
        sizes, (isa, threads, _) = Sizes.of(p, 1 << 14), device.traits
        if p.converts:
            kernel = self.function("of_floats", isa, p.dtype)
        else:
            kind = "u" if p.dtype.kind == "u" else "i"
            kernel = self.function("of_integers", f"{kind}{p.dtype.itemsize}")
        return family.on_cpu(
            Parallel(kernel, sizes, ceil_div(sizes.elements, sizes.chunk), threads)
        )


class _Elements(Indexing):
    def sources(self, p: Problem) -> tuple[Source]:
        if p.converts:
            return (self.source(SRC=p.dtype, DST=p.dtype),)
        return (self.source(WORD=self.integer(p.dtype.itemsize, p.dtype.kind == "u")),)

    def prepare(self, p: Problem, param: Any, device: Accelerator) -> Launch:
        sizes, (source,) = Sizes.of(p, 512 if device.is_cpu else 1), self.sources(p)
        arguments = Arguments(PER_CALL, PER_CALL, PER_CALL, PER_CALL, PER_CALL, sizes)
        items = ceil_div(sizes.elements, sizes.chunk)
        bind = device.binder(source, items, 8 if device.is_cpu else GROUP, arguments)
        return Launch(lambda src, dst, _: bind(dst, *src))


_DTYPES = (*FLOATS, *WHOLE)
OPERATOR = family.operator(
    Param,
    [
        _Chunks("scatter", "cpu", "chunks", _DTYPES),
        *(_Elements("scatter", device, "elements", _DTYPES) for device in SUFFIXES),
    ],
    [Input("data", ANY), Input("rows", (INT64,)), Input("order", (INT64,)), Input("updates", ANY)],
)
