"""These rules translate the TensorFlow operators that compute.

ONNX's image operators take NCHW, so an operator on NHWC is wrapped in two transposes. The graph
passes remove those transposes when the model is compiled.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels.net.formats.sketch import Rules, Sketch
from opkernels.net.formats.tensorflow.messages import array, dtype_of

PASS_THROUGH = ("Identity", "StopGradient", "Snapshot", "CheckNumerics", "PlaceholderWithDefault")
_REDUCTIONS = {"Mean": "ReduceMean", "Max": "ReduceMax", "Sum": "ReduceSum", "Prod": "ReduceProd"}
_FLOAT, _INT64 = 1, 7  # ONNX's TensorProto type codes

RULES = Rules()
RULES.of(*PASS_THROUGH)(RULES["Identity"])
RULES.plain(
    Add="Add", AddV2="Add", AddN="Sum", Sub="Sub", Mul="Mul", RealDiv="Div", Div="Div", Pow="Pow",
    Maximum="Max", Minimum="Min", Neg="Neg", Abs="Abs", Exp="Exp", Log="Log", Sqrt="Sqrt",
    Reciprocal="Reciprocal", Relu="Relu", Elu="Elu", Softplus="Softplus", Sigmoid="Sigmoid",
    Tanh="Tanh", Softmax="Softmax", LogSoftmax="LogSoftmax",
)  # fmt: skip


def on_images(*kinds: str, image: int = 0) -> Callable[[Any], Any]:
    """Return a decorator that registers an NCHW rule, with transposes round it for NHWC nodes.

    `image` is the index of the input that holds the image.
    """

    def register(translate: Callable[[Sketch, Any, str], str]) -> Any:
        def apply(s: Sketch, given: Any) -> str:
            if _layout(given) == "NCHW":
                return translate(s, given, s.inputs[image])
            x = s.add("Transpose", s.inputs[image], perm=TO_NCHW)
            return s.add("Transpose", translate(s, given, x), perm=TO_NHWC)

        return RULES.of(*kinds)(apply)

    return register


@RULES.of("Const")
def _const(s: Sketch, given: Any) -> str:
    return s.constant(array(given["value"], s))


@on_images("Conv2D", "DepthwiseConv2dNative")
def _conv(s: Sketch, given: Any, x: str) -> str:
    filters = _filters(s, 1)
    *taps, channels, outputs = filters.shape
    if s.layer.op == "Conv2D":
        groups, rest = divmod((s.shape(x) or (0, channels))[1], channels)
        if rest or not groups or outputs % groups:
            raise ModelError(
                f"its filters are for {channels} channels, not {groups * channels + rest}"
            )
    else:
        groups, filters = channels, filters.reshape(*taps, 1, channels * outputs)
    return s.add("Conv", x, filters.transpose(3, 2, 0, 1), group=groups, **_window(given, taps))


@on_images("Conv2DBackpropInput", image=2)
def _conv_transpose(s: Sketch, given: Any, x: str) -> str:
    """Compute the full transposed convolution, then crop or pad it to the size in input 0."""
    filters = _filters(s, 1)
    settings = _window(given, filters.shape[:2])
    if s.is_constant(s.inputs[0]):
        channels = s.value(s.inputs[0])[3 if _layout(given) == "NHWC" else 1]
        if channels != filters.shape[2]:
            raise ModelError(f"its filters are for {filters.shape[2]} channels, not {channels}")
    padding = {key: settings.pop(key) for key in ("pads", "auto_pad") if key in settings}
    y = s.add("ConvTranspose", x, filters.transpose(3, 2, 0, 1), **settings)
    wanted = s.add("Gather", s.inputs[0], list(_height_and_width(given, range(4))))
    extra = s.add("Sub", wanted, s.add("Shape", y, start=2))
    before = s.add("Div", s.add("Min", extra, 0), 2) if "auto_pad" in padding else None
    before = before or s.constant(np.negative(padding["pads"][:2]))
    widths = s.add("Concat", [0, 0], before, [0, 0], s.add("Sub", extra, before), axis=0)
    return s.pad(y, widths)


@on_images("MaxPool", "AvgPool")
def _pool(s: Sketch, given: Any, x: str) -> str:
    op = "MaxPool" if s.layer.op == "MaxPool" else "AveragePool"
    return s.add(op, x, **_window(given, _spatial(given, "ksize")))


@on_images("LRN")
def _lrn(s: Sketch, given: Any, x: str) -> str:
    size = 2 * given.get("depth_radius", 5) + 1
    alpha, beta, bias = given.get("alpha", 1.0), given.get("beta", 0.5), given.get("bias", 1.0)
    return s.add("LRN", x, size=size, alpha=float(alpha * size), beta=float(beta), bias=float(bias))


@on_images("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(s: Sketch, given: Any, x: str) -> str:
    scale, shift, mean, variance = map(s.value, s.inputs[1:])
    if given.get("is_training", True) or not mean.size:
        raise ModelError(
            "its is_training is true, as it is by default, so it would use each batch's statistics"
        )
    epsilon = float(given.get("epsilon", 1e-4))
    return s.add("BatchNormalization", x, scale, shift, mean, variance, epsilon=epsilon)


@on_images("BatchNormWithGlobalNormalization")
def _old_batch_norm(s: Sketch, given: Any, x: str) -> str:
    mean, variance, shift, scale = map(s.value, s.inputs[1:])
    scale = scale if given["scale_after_normalization"] else np.ones_like(mean)
    epsilon = float(given["variance_epsilon"])
    return s.add("BatchNormalization", x, scale, shift, mean, variance, epsilon=epsilon)


@on_images("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(s: Sketch, given: Any, x: str) -> str:
    coordinates = "half_pixel" if given.get("half_pixel_centers") else "asymmetric"
    coordinates = "align_corners" if given.get("align_corners") else coordinates
    method = "linear" if s.layer.op == "ResizeBilinear" else "nearest"
    rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    return s.resize(x, s.inputs[1], method, coordinates, rounding)


@RULES.of("MatMul")
def _mat_mul(s: Sketch, given: Any) -> str:
    transposes = {f"trans{side.upper()}": int(given.get(f"transpose_{side}", 0)) for side in "ab"}
    return s.add("Gemm", *s.inputs, **transposes)


@RULES.of("BiasAdd")
def _bias_add(s: Sketch, given: Any) -> str:
    x, bias = s.inputs
    if _layout(given) == "NHWC":
        return s.add("Add", x, bias)
    if s.has_rank(x):
        return s.add("Add", x, s.add("Reshape", bias, [-1] + [1] * (s.rank(x) - 2)))
    ones = s.add("Add", s.add("Mul", s.add("Shape", x, start=2), 0), 1)
    return s.add("Add", x, s.add("Reshape", bias, s.add("Concat", [-1], ones, axis=0)))


@RULES.of(*_REDUCTIONS)
def _reduce(s: Sketch, given: Any) -> str:
    axes, kept = s.value(s.inputs[1]).ravel(), int(given.get("keep_dims", 0))
    return s.add(_REDUCTIONS[s.layer.op], s.x, axes, keepdims=kept) if axes.size else s.x


@RULES.of("PlaceholderWithDefault")
def _default(s: Sketch, _: Any) -> str:
    if s.is_constant(s.x):
        s.assumed.setdefault(s.layer.name, s.value(s.x))
    return s.x


@RULES.of("ClipByValue")
def _clip(s: Sketch, _: Any) -> str:
    """Clip a tensor. If the bounds cross, the lower one wins, where in ONNX the upper one does."""
    x, low, high = s.inputs
    return s.add("Clip", x, low, s.add("Max", low, high))


@RULES.of("Relu6")
def _relu6(s: Sketch, _: Any) -> str:
    return s.add("Clip", s.x, 0.0, 6.0)


@RULES.of("LeakyRelu")
def _leaky_relu(s: Sketch, given: Any) -> str:
    return s.add("LeakyRelu", s.x, alpha=float(given.get("alpha", 0.2)))


@RULES.of("Rsqrt")
def _rsqrt(s: Sketch, _: Any) -> str:
    return s.add("Reciprocal", s.add("Sqrt", s.x))


@RULES.of("Square", "SquaredDifference")
def _square(s: Sketch, _: Any) -> str:
    x = functools.reduce(functools.partial(s.add, "Sub"), s.inputs)
    return s.add("Mul", x, x)


@RULES.of("Cast")
def _cast(s: Sketch, given: Any) -> str:
    if (dtype := dtype_of(given["DstT"])) == "bool":
        raise ModelError("it can cast only to numbers")
    if s.is_constant(s.x):
        return s.constant(s.value(s.x).astype(dtype))
    return s.add("Cast", s.x, to=_FLOAT if "float" in dtype else _INT64)


def _layout(given: Any) -> str:
    if (layout := given.get("data_format", "NHWC")) not in ("NHWC", "NCHW"):
        raise ModelError(f"its data_format must be NHWC or NCHW, not {layout!r}")
    return str(layout)


def _filters(s: Sketch, i: int) -> np.ndarray:
    if (filters := s.value(s.inputs[i])).ndim != 4 or not filters.size:
        raise ModelError(f"its filters have shape {filters.shape}")
    return filters


def _height_and_width(given: Any, values: Any) -> tuple[Any, ...]:
    """Pick the entries for the height and the width from `values`, which has one for each axis."""
    return tuple(values[1:3] if _layout(given) == "NHWC" else values[2:4])


def _spatial(given: Any, name: str) -> tuple[int, ...]:
    values = given.get(name) or (1, 1, 1, 1)
    if (
        len(values) != 4
        or min(values) < 1
        or sum(values) != sum(_height_and_width(given, values)) + 2
    ):
        raise ModelError(f"its {name} must be positive, and 1 for batch and channels, not {values}")
    return _height_and_width(given, values)


def _window(given: Any, taps: Any) -> dict[str, Any]:
    strides, dilations = _spatial(given, "strides"), _spatial(given, "dilations")
    settings: dict[str, Any] = {"kernel_shape": tuple(taps), "strides": strides}
    settings |= {"dilations": dilations} if dilations != (1, 1) else {}
    spans, padding = (
        [(n - 1) * dilation for n, dilation in zip(taps, dilations, strict=True)],
        given["padding"],
    )
    if padding == "EXPLICIT":
        sides = _height_and_width(given, np.reshape(given["explicit_paddings"], (4, 2)).tolist())
    elif padding == "VALID":
        sides = (0, 0), (0, 0)
    elif padding != "SAME":
        raise ModelError(f"its padding must be SAME, VALID or EXPLICIT, not {padding!r}")
    elif strides == (1, 1) or not any(spans):
        # This padding does not depend on the input's size, and more runtimes accept explicit pads.
        sides = tuple((span // 2, span - span // 2) for span in spans)
    else:
        return settings | {"auto_pad": "SAME_UPPER"}
    (top, bottom), (left, right) = sides
    return settings | {"pads": (top, left, bottom, right)}
