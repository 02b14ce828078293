"""Launch kernels_cuda/ops/strided.cu and kernels_cl/ops/strided.cl."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from opkernels._backends import scalar_code
from opkernels._core.chains import EVERY_FUNCTION
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT32, INDICES
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence, unpacked
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index, Repeated
from opkernels._core.tensor import Array
from opkernels._kernels.strided.copies import (
    MAX_AXES,
    MAX_CHAIN_LENGTH,
    MAX_SOURCES,
    Copy,
    Problem,
    Strided,
)

GROUP_SIZE, VIEWS = 256, 1 + MAX_SOURCES
PerView = Annotated[Any, Repeated(Index, VIEWS)]  # The result's view comes first.


class Axis(NamedTuple):
    size: Index
    column: Index  # columns advanced per step along this axis
    steps: PerView  # in elements


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    sources: Annotated[Any, Repeated(CType.pointer("const Src"), MAX_SOURCES)]
    items: Index
    columns: Index
    axes: Index
    views: Index
    ops: Index
    axis: Annotated[Any, Repeated(Axis, MAX_AXES)]  # The fastest-varying axis comes first.
    starts: PerView
    column_steps: PerView
    aligned: PerView  # whether each run can be accessed as one aligned vector
    wide: PerView  # See `Problem.wide_views`.
    functions: Annotated[Any, Repeated(int, MAX_CHAIN_LENGTH)]  # See `Copy.encoded_chain`.
    operand_views: Annotated[Any, Repeated(int, MAX_CHAIN_LENGTH)]
    values: Annotated[Any, Repeated(float, MAX_CHAIN_LENGTH)]


@dataclass(frozen=True, repr=False)
class Runs(Strided):
    """Each thread handles a run of WIDTH consecutive columns."""

    device: str
    name, tile = "strided_runs", (8, 8)

    def sources(self, problem: Problem, on_cpu: bool = False) -> tuple[Source]:
        src, dst = problem.copied_dtypes
        return (
            Source.of(
                f"ops/strided{SUFFIXES[self.device]}", SRC=src, DST=dst,
                WIDTH=16 if on_cpu else 16 // dst.itemsize,
                FUNCTION_CASES=scalar_code.cases(self.device, EVERY_FUNCTION),
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        (source,), binders = self.sources(problem, device.is_cpu), []
        for copy in problem.launches():
            arguments = _arguments(copy, source.constant("WIDTH"), problem.wide_views(copy))
            binders.append(
                (copy.views, device.binder(source, arguments.items, GROUP_SIZE, arguments))
            )
        integers = problem.dst.dtype in INDICES

        def as_words(array: Array) -> Array:
            return device.view(array, 0, (1,), FLOAT32.numpy, (4,)) if array.size else array

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            sources, results, launches = unpacked(src), unpacked(dst), []
            if integers:
                sources, results = tuple(map(as_words, sources)), tuple(map(as_words, results))
            for (target, *views), binder in binders:
                inputs = [sources[view.array] for view in views] + [None] * MAX_SOURCES
                launches.append(binder(results[target.array], *inputs[:MAX_SOURCES]))
            return in_sequence(*launches)

        return Launch(bind)


def _arguments(copy: Copy, width: int, wide: list[bool]) -> Arguments:
    (*outer, columns), views = copy.sizes, copy.views
    *steps, column_steps = zip(*(view.steps for view in views), strict=True)
    axes = [Axis(size, 0, step) for size, step in zip(outer, steps, strict=True)][::-1]
    runs = Axis(ceil_div(columns, width), width, [width * step for step in column_steps])
    # In a transposition, the source's contiguous axis varies fastest, so that reads coalesce.
    first = [] if copy.transposed_axis is None else [axes.pop(-1 - copy.transposed_axis)]
    axes = [*first, runs, *axes]
    aligned = [
        view.steps[-1] == 1 and math.gcd(width, columns, view.start, *view.steps[:-1]) == width
        for view in views
    ]
    functions, operand_views, values = copy.encoded_chain()
    return Arguments(
        dst=PER_CALL, sources=[PER_CALL] * MAX_SOURCES,
        items=math.prod(axis.size for axis in axes), columns=columns,
        axes=len(axes), views=len(views), ops=len(copy.chain), axis=axes,
        starts=[view.start for view in views], column_steps=column_steps, aligned=aligned,
        wide=wide, functions=functions, operand_views=operand_views, values=values,
    )  # fmt: skip


KERNELS = tuple(map(Runs, SUFFIXES))
