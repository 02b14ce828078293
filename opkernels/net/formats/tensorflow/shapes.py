"""These rules translate the TensorFlow operators that rearrange a tensor or compute a shape."""

import itertools
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels.net.formats.sketch import END, Sketch
from opkernels.net.formats.tensorflow.layers import RULES, on_images
from opkernels.net.formats.tensorflow.messages import DTYPES
from opkernels.net.limits import MAX_AXES, check_limit

RULES.plain(Shape="Shape", Reshape="Reshape", FloorMod="Mod")
RULES["IdentityN"] = lambda s, _: s.inputs


@RULES.of("Squeeze")
def _squeeze(s: Sketch, given: Any) -> str:
    axes = given.get("squeeze_dims") or given.get("axis")
    return s.add("Squeeze", s.x, *[list(axes)] if axes else [])


@RULES.of("ExpandDims")
def _expand_dims(s: Sketch, _: Any) -> str:
    return s.add("Unsqueeze", s.x, _constant_ints(s, 1))


@RULES.of("Transpose")
def _transpose(s: Sketch, _: Any) -> str:
    return s.add("Transpose", s.x, perm=tuple(_constant_ints(s, 1)))


@RULES.of("Concat", "ConcatV2")
def _concat(s: Sketch, _: Any) -> str:
    parts, at = (s.inputs[1:], 0) if s.layer.op == "Concat" else (s.inputs[:-1], -1)
    (axis,) = _constant_ints(s, at)
    return s.add("Concat", *parts, axis=axis)


@RULES.of("Pack")
def _pack(s: Sketch, given: Any) -> str:
    axis = given.get("axis", 0)
    return s.add("Concat", *(s.add("Unsqueeze", x, [axis]) for x in s.inputs), axis=axis)


@RULES.of("Unpack")
def _unpack(s: Sketch, given: Any) -> list[str]:
    return [s.add("Gather", s.x, i, axis=given.get("axis", 0)) for i in range(given["num"])]


@RULES.of("GatherV2")
def _gather(s: Sketch, given: Any) -> str:
    (x, indices, _), (axis,) = s.inputs, _constant_ints(s, 2)
    if given.get("batch_dims"):
        raise ModelError("its batch_dims must be 0")
    return s.add("Gather", x, indices, axis=axis)


@RULES.of("Tile")
def _tile(s: Sketch, _: Any) -> str:
    y = s.x
    for axis, copies in enumerate(_constant_ints(s, 1)):
        y = s.tile(y, axis, copies)
    return y


@RULES.of("Fill")
def _fill(s: Sketch, _: Any) -> str:
    return s.constant(np.full(s.reserve(_constant_ints(s, 0)), s.value(s.inputs[1])))


@RULES.of("FloorDiv")
def _floor_div(s: Sketch, given: Any) -> str:
    """Floor the rounded quotient of floats. Integer division truncates, so it is made exact."""
    x, divisor = s.inputs
    if "float" in DTYPES.get(given.get("T"), ""):
        return s.add("Floor", s.add("Div", x, divisor))
    return s.add("Div", s.add("Sub", x, s.add("Mod", x, divisor)), divisor)


@RULES.of("Split")
def _split(s: Sketch, given: Any) -> list[str]:
    (axis,) = _constant_ints(s, 0)
    return s.split(s.inputs[1], axis, given["num_split"])


@RULES.of("SplitV")
def _split_v(s: Sketch, _: Any) -> list[str]:
    """Split by a list of sizes. The parts after a size of -1 are indexed from the end."""
    sizes, (axis,) = _constant_ints(s, 1), _constant_ints(s, 2)
    if len(sizes) != len(s.layer.outputs):
        raise ModelError(f"it has {len(sizes)} sizes for {len(s.layer.outputs)} parts")
    cuts = [*itertools.accumulate(itertools.takewhile((-1).__ne__, sizes), initial=0)]
    if -1 in sizes:
        cuts += [-sum(sizes[i + 1 :]) or END for i in range(sizes.index(-1), len(sizes))]
    return [s.slice(s.x, axis, *bounds) for bounds in itertools.pairwise(cuts)]


@RULES.of("Slice")
def _slice(s: Sketch, _: Any) -> str:
    x, starts, sizes = s.inputs
    whole = s.add("Mul", s.add("Min", sizes, 0), -(2**40))  # A size of -1 means "to the end".
    return s.add("Slice", x, starts, s.add("Add", s.add("Add", starts, sizes), whole))


@RULES.of("StridedSlice")
def _strided_slice(s: Sketch, given: Any) -> str:
    """Translate a StridedSlice without the rank, by counting axes after "..." from the end."""
    begins, ends, steps = (_constant_ints(s, i) for i in (1, 2, 3))
    places = range(check_limit("its indices number", len(begins), 2 * MAX_AXES))
    free_begin, free_end, ellipsis, new, shrunk = (
        {i for i in places if given.get(f"{name}_mask", 0) >> i & 1}
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )

    new, shrunk = new - ellipsis, shrunk - new - ellipsis

    def axis(i: int, absent: set[int]) -> int:
        present = [j for j in places if j not in absent and j not in ellipsis]
        return present.index(i) - len(present) * any(j < i for j in ellipsis)

    x, cuts = s.x, []
    for i, begin, end, step in zip(places, begins, ends, steps, strict=True):
        first, last = (0, END) if step > 0 else (-1, -END)
        if i in shrunk:
            cuts.append((begin, begin + 1 or END, axis(i, new), 1))
        elif i not in new | ellipsis:
            start, stop = first if i in free_begin else begin, last if i in free_end else end
            if step < 0 and start < -1:  # ONNX would move a start before the axis on to it.
                x = s.add("Slice", x, [-1], [-END], [axis(i, new)], [-1])
                start, stop, step = ~start, ~stop, -step
            cuts.append((start, stop, axis(i, new), step))
    y = s.add("Slice", x, *np.transpose(cuts)) if cuts else x
    y = s.add("Squeeze", y, [axis(i, new) for i in shrunk]) if shrunk else y
    return s.add("Unsqueeze", y, [axis(i, shrunk) for i in new]) if new else y


@RULES.of("Pad", "PadV2", "MirrorPad")
def _pad(s: Sketch, given: Any) -> str:
    if s.layer.op != "MirrorPad" and not s.is_constant(s.inputs[1]):
        return s.pad(s.x, _onnx_pads(s, s.inputs[1]), "constant", *s.inputs[2:])
    widths = s.value(s.inputs[1])
    if s.layer.op != "MirrorPad":
        return s.pad(s.x, widths, "constant", *s.inputs[2:])
    if given["mode"] != "REFLECT" and widths.max() > 1:
        raise ModelError("a SYMMETRIC border may be only one pixel wide")
    return s.pad(s.x, widths, "reflect" if given["mode"] == "REFLECT" else "edge")


@on_images("DepthToSpace", "SpaceToDepth")
def _blocks(s: Sketch, given: Any, x: str) -> str:
    return s.add(s.layer.op, x, blocksize=given["block_size"])


@RULES.of("SpaceToBatchND", "BatchToSpaceND")
def _batch_blocks(s: Sketch, _: Any) -> str:
    """Translate the operators that TensorFlow wraps round a dilated convolution.

    They are SpaceToDepth and DepthToSpace with the batch axis in place of the channels.
    """
    block, *others = _constant_ints(s, 1)
    if others != [block]:
        raise ModelError(f"its blocks must be square, not {[block, *others]}")
    widths = _onnx_pads(s, s.add("Concat", [[0, 0]], s.inputs[2], [[0, 0]], axis=0))
    to_batch = s.layer.op == "SpaceToBatchND"
    y = s.add("Transpose", s.pad(s.x, widths) if to_batch else s.x, perm=(3, 0, 1, 2))
    y = s.add("SpaceToDepth" if to_batch else "DepthToSpace", y, blocksize=block)
    y = s.add("Transpose", y, perm=(1, 2, 3, 0))
    return y if to_batch else s.pad(y, s.add("Neg", widths))


def _onnx_pads(s: Sketch, widths: str) -> str:
    """Flatten (before, after) pairs into ONNX's order, as nodes: they may depend on a shape."""
    return s.add("Reshape", s.add("Transpose", widths, perm=(1, 0)), [-1])


def _constant_ints(s: Sketch, i: int) -> list[int]:
    if (values := s.value(s.inputs[i])).dtype.kind != "i":
        raise ModelError(f"its input {s.inputs[i]} must hold integers")
    return list(values.ravel().tolist())
