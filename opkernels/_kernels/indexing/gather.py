"""A gather copies the rows that indices point to. A row is `run` contiguous elements.

A negative index counts from the end. An index out of range reads nothing: its row is NaN, or 0 for
other types.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core import layouts
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import INDICES, INT64
from opkernels._core.integers import axis_of, ceil_div
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.param import BaseParam
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index, Repeated
from opkernels._core.tensor import Array, Shape, TensorSpec, dense_strides
from opkernels._kernels.indexing import family
from opkernels._kernels.indexing.family import ANY, GROUP, Indexing
from opkernels._runtime.operator import Input

MAX_AXES = 8
ELEMENTS_PER_TASK = 1 << 13


class Axis(NamedTuple):
    """This is an axis of the result's rows, with its steps through the source and the indices."""

    size: Index
    row_step: Index
    index_step: Index


class Indexed(NamedTuple):
    """This is an axis of the source that one index of each tuple moves along."""

    size: Index
    row_step: Index


@dataclass(frozen=True)
class Problem(family.Problem):
    """With `locates`, the only source is the indices, and the result is each row's number or -1."""

    axes: tuple[Axis, ...]
    indexed: tuple[Indexed, ...]
    run: int
    locates: bool

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def fill(self) -> int:
        """Return the bits for an index out of range. All ones are NaN in every float format."""
        return -(self.locates or self.dtype.is_float)

    def located(self, indices: np.ndarray) -> np.ndarray:
        places = np.indices([axis.size for axis in self.axes], np.int64, sparse=True)
        rows, at = (
            np.ravel(
                sum(place * axis[field] for place, axis in zip(places, self.axes, strict=True))
            )
            for field in (1, 2)
        )
        flat, valid = indices.ravel(), np.ones(len(rows), bool)
        for part, (size, step) in enumerate(self.indexed):
            index = flat[at + part].astype(np.int64)
            valid &= (index >= -size) & (index < size)
            rows = rows + index % max(size, 1) * step
        return np.where(valid, rows, -1)

    def reference(self, *arrays: Any) -> np.ndarray:
        rows = self.located(arrays[-1])
        if self.locates:
            return rows
        fill = np.full((1, self.run), self.fill, f"i{self.dtype.itemsize}").view(self.dtype.numpy)
        table = np.concatenate([arrays[0].reshape(-1, self.run), fill])
        return table[rows].reshape(self.result.shape)


class Param(BaseParam):
    """`form` says how indices are read.

    "slices": each picks a slice along `axis`, as in `np.take` with flattened indices.
    "elements": each picks one element along `axis`, as in ONNX's GatherElements.
    "tuples": their last axis holds coordinates, after `axis` batch axes, as in ONNX's GatherND.

    With a `shape`, there is no data, and the result is the rows' numbers in an array of that shape.
    """

    form: str
    axis: int
    shape: Shape | None

    def __init__(self, form: str, axis: int = 0, shape: Shape | None = None) -> None:
        self._freeze(form=form, axis=axis, shape=shape)

    def _problem(self, *sources: TensorSpec) -> Problem:
        shape = sources[0].shape if self.shape is None else self.shape
        indices = sources[-1]
        if indices.dtype not in INDICES:
            raise TypeError(f"its indices must be int32 or int64, not {indices.dtype}")
        spelled, indexed, result = _FORMS[self.form](shape, indices.shape, self.axis)
        axes = _merged(spelled)
        if max(len(axes), len(indexed)) > MAX_AXES:
            raise ValueError(f"it may index at most {MAX_AXES} axes")
        rows = math.prod(axis.size for axis in axes)
        if self.shape is not None:
            return Problem(sources, TensorSpec((rows,), INT64), axes, tuple(indexed), 1, True)
        spec, run = TensorSpec(result, sources[0].dtype), math.prod(result) // max(rows, 1)
        return Problem(sources, spec, axes, tuple(indexed), run, False)


_Form = tuple[list[Axis], list[Indexed], Shape]


def _slices(shape: Shape, indices: Shape, axis: int) -> _Form:
    axis, count = axis_of(axis, len(shape)), math.prod(indices)
    axes = [Axis(math.prod(shape[:axis]), shape[axis], 0), Axis(count, 0, 1)]
    return axes, [Indexed(shape[axis], 1)], (*shape[:axis], count, *shape[axis + 1 :])


def _elements(shape: Shape, indices: Shape, axis: int) -> _Form:
    axis, steps = axis_of(axis, len(shape)), dense_strides(shape)
    if len(indices) != len(shape) or any(n > shape[i] for i, n in enumerate(indices) if i != axis):
        raise ValueError(f"indices of shape {indices} do not fit in data of shape {shape}")
    row_steps = [step * (i != axis) for i, step in enumerate(steps)]
    axes = list(map(Axis, indices, row_steps, dense_strides(indices)))
    return axes, [Indexed(shape[axis], steps[axis])], indices


def _tuples(shape: Shape, indices: Shape, batch: int) -> _Form:
    if not 0 <= batch < len(indices) or indices[:batch] != shape[:batch]:
        raise ValueError(f"indices {indices} and data {shape} do not share {batch} batch axes")
    if (end := batch + indices[-1]) > len(shape):
        raise ValueError(f"data of shape {shape} has too few axes for tuples of {indices[-1]}")
    sizes, count = shape[batch:end], math.prod(indices[batch:-1])
    axes = [
        Axis(math.prod(shape[:batch]), math.prod(sizes), count * len(sizes)),
        Axis(count, 0, len(sizes)),
    ]
    return axes, list(map(Indexed, sizes, dense_strides(sizes))), (*indices[:-1], *shape[end:])


_FORMS = {"slices": _slices, "elements": _elements, "tuples": _tuples}


def _merged(axes: list[Axis]) -> tuple[Axis, ...]:
    """Drop axes of size 1, and join neighbours that step as one."""
    kept: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if kept and kept[-1][1:] == (axis.size * axis.row_step, axis.size * axis.index_step):
            axis = axis._replace(size=axis.size * kept.pop().size)
        kept.append(axis)
    return tuple(kept) or (Axis(1, 0, 0),)


class Sizes(NamedTuple):
    rank: Index
    depth: Index  # indices in a tuple
    rows: Index
    run: Index
    piece: Index  # A row is copied in `pieces` of so many elements.
    pieces: Index
    fill: Index
    locates: Index

    @classmethod
    def of(cls, p: Problem, piece: int) -> "Sizes":
        pieces = ceil_div(p.run, piece)
        return cls(len(p.axes), len(p.indexed), p.rows, p.run, piece, pieces, p.fill, p.locates)


class CpuArguments(NamedTuple):
    sizes: Sizes
    axes: Longs
    indexed: Longs
    block: int  # rows per task


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("char")]
    src: Annotated[Array, CType.pointer("const char")]
    indices: Annotated[Array, CType.pointer("const char")]
    sizes: Sizes
    itemsize: int
    index_size: int
    axes: Annotated[tuple[Axis, ...], Repeated(Axis, MAX_AXES)]
    indexed: Annotated[tuple[Indexed, ...], Repeated(Indexed, MAX_AXES)]


def _data_and_indices(src: Any) -> tuple[Array, Array]:
    """A problem that only locates has no data, so its indices stand in and are not read as such."""
    return unpacked(src)[0], unpacked(src)[-1]


class _Blocks(Indexing):
    def prepare(self, p: Problem, param: Any, device: Cpu) -> Launch:
        sizes, block = Sizes.of(p, ELEMENTS_PER_TASK), ceil_div(ELEMENTS_PER_TASK, p.run + 1)
        tables = (np.array(table, np.int64) for table in (p.axes, p.indexed))
        kernel = self.function("gather", p.result.dtype.itemsize, p.operands[-1].dtype.itemsize)
        tasks = ceil_div(p.rows, block) * sizes.pieces
        parallel = Parallel(
            kernel, CpuArguments(sizes, next(tables), next(tables), block), tasks,
            device.traits.threads,
        )  # fmt: skip
        return Launch(lambda src, dst, _: parallel.bind(dst, *_data_and_indices(src)))


class _Pieces(Indexing):
    def sources(self, p: Problem) -> tuple[Source]:
        if self.device == "cuda":
            return (self.source(),)
        word, index = (self.integer(x.dtype.itemsize) for x in (p.result, p.operands[-1]))
        return (self.source(WORD=word, INDEX=index),)

    def prepare(self, p: Problem, param: Any, device: Accelerator) -> Launch:
        itemsize, (source,) = p.result.dtype.itemsize, self.sources(p)
        sizes = Sizes.of(p, 256 if device.is_cpu else math.gcd(p.run, 16 // itemsize))
        arguments = Arguments(
            PER_CALL, PER_CALL, PER_CALL, sizes, itemsize, p.operands[-1].dtype.itemsize,
            p.axes, p.indexed,
        )  # fmt: skip
        bind = device.binder(
            source, p.rows * sizes.pieces, 8 if device.is_cpu else GROUP, arguments
        )
        return Launch(lambda src, dst, _: bind(dst, *_data_and_indices(src)))


OPERATOR = family.operator(
    Param,
    [_Blocks("gather", "cpu", "blocks"), *(_Pieces("gather", d, "pieces") for d in SUFFIXES)],
    [Input("src", ANY, variadic=True)],
    lambda param, order: (
        layouts.as_written if param.form == "tuples" or param.shape else layouts.along_axis
    )(param, order),
)
