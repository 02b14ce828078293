"""These rules translate the TFLite operators that rearrange a tensor or compute a shape."""

from typing import Any

from opkernels._core.errors import ModelError
from opkernels.net.formats.sketch import END, Sketch
from opkernels.net.formats.tflite.operands import as_tensorflow, borrowed, operator, plain, shape_of

plain("w", SHAPE="Shape")
plain("xxx", RANGE="Range")
plain("xi", GATHER_ND="GatherND", BROADCAST_TO="Expand")
borrowed("x", SQUEEZE="Squeeze", DEPTH_TO_SPACE="DepthToSpace", SPACE_TO_DEPTH="SpaceToDepth")
borrowed("x*", PACK="Pack")
borrowed("xi", EXPAND_DIMS="ExpandDims", TILE="Tile")
borrowed(
    "xii", SLICE="Slice", SPLIT_V="SplitV", SPACE_TO_BATCH_ND="SpaceToBatchND",
    BATCH_TO_SPACE_ND="BatchToSpaceND",
)  # fmt: skip


@operator("RESHAPE", inputs="x?i")
def _reshape(s: Sketch, given: Any) -> str:
    """Reshape to the second input if that is a vector, and otherwise as the options say."""
    if len(s.inputs) == 2 and len(shape_of(s, given["inputs"][1])) == 1:
        return s.add("Reshape", *s.inputs, allowzero=1)
    sizes = given["new_shape"] or given["outputs"][0].shape
    if sizes in ([0], ()):  # Old files write a scalar's shape as [0].
        return s.add("Squeeze", s.add("Reshape", s.x, [1]))
    return s.add("Reshape", s.x, sizes, allowzero=1)


@operator("TRANSPOSE", inputs="xi")
def _transpose(s: Sketch, _: Any) -> str:
    axes = s.value(s.inputs[1]).ravel().tolist()
    return s.add("Transpose", s.x, perm=tuple(n + len(axes) * (n < 0) for n in axes))


@operator("CONCATENATION", inputs="x*")
def _concat(s: Sketch, given: Any) -> str:
    return s.add("Concat", *s.inputs, axis=given["axis"])


@operator("SPLIT", inputs="ix")
@operator("UNPACK")
def _split(s: Sketch, given: Any) -> Any:
    """Split or unpack. The count of parts is checked first, since each one takes time to make."""
    parts = given["num_split" if s.layer.op == "SPLIT" else "num"]
    if parts != len(s.layer.outputs):
        raise ModelError(f"it has {parts:,} parts for {len(s.layer.outputs)} outputs")
    return as_tensorflow(s, s.layer.op.title(), given)


@operator("GATHER", inputs="xi")
def _gather(s: Sketch, given: Any) -> str:
    return str(as_tensorflow(s, "GatherV2", given, *s.inputs, s.constant(given["axis"])))


@operator("STRIDED_SLICE", inputs="xiii")
def _strided_slice(s: Sketch, given: Any) -> str:
    if given["offset"]:
        raise ModelError("its ends are offsets from its beginnings, which is not supported")
    return str(as_tensorflow(s, "StridedSlice", given))


@operator("REVERSE_V2", inputs="xi")
def _reverse(s: Sketch, _: Any) -> str:
    count = (axes := s.value(s.inputs[1]).ravel()).size
    return s.add("Slice", s.x, [-1] * count, [-END] * count, axes, [-1] * count) if count else s.x


@operator("PAD", "PADV2", inputs="xi?x")
def _pad(s: Sketch, given: Any) -> str:
    zero = s.constant(0.0 if given["inputs"][0].is_real else 0)
    return str(as_tensorflow(s, "PadV2", given, *(*s.inputs, zero)[:3]))


@operator("MIRROR_PAD", inputs="xi")
def _mirror_pad(s: Sketch, given: Any) -> str:
    if given["mode"] not in ("REFLECT", "SYMMETRIC"):
        raise ModelError(f"its mode must be REFLECT or SYMMETRIC, not {given['mode']}")
    return str(as_tensorflow(s, "MirrorPad", given))


@operator("FILL", inputs="ix")
def _fill(s: Sketch, _: Any) -> str:
    return s.add("Expand", *reversed(s.inputs))
