"""These rules translate the Torch7 modules that rearrange a tensor. Dimensions count from 1."""

import functools
from typing import Any

import numpy as np

from opkernels._core.integers import axis_of
from opkernels.net.formats.sketch import END, Sketch
from opkernels.net.formats.torch7.layers import RULES
from opkernels.net.limits import MAX_AXES

_BORDERS = {"Zero": "constant", "Reflection": "reflect", "Replication": "edge"}


@RULES.of("Concat", "JoinTable")
def _concat(s: Sketch, m: Any) -> str:
    return s.add("Concat", *s.inputs, axis=_axis(s, m["dimension"], m.get("nInputDims")))


@RULES.of("DepthConcat")
def _depth_concat(s: Sketch, m: Any) -> str:
    """Concatenate the inputs, after centring the smaller ones in zero padding."""
    axis, shapes = _axis(s, m["dimension"]), [s.add("Shape", x) for x in s.inputs]
    largest, parts = functools.reduce(functools.partial(s.add, "Max"), shapes), []
    others = [int(i != axis) for i in range(s.rank(s.x))]
    for x, shape in zip(s.inputs, shapes, strict=True):
        shortfall = s.add("Mul", s.add("Sub", largest, shape), others)
        before = s.add("Div", shortfall, 2)
        parts.append(s.pad(x, s.add("Concat", before, s.add("Sub", shortfall, before), axis=0)))
    return s.add("Concat", *parts, axis=axis)


@RULES.of("View", "Reshape")
def _view(s: Sketch, m: Any) -> str:
    """Reshape to the module's sizes, which describe one sample unless they include the batch."""
    sizes = [int(size) for size in m["size"][: MAX_AXES + 1]]
    batch_unaware = s.layer.op == "View" and "numInputDims" not in m
    if m.get("batchMode") is False or (
        batch_unaware and -1 in sizes and sizes[1:] and sizes[0] != 1
    ):
        return s.add("Reshape", s.x, sizes)
    if batch_unaware and sizes[0] == 1 and (len(sizes) == 2 or -1 in sizes):
        # The leading 1 is a hard-coded batch size.
        del sizes[0]
    return s.add("Reshape", s.x, [0 if -1 in sizes else -1, *sizes])


@RULES.of("Transpose")
def _transpose(s: Sketch, m: Any) -> str:
    axes = list(range(s.rank(s.x)))
    for swap in m["permutations"].items():
        i, j = (_axis(s, dimension, m.get("numInputDims")) for dimension in swap.items())
        axes[i], axes[j] = axes[j], axes[i]
    return s.add("Transpose", s.x, perm=tuple(axes))


@RULES.of("Narrow")
def _narrow(s: Sketch, m: Any) -> str:
    start, length = int(m["index"]) - (m["index"] > 0), int(m["length"])
    end = length + 1 if length < 0 else start + length
    return s.slice(s.x, _axis(s, m["dimension"]), start, end or END)


@RULES.of("Padding")
def _padding(s: Sketch, m: Any) -> str:
    """Insert abs(`pad`) values along one axis.

    They go before item number `index`, or if `pad` is positive, after that item from the end.
    """
    axis, count = _axis(s, m["dim"], m.get("nInputDim")), int(m["pad"])
    widths, inset = np.zeros((s.rank(s.x), 2), int), int(m.get("index", 1)) - 1
    widths[axis, int(count > 0)], value = abs(count), float(m.get("value", 0))
    if not inset:
        return s.pad(s.x, widths, value=value)
    cut = -inset if count > 0 else inset
    parts = [s.slice(s.x, axis, 0, cut), s.slice(s.x, axis, cut, END)]
    parts[count <= 0] = s.pad(parts[count <= 0], widths, value=value)
    return s.add("Concat", *parts, axis=axis)


@RULES.of(*(f"Spatial{kind}Padding" for kind in _BORDERS))
def _border(s: Sketch, m: Any) -> str:
    widths = [0, 0, 0, 0, *(int(m[f"pad_{side}"]) for side in "tblr")]
    return s.pad(s.x, widths, _BORDERS[s.layer.op.removeprefix("Spatial").removesuffix("Padding")])


@RULES.of("ShaveImage")
def _shave(s: Sketch, m: Any) -> str:
    return s.pad(s.x, [0] * 4 + [-int(m["size"])] * 4)


@RULES.of("PixelShuffle")
def _pixel_shuffle(s: Sketch, m: Any) -> str:
    return s.add("DepthToSpace", s.x, blocksize=int(m["upscaleFactor"]), mode="CRD")


@RULES.of("SpatialUpSamplingNearest", "SpatialUpSamplingBilinear")
def _upsampling(s: Sketch, m: Any) -> str:
    size: Any = [m["scale_factor"]] * 2 if "scale_factor" in m else None
    size = size or s.constant([int(m["oheight"]), int(m["owidth"])])
    if s.layer.op.endswith("Nearest"):
        return s.resize(s.x, size, "nearest", "asymmetric")
    return s.resize(s.x, size, "linear", "align_corners")


def _axis(s: Sketch, dimension: Any, sample_rank: Any = None) -> int:
    """Convert a Torch7 dimension to an axis. With `sample_rank`, dimensions skip the batch axis."""
    rank = s.rank(s.x)
    return axis_of(int(dimension) - (dimension > 0 and sample_rank in (None, rank)), rank)
