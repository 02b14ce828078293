"""These rules translate the Caffe layers that rearrange a blob."""

import itertools
from typing import Any

from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of
from opkernels.net.formats.caffe.layers import RULES, rule
from opkernels.net.formats.sketch import END, Sketch


@RULES.of("Split")
def _split(s: Sketch, _: Any) -> list[str]:
    return [s.x] * len(s.layer.outputs)


@rule("concat", "Concat")
def _concat(s: Sketch, p: Any) -> str:
    axis = p.concat_dim if p.HasField("concat_dim") else p.axis
    return s.add("Concat", s.x, *s.inputs[1:], axis=axis)


@rule("tile", "Tile")
def _tile(s: Sketch, p: Any) -> str:
    return s.tile(s.x, p.axis, p.tiles)


@rule("slice", "Slice")
def _slice(s: Sketch, p: Any) -> list[str]:
    axis, parts, shape = axis_of(slice_axis(p), s.rank(s.x)), len(s.layer.outputs), s.shape(s.x)
    if not p.slice_point:
        return s.split(s.x, axis, parts)
    points = [0, *p.slice_point, shape[axis] if shape else END]
    if points != sorted(set(points)):
        raise ModelError(
            f"its slice points {list(p.slice_point)} must increase and lie within its input"
        )
    return [s.slice(s.x, axis, *bounds) for bounds in itertools.pairwise([*points[:-1], END])]


def slice_axis(p: Any) -> int:
    return int(p.slice_dim if p.HasField("slice_dim") else p.axis)


@rule("crop", "Crop")
def _crop(s: Sketch, p: Any) -> str:
    (x, like), rank = s.inputs, s.rank(s.x)
    axes = list(range(first := axis_of(p.axis, rank), rank))
    starts = list(p.offset) if len(p.offset) > 1 else [*p.offset, 0][:1] * len(axes)
    y = s.add("Slice", x, starts, s.add("Add", s.add("Shape", like, start=first), starts), axes)
    if (got := s.shape(y)) and (wanted := s.shape(like)) and got[first:] != wanted[first:]:
        raise ModelError(f"it cannot cut {wanted[first:]} from {s.shape(x)} at {starts}")
    return y


@rule("flatten", "Flatten")
def _flatten(s: Sketch, p: Any) -> str:
    rank = s.rank(s.x)
    return _reshaped(s, axis_of(p.axis, rank), axis_of(p.end_axis, rank) + 1, [-1])


@rule("reshape", "Reshape")
def _reshape(s: Sketch, p: Any) -> str:
    rank = s.rank(s.x)
    start = axis_of(p.axis, rank + 1)
    return _reshaped(s, start, rank if p.num_axes < 0 else start + p.num_axes, list(p.shape.dim))


@rule("permute", "Permute")
def _permute(s: Sketch, p: Any) -> str:
    rest = (axis for axis in range(s.rank(s.x)) if axis not in p.order)
    return s.add("Transpose", s.x, perm=(*p.order, *rest))


@rule("shuffle_channel", "ShuffleChannel")
def _shuffle_channel(s: Sketch, p: Any) -> str:
    y = s.add("Transpose", _reshaped(s, 1, 2, [p.group, -1]), perm=(0, 2, 1, 3, 4))
    return s.add("Reshape", y, s.add("Shape", s.x))


def _reshaped(s: Sketch, start: int, end: int, sizes: list[int]) -> str:
    """Reshape the layer's input, with `sizes` in place of the axes from `start` up to `end`."""
    rank, sizes = s.rank(s.x), [0] * start + sizes
    if not start <= end <= rank or min(sizes, default=0) < -1:
        raise ModelError(
            f"it cannot give axes {start} to {end} of {rank} the sizes {sizes[start:]}"
        )
    if end == rank:
        return s.add("Reshape", s.x, sizes)
    return s.add("Reshape", s.x, s.add("Concat", sizes, s.add("Shape", s.x, start=end), axis=0))
