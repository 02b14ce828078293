"""Compaction lists the flat positions of the elements that are not zero, in order.

The result is a counted list: the items, then padding up to the size of the source, and last the
number of items.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.device import Accelerator, Device
from opkernels._core.dtypes import INT64
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.param import BaseParam
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.indexing import family
from opkernels._kernels.indexing.family import ANY, GROUP, Indexing
from opkernels._runtime.operator import Input

MAX_GROUPS = 1024


@dataclass(frozen=True)
class Problem(family.Problem):
    values: bool

    def reference(self, *arrays: Any) -> np.ndarray:
        x = arrays[0].ravel()
        items = x[x != -1] if self.values else np.flatnonzero(x != 0)
        return np.concatenate([items, np.zeros(x.size - items.size, np.int64), [items.size]])


class Param(BaseParam):
    """With `values`, the source is indices, and the items are those that are not -1."""

    values: bool

    def __init__(self, values: bool = False) -> None:
        self._freeze(values=values)

    def _problem(self, src: TensorSpec) -> Problem:
        return Problem((src,), TensorSpec((math.prod(src.shape) + 1,), INT64), self.values)


def items(counted: Array, device: Device) -> Array:
    """Wait for a counted list, and return a view of its items."""
    dtype, step = INT64.numpy, INT64.itemsize
    with device.selected():
        (count,) = device.download(
            device.view(counted, counted.nbytes - step, (1,), dtype, (step,))
        )
        return device.view(counted, 0, (int(count),), dtype, (step,))


class Sizes(NamedTuple):
    """An element is an item unless its bits under `mask` equal `absent`."""

    elements: Index
    chunk: Index  # elements per thread
    groups: Index
    mask: Index
    absent: Index
    values: Index

    @classmethod
    def of(cls, p: Problem, chunk: int, groups: int) -> "Sizes":
        mask = int(np.iinfo(f"i{p.dtype.itemsize}").max) if p.dtype.is_float else -1
        return cls(p.result.shape[0] - 1, chunk, groups, mask, -p.values, p.values)


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Index")]
    counts: Annotated[Array, CType.pointer("Index")]
    src: Annotated[Array, CType.pointer("const WORD")]
    sizes: Sizes
    writes: bool  # The first launch only counts, and the second writes.


class _Scan(Indexing):
    def prepare(self, p: Problem, param: Any, device: Cpu) -> Launch:
        kernel = self.function("compact", p.dtype.itemsize)
        return family.on_cpu(Parallel(kernel, Sizes.of(p, 0, 1), 1, 1))


class _Groups(Indexing):
    def cost(self, p: Problem, traits: Any) -> float:
        return (self.variant == "serial") != getattr(traits, "is_cpu", False)

    def sources(self, p: Problem) -> tuple[Source]:
        group = 1 if self.variant == "serial" else GROUP
        return (self.source(WORD=self.integer(p.dtype.itemsize), GROUP=group),)

    def prepare(self, p: Problem, param: Any, device: Accelerator) -> Launch:
        (source,), (length,) = self.sources(p), p.result.shape
        group = device.group_size(source, source.constant("GROUP"))
        chunk = max(ceil_div(length, MAX_GROUPS * group), 4 if group > 1 else 1 << 14)
        sizes = Sizes.of(p, chunk, ceil_div(length, chunk * group))
        passes = (
            Arguments(PER_CALL, PER_CALL, PER_CALL, sizes, writes) for writes in (False, True)
        )
        binders = [device.binder(source, sizes.groups * group, group, each) for each in passes]
        return Launch(
            lambda src, dst, counts: in_sequence(*(bind(dst, counts, src) for bind in binders)),
            INT64.itemsize * sizes.groups,
        )


OPERATOR = family.operator(
    Param,
    [
        _Scan("compact", "cpu", "scan"),
        _Groups("compact", "opencl", "serial"),
        *(_Groups("compact", device, "groups") for device in SUFFIXES),
    ],
    [Input("src", ANY)],
)
