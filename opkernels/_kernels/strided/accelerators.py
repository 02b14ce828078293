"""Launch ops/strided, ops/ufunc and ops/bytewise, in kernels_cuda and kernels_cl."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends import scalar_code
from opkernels._core.chains import EVERY_FUNCTION
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import UINT8
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence, unpacked
from opkernels._core.quantised import Arithmetic
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index, Repeated
from opkernels._core.tensor import Array
from opkernels._core.ufuncs import MAX_ARITY
from opkernels._kernels.strided.copies import (
    DTYPES,
    MAX_AXES,
    MAX_CHAIN_LENGTH,
    MAX_SOURCES,
    Bytewise,
    Copy,
    Problem,
    Strided,
    Typed,
)

GROUP_SIZE, VIEWS, UFUNC_VIEWS = 256, 1 + MAX_SOURCES, 1 + MAX_ARITY
DTYPE_CODES = tuple(dtype.name for dtype in DTYPES)
PerView = Annotated[Any, Repeated(Index, VIEWS)]  # The result's view comes first.


class Axis(NamedTuple):
    size: Index
    column: Index  # columns advanced per step along this axis
    steps: PerView  # in elements


class Runs(NamedTuple):
    """This splits a copy into runs of WIDTH consecutive columns, one for each thread."""

    items: Index
    columns: Index
    axes: Index
    views: Index
    axis: Annotated[Any, Repeated(Axis, MAX_AXES)]  # The fastest-varying axis comes first.
    starts: PerView
    column_steps: PerView
    aligned: PerView  # whether each run can be accessed as one aligned vector


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    sources: Annotated[Any, Repeated(CType.pointer("const Src"), MAX_SOURCES)]
    runs: Runs
    dtypes: PerView  # See `Problem.dtype_codes`.
    ops: Index
    functions: Annotated[Any, Repeated(int, MAX_CHAIN_LENGTH)]  # See `Copy.encoded_chain`.
    operand_views: Annotated[Any, Repeated(int, MAX_CHAIN_LENGTH)]
    values: Annotated[Any, Repeated(float, MAX_CHAIN_LENGTH)]


class UfuncArguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("void")]
    sources: Annotated[Any, Repeated(CType.pointer("const void"), MAX_ARITY)]
    runs: Runs
    dtypes: PerView
    function: Index  # See `Problem.encoded_ufunc`.
    fill: Index


class ByteArguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    sources: Annotated[Any, Repeated(CType.pointer("const void"), 2)]
    table: Annotated[Array, CType.pointer("const UInt8")]
    runs: Runs
    arithmetic: Arithmetic
    reciprocal: float  # of the scale that "quantise" divides by


@dataclass(frozen=True, repr=False)
class Chains(Strided):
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

    def arguments(self, problem: Problem, copy: Copy, runs: Runs, device: Accelerator) -> Any:
        codes, chain = problem.dtype_codes(copy), copy.encoded_chain()
        return Arguments(PER_CALL, [PER_CALL] * MAX_SOURCES, runs, codes, len(copy.chain), *chain)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        (source,), binders = self.sources(problem, device.is_cpu), []
        for copy in problem.launches():
            arguments = self.arguments(problem, copy, _runs(copy, source.constant("WIDTH")), device)
            binder = device.binder(source, arguments.runs.items, GROUP_SIZE, arguments)
            binders.append((copy.views, binder, len(arguments.sources)))

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            sources, results, launches = unpacked(src), unpacked(dst), []
            for (target, *views), binder, count in binders:
                inputs = [sources[view.array] for view in views] + [None] * count
                launches.append(binder(results[target.array], *inputs[:count]))
            return in_sequence(*launches)

        return Launch(problem.with_readable_source(bind))


class Ufuncs(Typed, Chains):
    name, tile = "strided_ufunc_runs", (8, 4)

    def sources(self, problem: Problem, on_cpu: bool = False) -> tuple[Source]:
        domain = problem.domain
        return (
            Source.of(
                f"ops/ufunc{SUFFIXES[self.device]}", WIDTH=8 if on_cpu else 4,
                DOMAIN=scalar_code.DOMAIN_TYPES[self.device][domain], IN_FLOATS=domain.is_float,
                UFUNC_CASES=scalar_code.ufunc_cases(self.device, domain),
            ),
        )  # fmt: skip

    def arguments(self, problem: Problem, copy: Copy, runs: Runs, device: Accelerator) -> Any:
        codes, ufunc = problem.dtype_codes(copy), problem.encoded_ufunc(copy)
        return UfuncArguments(PER_CALL, [PER_CALL] * MAX_ARITY, runs, codes, *ufunc)


class ByteOps(Bytewise, Chains):
    name, tile = "strided_byte_runs", (8, 16)

    def sources(self, problem: Problem, on_cpu: bool = False) -> tuple[Source]:
        assert problem.byte_op
        ends = problem.sources[0], problem.sources[-1], problem.dst
        src, second, dst = (UINT8 if x.dtype.itemsize == 1 else x.dtype for x in ends)
        return (
            Source.of(
                f"ops/bytewise{SUFFIXES[self.device]}", FUNCTION=problem.byte_op.function.upper(),
                SRC=src, SECOND=second, DST=dst, WIDTH=16 if on_cpu else 16 // dst.itemsize,
            ),
        )  # fmt: skip

    def arguments(self, problem: Problem, copy: Copy, runs: Runs, device: Accelerator) -> Any:
        assert problem.byte_op
        _, constants, table = problem.byte_op
        entries = device.constant(np.frombuffer(table, np.uint8)) if table else None
        reciprocal = 1 / constants.x_factor
        return ByteArguments(PER_CALL, [PER_CALL] * 2, entries, runs, constants, reciprocal)


def _runs(copy: Copy, width: int) -> Runs:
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
    return Runs(
        items=math.prod(axis.size for axis in axes), columns=columns, axes=len(axes),
        views=len(views), axis=axes, starts=[view.start for view in views],
        column_steps=column_steps, aligned=aligned,
    )  # fmt: skip


KERNELS = tuple(kind(device) for kind in (Chains, Ufuncs, ByteOps) for device in SUFFIXES)
