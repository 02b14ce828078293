"""This module turns passes along any axes of an array into a filter problem."""

import itertools
import math
from collections.abc import Sequence

from opkernels._core.errors import UnsupportedError
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels.filter.problem import Pass, Problem, Settings

MAX_INNER = 16  # More channels than this are an axis of their own, if the problem has room for it.


class Param(BaseParam):
    """This Param has one pass, or several that each have one axis, in ascending order."""

    passes: tuple[Pass, ...]
    settings: Settings

    def __init__(self, passes: Sequence[Pass], settings: Settings) -> None:
        self._freeze(passes=tuple(passes), settings=settings)

    def _problem(self, src: TensorSpec) -> Problem:
        shape = list(src.shape)
        for each in self.passes:
            for axis, taps, padding in zip(*each[:3], strict=True):
                shape[axis] += sum(padding) - taps + 1
        passes = list(map(_squeezed, self.passes))
        filtered = [axis for each in passes for axis in each.axes]
        outer, *groups, inner = grouped(src.shape, filtered)
        if len(groups) > 3:
            advice = ": move the axes that it leaves alone to the front or the back"
            raise UnsupportedError(
                "a filter may span three axes at most, counting any that lie between them, and this"
                f" one has {passes[0].taps} taps along axes {passes[0].axes} of shape {src.shape}"
                + (advice if len(filtered) <= 3 else "")
            )

        def size(axes: Shape) -> int:
            return math.prod(src.shape[axis] for axis in axes)

        if len(groups) < 3 and size(inner) > MAX_INNER:
            groups, inner = [*groups, inner], ()
        if len(groups) == 1:  # A task can then take many short rows.
            outer, groups = (), [outer, *groups]
        groups = [(), *groups][-3:]
        passes = [
            each._replace(axes=tuple(groups.index((a,)) for a in each.axes)) for each in passes
        ]
        return Problem(
            TensorSpec(src.shape, src.dtype), TensorSpec(tuple(shape), self.settings.dtype),
            size(outer), tuple(map(size, groups)), size(inner), tuple(passes), self.settings,
        )  # fmt: skip


def grouped(shape: Shape, filtered: Sequence[int]) -> list[Shape]:
    """Group an array's axes: those before the filtered ones, then each of these, and those after.

    The axes between two filtered ones form a group too, unless they all have a size of 1.
    """
    groups = [tuple(range(filtered[0]))]
    for axis, following in itertools.pairwise([*filtered, len(shape)]):
        between = tuple(range(axis + 1, following))
        is_kept = following == len(shape) or math.prod(shape[axis + 1 : following]) != 1
        groups += [(axis,), between][: 1 + is_kept]
    return groups


def _squeezed(each: Pass) -> Pass:
    """Drop the axes along which a pass does nothing, but keep one."""
    kept = [row for row in zip(*each[:3], strict=True) if row[1:] != (1, (0, 0))]
    axes, taps, padding = zip(*kept or [(each.axes[-1], 1, (0, 0))], strict=True)
    return each._replace(axes=axes, taps=taps, padding=padding)
