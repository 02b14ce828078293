"""These rules translate the TFLite operators that have weights or windows.

As in TensorFlow's reader, an operator on images is wrapped in two transposes, which the passes
remove.
"""

import struct
from collections.abc import Sequence
from typing import Any

from opkernels._core.errors import ModelError
from opkernels._core.integers import ceil_div
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels._core.tensor import Shape
from opkernels.net.formats.sketch import Sketch
from opkernels.net.formats.tflite.operands import (
    RULES,
    as_tensorflow,
    bias_of,
    borrowed,
    operator,
    shape_of,
    value_of,
    weights_of,
)
from opkernels.net.formats.tflite.tensors import Tensor

borrowed("x", LOCAL_RESPONSE_NORMALIZATION="LRN")


@RULES.of("constant")
def _constant(s: Sketch, given: Any) -> str:
    return s.constant(given["tensor"].array(), exact=True)


@operator("CONV_2D", "DEPTHWISE_CONV_2D", inputs="xw?w")
def _conv(s: Sketch, given: Any) -> str:
    source, filters, *biases = given["inputs"]
    order = (0, 3, 1, 2) if s.layer.op == "CONV_2D" else (3, 0, 1, 2)
    weights = weights_of(s, filters, order)
    outputs, depth, *taps = s.value(filters.name).transpose(order).shape
    x = s.add("Transpose", s.x, perm=TO_NCHW)
    channels = shape_of(s, source)[-1]
    groups, rest = divmod(channels, depth)
    if rest or not groups or outputs % groups or (s.layer.op != "CONV_2D" and depth != 1):
        raise ModelError(f"its weights of shape {filters.shape} do not fit {channels} channels")
    bias = [bias_of(s, source, filters, tensor, outputs) for tensor in biases]
    y = s.add("Conv", x, weights, *bias, group=groups, **_window(given, taps))
    return s.add("Transpose", y, perm=TO_NHWC)


@operator("TRANSPOSE_CONV", inputs="iwx?w")
def _conv_transpose(s: Sketch, given: Any) -> str:
    _, filters, source, *biases = given["inputs"]
    return _transposed(s, given, s.inputs[2], s.inputs[0], source, filters, *biases)


@operator("custom operator Convolution2DTransposeBias", inputs="xww")
def _mediapipe_conv_transpose(s: Sketch, given: Any) -> str:
    """Translate the one custom operator of MediaPipe's segmenters. Its options are a C struct."""
    if len(options := given["custom_options"]) < 12:
        raise ModelError("it has no padding and strides")
    padding, width, height = struct.unpack_from("<3i", options)
    names = {1: "SAME", 2: "VALID"}
    window = {"padding": names.get(padding, padding), "stride_w": width, "stride_h": height}
    return _transposed(s, window, s.x, s.constant(given["outputs"][0].shape), *given["inputs"])


def _transposed(
    s: Sketch, given: Any, x: str, shape: str, source: Tensor, filters: Tensor, *biases: Tensor
) -> str:
    """Add a transposed convolution whose result has the NHWC shape in the tensor `shape`."""
    weights = weights_of(s, filters, (3, 0, 1, 2), outputs=1)
    outputs, *taps, _ = s.value(filters.name).shape
    bias = [bias_of(s, source, filters, tensor, outputs) for tensor in biases]
    strides, is_same = _window(given, taps)["strides"], given["padding"] == "SAME"
    x = s.add("Transpose", x, perm=TO_NCHW)
    if s.is_constant(shape):
        settings = _crops(s.value(shape).tolist(), s.shape(x), taps, strides, is_same)
        y = s.add("ConvTranspose", x, weights, *bias, strides=strides, **settings)
        return s.add("Transpose", y, perm=TO_NHWC)
    y = s.add("ConvTranspose", x, weights, strides=strides)
    extra = s.add("Sub", s.add("Gather", shape, [1, 2]), s.add("Shape", y, start=2))
    before = s.add("Div", s.add("Min", extra, 0), 2) if is_same else s.constant([0, 0])
    widths = s.add("Concat", [0, 0], before, [0, 0], s.add("Sub", extra, before), axis=0)
    y = s.add("Transpose", s.pad(y, widths), perm=TO_NHWC)
    return s.add("Add", y, *bias) if bias else y


def _crops(
    shape: list[int], source: Any, taps: Sequence[int], strides: Sequence[int], is_same: bool
) -> dict[str, Any]:
    """Return the attributes that give a transposed convolution's result the NHWC `shape`."""
    if len(shape) != 4:
        raise ModelError(f"its result cannot have shape {shape}")
    sizes, excess = [], []
    for size, span, stride in zip(shape[1:3], taps, strides, strict=True):
        sizes.append(ceil_div(size if is_same else size - span + 1, stride))
        excess.append((sizes[-1] - 1) * stride + span - size)
    if source and list(source[2:]) != sizes:
        raise ModelError(f"its result of shape {shape} needs an input of {sizes}, not {source[2:]}")
    cuts = [max(n, 0) for n in excess]
    return {
        "pads": (*(n // 2 for n in cuts), *(n - n // 2 for n in cuts)),
        "output_padding": tuple(max(-n, 0) for n in excess),
    }


@operator("FULLY_CONNECTED", inputs="xw?w")
def _dense(s: Sketch, given: Any) -> str:
    source, matrix, *biases = given["inputs"]
    if given["is_shuffled"] or given["scheme"]:
        raise ModelError("its weights are shuffled, or have a quantisation scheme of their own")
    if len(shape := shape_of(s, matrix)) != 2:
        raise ModelError(f"its weights have shape {shape}")
    (outputs, depth), order = shape, (1, 0) if given["keep_dims"] else (0, 1)
    weights = _matrices(s, matrix, order, order.index(0))
    bias = [bias_of(s, source, matrix, tensor, outputs) for tensor in biases]
    if given["keep_dims"]:
        y = s.add("MatMul", s.x, weights)
        return s.add("Add", y, *bias) if bias else y
    x = s.x if shape_of(s, source)[1:] == (depth,) else s.add("Reshape", s.x, [-1, depth])
    return s.add("Gemm", x, weights, *bias, transB=1)


@operator("BATCH_MATMUL", inputs="xw")
def _mat_mul(s: Sketch, given: Any) -> str:
    a, b = given["inputs"]
    x = s.add("Transpose", s.x, perm=_order(s, a, True)) if given["transpose_a"] else s.x
    order = _order(s, b, given["transpose_b"])
    return s.add("MatMul", x, _matrices(s, b, order, len(order) - 1))


def _matrices(s: Sketch, tensor: Tensor, order: Shape, outputs: int) -> str:
    """Return the right operand of a product as `weights_of` does, even if it is no constant."""
    if s.is_constant(tensor.name):
        return weights_of(s, tensor, order, outputs)
    x = value_of(s, tensor)
    return x if order[-1] > order[-2] else s.add("Transpose", x, perm=order)


def _order(s: Sketch, tensor: Tensor, transposed: bool) -> Shape:
    """Return the axes of a batch of matrices, with the last two swapped if it is `transposed`."""
    if (rank := len(shape := shape_of(s, tensor))) < 2:
        raise ModelError(f"its input {tensor.name} must be a matrix, not of shape {shape}")
    return (*range(rank - 2), rank - 1, rank - 2) if transposed else tuple(range(rank))


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(s: Sketch, given: Any) -> str:
    x, is_norm = s.add("Transpose", s.x, perm=TO_NCHW), s.layer.op == "L2_POOL_2D"
    op = "MaxPool" if s.layer.op == "MAX_POOL_2D" else "AveragePool"
    window = _window(given, (given["height"], given["width"]))
    y = s.add(op, s.add("Mul", x, x) if is_norm else x, **window)
    return s.add("Transpose", s.add("Sqrt", y) if is_norm else y, perm=TO_NHWC)


@operator("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", inputs="xi")
def _resize(s: Sketch, given: Any) -> str:
    if given["align_corners"] and given["half_pixel_centers"]:
        raise ModelError("it cannot have both align_corners and half_pixel_centers")
    if not given["inputs"][0].is_real:
        raise ModelError(f"it takes floats or quantised values, not {given['inputs'][0].dtype}")
    op = "ResizeBilinear" if s.layer.op == "RESIZE_BILINEAR" else "ResizeNearestNeighbor"
    return str(as_tensorflow(s, op, given))


def _window(given: Any, taps: Sequence[int]) -> dict[str, Any]:
    strides = given["stride_h"], given["stride_w"]
    dilations = given.get("dilation_h", 1), given.get("dilation_w", 1)
    if min(*taps, *strides, *dilations) < 1:
        raise ModelError(
            f"its window {(*taps,)}, strides {strides} and dilations {dilations} must be positive"
        )
    if given["padding"] not in ("SAME", "VALID"):
        raise ModelError(f"its padding must be SAME or VALID, not {given['padding']}")
    settings: dict[str, Any] = {"kernel_shape": tuple(taps), "strides": strides}
    settings |= {"dilations": dilations} if dilations != (1, 1) else {}
    spans = [(n - 1) * dilation for n, dilation in zip(taps, dilations, strict=True)]
    if given["padding"] == "VALID" or not any(spans):
        return settings
    if strides != (1, 1):
        return settings | {"auto_pad": "SAME_UPPER"}
    # This padding does not depend on the input's size, and more runtimes accept explicit pads.
    return settings | {"pads": (*(n // 2 for n in spans), *(n - n // 2 for n in spans))}
