"""A problem runs as stages, each of which is one launch along one axis.

Axes that are not neighbours take a stage each. A long axis is cut into parts, whose results the
next stage combines. That gives a device enough to do in parallel, and keeps rounding errors small,
with no atomics. Between stages, floats are float32, and integers and booleans are int64.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT16, FLOAT32, INT64, DType
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.reduce.problem import KINDS, Kind, Problem, Reduce, Scan

ALIGNMENT = 256


class Box(NamedTuple):
    """This views an array as three axes. A stage works along the middle one."""

    outer: int
    size: int
    inner: int


class Stage(NamedTuple):
    """A stage reduces each part of `chunk` positions, to give (outer, parts, inner), or scans it.

    A scan of several parts starts each from its carry, which is in the previous stage's result.
    """

    box: Box
    chunk: int
    team: int  # the threads that share a part
    kind: Kind
    src: DType
    dst: DType
    reads: int  # 0 is the problem's source, and i is the result of the i-th stage, counting from 1
    scan: Scan | None = None

    @property
    def parts(self) -> int:
        return max(ceil_div(self.box.size, self.chunk), 1)

    @property
    def result(self) -> TensorSpec:
        return TensorSpec(self.box if self.scan else self.box._replace(size=self.parts), self.dst)


def accumulator(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_float else INT64


def needs_prescale(kind: Kind, dtype: DType) -> bool:
    """Return whether squares may leave float32's range. See ../prescale.py."""
    return kind == KINDS["l2"] and dtype.is_float and dtype != FLOAT16


class Staged(Reduce):
    @abstractmethod
    def split(self, box: Box, dtype: DType, scanning: bool) -> tuple[int, int]:
        """Return a stage's `chunk`, which must exceed 1, and its `team`."""

    @abstractmethod
    def binder(self, stage: Stage, count: int, device: Any) -> Callable[..., Callable[[], None]]:
        """Return `bind(dst, src, carries)` for a stage. An average divides by `count`."""

    def stages(self, p: Problem) -> list[Stage]:
        stages: list[Stage] = []
        kind, wide, shape = KINDS[p.kind], accumulator(p.source.dtype), p.source.shape

        def add(box: Box) -> int:
            """Add a stage that reduces the latest result, and return its count of parts."""
            src = wide if stages else p.source.dtype
            own = Kind(kind.combine, "unchanged" if stages else kind.before)
            if needs_prescale(kind, p.source.dtype):
                own = kind  # A part's root fits float32, where its sum of squares may not.
            split = self.split(box, src, bool(p.scan))
            stages.append(Stage(box, *split, own, src, wide, len(stages)))
            return stages[-1].parts

        for box in _boxes(shape, p.axes):
            while (parts := add(box)) > 1:
                box = box._replace(size=parts)
        if p.scan:  # Going back up, each level's exclusive scan gives the carries of the next.
            carries = Scan(True, p.scan.reverse)
            stages[-1:] = [s._replace(scan=carries if s.reads else p.scan) for s in stages[::-1]]
        last = stages.pop()
        return [*stages, last._replace(kind=last.kind._replace(after=kind.after), dst=p.dst.dtype)]

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        stages = self.stages(problem)
        binds = [self.binder(stage, problem.count, device) for stage in stages]
        between = [stage.result for stage in stages[:-1]]
        sizes = (round_up(spec.nbytes, ALIGNMENT) for spec in between)
        *starts, end = itertools.accumulate(sizes, initial=0)

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            parts = (device.part(workspace, *part) for part in zip(starts, between, strict=True))
            arrays = [src, *parts, dst]
            calls = [
                bind(arrays[i + 1], arrays[s.reads], arrays[i] if s.scan and s.parts > 1 else None)
                for i, (s, bind) in enumerate(zip(stages, binds, strict=True))
            ]
            return calls[0] if len(calls) == 1 else in_sequence(*calls)

        return Launch(bind, workspace=end)


def _boxes(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[Box]:
    """Return a box for each run of neighbouring axes, in the order of reduction: largest first."""
    if not all(shape[axis] for axis in axes):
        return [Box(math.prod(n for i, n in enumerate(shape) if i not in axes), 0, 1)]
    real = [(i in axes, n) for i, n in enumerate(shape) if n != 1]
    merged = itertools.groupby(real, lambda axis: axis[0])
    runs = [(is_reduced, math.prod(n for _, n in run)) for is_reduced, run in merged]
    sizes, boxes = [n for _, n in runs], []
    for i in sorted((i for i, run in enumerate(runs) if run[0]), key=lambda i: -sizes[i]):
        boxes.append(Box(math.prod(sizes[:i]), sizes[i], math.prod(sizes[i + 1 :])))
        sizes[i] = 1
    return boxes or [Box(1, 1, math.prod(shape))]
