"""These rules lower the ONNX operators that find or follow indices.

The last few lower the nodes that `segments.py` adds to a graph, which ONNX does not have.
"""

import functools
import math

import numpy as np

from opkernels import concat, reduce, transpose
from opkernels import slice as slicing
from opkernels._core.dtypes import INDICES, INT64
from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels._core.tensor import Shape, dense_strides
from opkernels._kernels.indexing import compact, gather, nms, sample, scatter, top_k
from opkernels.net.graph import Node
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.lowering.logic import cast
from opkernels.net.program import Tensor

FORMS = {
    "Gather": "slices",
    "GatherElements": "elements",
    "GatherND": "tuples",
    "ScatterElements": "elements",
    "ScatterND": "tuples",
}
_WORK_PER_INDEX = 64


def out_of_range(index: int, size: int) -> str:
    return f"index {index} is out of range for an axis of {size}"


def _addressing(node: Node) -> tuple[str, int]:
    form = FORMS[node.op]
    return form, node.attributes.get("batch_dims" if form == "tuples" else "axis", 0)


def _indexed_sizes(node: Node, data: Tensor, indices: Tensor) -> Shape:
    """Return the sizes of the axes that a node's indices move along."""
    form, axis = _addressing(node)
    if form == "tuples":
        return data.shape[axis : axis + indices.shape[-1]]
    return (data.shape[axis_of(axis, len(data.shape))],)


def _check_indices(context: LoweringContext) -> None:
    """Check constant indices. The others are checked as they come, through opkernels.Bounds."""
    data, indices = context.tensors[:2]
    if indices.dtype not in INDICES:
        raise TypeError(f"its indices must be int32 or int64, not {indices.dtype}")
    if indices.value is not None and indices.value.size:
        context.budget.spend_work(2 * indices.value.size)
        sizes = _indexed_sizes(context.node, data, indices)
        for part, size in enumerate(sizes):
            column = indices.value[..., part] if len(sizes) > 1 else indices.value
            for index in int(column.min()), int(column.max()):
                if not -size <= index < size:
                    raise ValueError(out_of_range(index, size))


@rule("Gather", data=2)
def _gather(context: LoweringContext) -> Tensor:
    _check_indices(context)
    x, indices = context.tensors
    axis = axis_of(context.attribute("axis", 0), len(x.shape))
    if part := _as_slice(indices, x.shape[axis]):
        y = context.apply(slicing.Param([slice(None)] * axis + [part]), x)
    else:
        y = context.apply(gather.Param("slices", axis), x, context.reshape(indices, [-1]))
    return context.reshape(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _as_slice(indices: Tensor, size: int) -> slice | None:
    """Return the slice that constant indices spell, if they are evenly spaced."""
    if indices.value is None or not 0 < indices.value.size <= size:
        return None
    places = indices.value.ravel().astype(np.int64) % size
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    if not step or np.any(np.diff(places) != step):
        return None
    end = int(places[-1]) + (1 if step > 0 else -1)
    return slice(int(places[0]), end if end >= 0 else None, step)


@rule("GatherElements", "GatherND", data=2)
def _gather_elements(context: LoweringContext) -> Tensor:
    param = gather.Param(*_addressing(context.node))
    y = context.apply(param, *context.tensors)
    _check_indices(context)
    return y


@rule("ScatterElements", "ScatterND", data=3)
def _scatter(context: LoweringContext) -> Tensor:
    """Work out the rows that the indices name, sort them, and apply the updates in that order."""
    (x, indices, updates), addressing = context.tensors, _addressing(context.node)
    inverse = gather.Param(*addressing)._problem(x.spec, indices.spec)
    if updates.shape != inverse.result.shape:
        raise ValueError(f"its updates must have shape {inverse.result.shape}, not {updates.shape}")
    param = scatter.Param(context.choice("reduction", *scatter.REDUCTIONS))
    _check_indices(context)
    if indices.value is not None and inverse.rows:
        context.budget.spend_work(_WORK_PER_INDEX * math.prod(indices.shape))
        context.budget.spend_bytes(2 * INT64.itemsize * inverse.rows)
        places = inverse.located(context.value(1))
        by_row = np.argsort(places, kind="stable")
        rows, order = (Tensor(a.shape, INT64, a) for a in (places[by_row], by_row))
    else:
        located = context.apply(gather.Param(*addressing, x.shape), indices)
        rows, order = _ranked(context, located, top_k.Param(largest=False))
    table = context.reshape(updates, (inverse.rows, inverse.run))
    if not table.spec.nbytes:
        return x
    if param.reduction == "mean" and x.dtype.kind in "iu" and x.dtype.itemsize < 8:
        wide, table = cast(context, x, INT64), cast(context, table, INT64)
        return cast(context, context.apply(param, wide, rows, order, table), x.dtype)
    return context.apply(param, x, rows, order, table)


def _ranked(context: LoweringContext, x: Tensor, param: top_k.Param) -> tuple[Tensor, Tensor]:
    indices = context.apply(param, x)
    return context.apply(gather.Param("elements", param.axis), x, indices), indices


@rule("TopK")
def _top_k(context: LoweringContext) -> tuple[Tensor, Tensor]:
    if np.size(k := context.value(1)) != 1:
        raise ValueError(f"its k must be one number, not {np.size(k)}")
    axis, largest = context.attribute("axis", -1), bool(context.attribute("largest", 1))
    return _ranked(context, context.x, top_k.Param(int(k.item()), axis, largest))


@rule("ArgMax", "ArgMin")
def _argmax(context: LoweringContext) -> Tensor:
    shape = context.x.shape
    axis = axis_of(context.attribute("axis", 0), len(shape))
    scan = "last" if context.attribute("select_last_index") else "first"
    y = context.apply(top_k.Param(1, axis, context.node.op == "ArgMax", scan), context.x)
    keeps = context.attribute("keepdims", 1)
    return y if keeps else context.reshape(y, (*shape[:axis], *shape[axis + 1 :]))


@rule("GridSample", data=2)
def _grid_sample(context: LoweringContext) -> Tensor:
    (x, grid), mode = context.tensors, context.choice("mode", "bilinear", "nearest", "bicubic")
    if len(x.shape) != 4:
        raise ModelError(f"it supports only 2-D maps, not {len(x.shape) - 2}-D")
    padding, aligned = (
        context.attribute("padding_mode", "zeros"),
        context.attribute("align_corners"),
    )
    param = sample.Param(mode.removeprefix("bi"), padding, bool(aligned))
    y = context.apply(param, context.apply(transpose.Param(TO_NHWC), x), grid)
    return context.apply(transpose.Param(TO_NCHW), y)


@rule("opkernels.NonZero")
def _non_zero(context: LoweringContext) -> Tensor:
    """Return a counted list of flat positions."""
    return context.apply(compact.Param(), context.x)


@rule("opkernels.NonMaxSuppression", data=2)
def _non_max_suppression(context: LoweringContext) -> Tensor:
    """Return a counted list of flat positions in the scores."""
    boxes, scores = context.tensors[:2]
    (most,), (overlap,), (least,) = (
        context.numbers(*each) for each in ((2, [0]), (3, [0]), (4, [None]))
    )
    if not 0 <= overlap <= 1:
        raise ValueError(f"its iou_threshold must be from 0 to 1, not {overlap}")
    if not scores.dtype.is_float:
        raise TypeError(f"its scores must be floats, not {scores.dtype}")
    form = "centred" if context.choice("center_point_box", 0, 1) else "corners"
    order = context.apply(top_k.Param(above=least), scores)
    kept = context.apply(nms.Param(overlap, max(int(most), 0), form), boxes, order)
    return context.apply(compact.Param(values=True), kept)


@rule("opkernels.Unravel")
def _unravel(context: LoweringContext) -> Tensor:
    """Turn flat positions in an array of a given shape into coordinates, which lie along `axis`."""
    shape, axis = tuple(context.numbers(1, [1])), context.attribute("axis")
    along, across = ([-1, 1], [1, -1]) if axis else ([1, -1], [-1, 1])
    y = context.reshape(context.x, along)
    if len(shape) > 1:
        for function, by in ("divide", dense_strides(shape)), ("fmod", shape):
            y = context.ufunc(function, y, y.constant_like(np.array(by, np.int64).reshape(across)))
    return y


@rule("opkernels.Bounds", data=None)
def _bounds(context: LoweringContext) -> Tensor:
    """Summarise the indices of `nodes`, given each one's data and indices.

    The result has a column for each indexed axis. Its four rows are the least index, the greatest,
    the axis's size and the node's number.
    """

    @functools.cache
    def extreme(kind: str, indices: Tensor, depth: int) -> Tensor:
        tuples = context.reshape(indices, (-1, depth))
        return cast(context, context.apply(reduce.Param(kind, 0), tuples), INT64)

    tensors, used, facts = context.tensors, [], []
    for number, node in enumerate(context.attribute("nodes")):
        data, indices = tensors[2 * number : 2 * number + 2]
        if indices.value is None and indices.spec.nbytes:
            sizes = _indexed_sizes(node, data, indices)
            used.append((indices, len(sizes)))
            facts += [(size, number) for size in sizes]
    known = Tensor((2, len(facts)), INT64, np.array(facts, np.int64).reshape(-1, 2).T)
    if not used:
        return context.reshape(known, (4, 0))
    parts = [extreme(kind, *each) for kind in ("min", "max") for each in used]
    flat = [context.reshape(part, [-1]) for part in (*parts, known)]
    return context.reshape(context.apply(concat.Param(0), *flat), (4, -1))
