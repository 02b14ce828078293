"""Greedy non-maximum suppression keeps each box that overlaps no earlier kept box too much.

The sources are boxes, (batch, count, 4), and for each class the boxes' indices in the order to try
them, (batch, classes, count). A list may end early with -1. The result has, for each class,
the kept boxes' flat positions in (batch, classes, count), padded by -1.

Overlaps are computed in float32, or in float64 for boxes of that type.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import ALL_FLOATS, FLOAT64, INT64
from opkernels._core.integers import round_up
from opkernels._core.kernel import Launch
from opkernels._core.param import BaseParam, one_of
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.indexing import family
from opkernels._kernels.indexing.family import Indexing
from opkernels._runtime.operator import Input

# A box is its low and high corners, or any two opposite corners, or its centre and its size.
FORMATS = ("ordered", "corners", "centred")
GROUP = 512


@dataclass(frozen=True)
class Problem(family.Problem):
    threshold: float
    format: str

    @property
    def real(self) -> Any:
        return np.float64 if self.dtype == FLOAT64 else np.float32

    @property
    @np.errstate(over="ignore")
    def limit(self) -> np.ndarray:
        """Return the threshold, rounded down to `real` so that no `overlap > threshold` changes."""
        nearest = np.array([self.threshold], self.real)
        return np.nextafter(nearest, -np.inf) if nearest.item() > self.threshold else nearest

    def reference(self, *arrays: Any) -> np.ndarray:
        boxes, order = arrays[0].astype(self.real), arrays[1]
        low, high, count = boxes[..., :2], boxes[..., 2:], boxes.shape[1]
        if self.format == "centred":
            low, high = low - high / 2, low + high / 2
        elif self.format == "corners":
            low, high = np.minimum(low, high), np.maximum(low, high)
        areas, result = (high - low).prod(-1), np.full(self.result.shape, -1)
        for line, (n, c) in enumerate(np.ndindex(order.shape[:2])):
            rest = order[n, c][
                np.logical_and.accumulate((order[n, c] >= 0) & (order[n, c] < count))
            ]
            for place in range(result.shape[-1]):
                if not rest.size:
                    break
                i, rest = rest[0], rest[1:]
                result[n, c, place] = line * count + i
                sides = np.minimum(high[n, i], high[n, rest]) - np.maximum(low[n, i], low[n, rest])
                shared = np.maximum(sides, 0).prod(-1)
                rest = rest[~(shared / (areas[n, i] + areas[n, rest] - shared) > self.limit)]
        return result


class Param(BaseParam):
    """A box goes if its intersection over union exceeds `threshold`. A class keeps up to `most`."""

    threshold: float
    most: int | None
    format: str

    def __init__(self, threshold: float, most: int | None = None, format: str = "ordered") -> None:
        self._freeze(threshold=threshold, most=most, format=one_of("format", format, FORMATS))

    def _problem(self, boxes: TensorSpec, order: TensorSpec) -> Problem:
        if len(order.shape) != 3 or boxes.shape != (order.shape[0], order.shape[2], 4):
            raise ValueError(
                "boxes and scores must be (batch, count, 4) and (batch, classes, count), not"
                f" {boxes.shape} and {order.shape}"
            )
        *lines, count = order.shape
        result = TensorSpec((*lines, count if self.most is None else min(self.most, count)), INT64)
        return Problem((boxes, order), result, self.threshold, self.format)


class Sizes(NamedTuple):
    classes: Index
    count: Index  # type: ignore[assignment]
    most: Index
    format: Index

    @classmethod
    def of(cls, p: Problem) -> "Sizes":
        return cls(
            p.result.shape[1], p.operands[1].shape[2], p.result.shape[2], FORMATS.index(p.format)
        )


class CpuArguments(NamedTuple):
    sizes: Sizes
    limit: Bytes
    pitch: int  # A thread's workspace has five arrays of so many numbers.


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Index")]
    kept: Annotated[Array, CType.pointer("Box")]
    boxes: Annotated[Array, CType.pointer("const Stored")]
    order: Annotated[Array, CType.pointer("const Index")]
    sizes: Sizes
    limit: Index  # the bits of a number


class _Classes(Indexing):
    def prepare(self, p: Problem, param: Any, device: Cpu) -> Launch:
        sizes, (isa, threads, _), lines = Sizes.of(p), device.traits, math.prod(p.result.shape[:2])
        arguments = CpuArguments(sizes, p.limit, round_up(sizes.most + 4, 32))
        kernel, loads = self.function("suppress", isa, p.dtype), lines * sizes.count * sizes.most
        parallel = Parallel(kernel, arguments, lines, threads, loads=loads // 8)
        return family.on_cpu(parallel, 5 * arguments.pitch * p.limit.itemsize * parallel.threads)


class _Groups(Indexing):
    def cost(self, p: Problem, traits: Any) -> float:
        return (self.variant == "serial") != getattr(traits, "is_cpu", False)

    def sources(self, p: Problem) -> tuple[Source]:
        types = {"DOUBLE": 1} if p.dtype == FLOAT64 else {"SRC": p.dtype, "DST": p.dtype}
        return (self.source(GROUP=1 if self.variant == "serial" else GROUP, **types),)

    def prepare(self, p: Problem, param: Any, device: Accelerator) -> Launch:
        (source,), limit, lines = self.sources(p), p.limit, math.prod(p.result.shape[:2])
        bits = limit.view(f"i{limit.itemsize}").item()
        arguments = Arguments(PER_CALL, PER_CALL, PER_CALL, PER_CALL, Sizes.of(p), bits)
        group = device.group_size(source, source.constant("GROUP"))
        bind = device.binder(source, lines * group, group, arguments)
        workspace = 4 * limit.itemsize * math.prod(p.result.shape)
        return Launch(lambda src, dst, kept: bind(dst, kept, *src), workspace)


OPERATOR = family.operator(
    Param,
    [
        _Classes("nms", "cpu", "classes", ALL_FLOATS),
        _Groups("nms", "opencl", "serial", ALL_FLOATS),
        *(_Groups("nms", device, "groups", ALL_FLOATS) for device in SUFFIXES),
    ],
    [Input("boxes"), Input("order", (INT64,))],
)
