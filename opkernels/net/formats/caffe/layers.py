"""These rules translate the Caffe layers that have weights or sliding windows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of
from opkernels.net.formats.caffe.blobs import ANY, Blobs
from opkernels.net.formats.schema import enum_name
from opkernels.net.formats.sketch import Rules, Sketch
from opkernels.net.limits import checked_window
from opkernels.net.weights import BIAS_SPREAD, BRANCH_GAIN

RULES = Rules()


def rule(settings: str, *kinds: str, weighted: bool = False) -> Callable[[Any], Any]:
    """Return a decorator that registers a rule for these kinds of layer.

    The rule gets the sketch, the layer's `{settings}_param` message and, if `weighted`, its blobs.
    """

    def register(translate: Any) -> Any:
        def apply(s: Sketch, given: Any) -> Any:
            layer, blobs = given["layer"], given["blobs"]
            if layer.fault:
                raise ModelError(layer.fault)
            made = translate(s, getattr(layer, f"{settings}_param"), *[blobs] * weighted)
            if blobs.left:
                raise ModelError(f"the caffemodel has {blobs.left} more blobs for it than it takes")
            if (count := 1 if isinstance(made, str) else len(made)) != len(s.layer.outputs):
                raise ModelError(f"it has {len(s.layer.outputs)} tops, and makes {count}")
            return made

        RULES.of(*kinds)(apply)
        return translate

    return register


@rule(
    "convolution",
    "Convolution",
    "Deconvolution",
    "ConvolutionDepthwise",
    "DepthwiseConvolution",
    weighted=True,
)
def _convolution(s: Sketch, p: Any, blobs: Blobs) -> list[str]:
    """Convolve each bottom into a top of its own, all with the same weights."""
    settings, outputs, channels = _window(p), p.num_output, _sizes(s, 1, 2)[0]
    groups = outputs if s.layer.op == "ConvolutionDepthwise" else p.group
    if p.axis != 1 or not (groups and outputs) or outputs % groups or max(channels, 0) % groups:
        raise ModelError(f"it cannot make {outputs} channels of {channels} in {groups} groups")
    taps, group_in = settings["kernel_shape"], ANY if channels == ANY else channels // groups
    op, shape, terms = "Conv", (outputs, group_in, *taps), math.prod(taps)
    if s.layer.op == "Deconvolution":
        op, shape = "ConvTranspose", (channels, outputs // groups, *taps)
        terms = max(terms // math.prod(settings["strides"]), 1)
    filler = p.weight_filler if p.weight_filler.type == "bilinear" else None
    weights = [s.constant(blobs.take(s, shape, 0, (2 / abs(terms * group_in)) ** 0.5, filler))]
    if p.bias_term:
        weights.append(
            s.constant(blobs.take(s, (outputs,), 0, BIAS_SPREAD, filler and p.bias_filler))
        )
    dilations = _pair(p.dilation, 1)
    return [s.add(op, x, *weights, group=groups, dilations=dilations, **settings) for x in s.inputs]


@rule("inner_product", "InnerProduct", weighted=True)
def _inner_product(s: Sketch, p: Any, blobs: Blobs) -> str:
    axis = axis_of(p.axis, s.rank(s.x))
    in_features = math.prod(known[axis:]) if (known := s.shape(s.x)) else ANY
    shape = (in_features, p.num_output) if p.transpose else (p.num_output, in_features)
    weights = [blobs.take(s, shape, 0, abs(in_features) ** -0.5)]
    if p.bias_term:
        weights.append(blobs.take(s, (p.num_output,), 0, BIAS_SPREAD))
    y = s.add("Gemm", s.add("Flatten", s.x, axis=axis), *weights, transB=int(not p.transpose))
    if axis == 1:
        return y
    return s.add("Reshape", y, s.add("Concat", s.add("Shape", s.x, end=axis), [-1], axis=0))


@rule("pooling", "Pooling")
def _pooling(s: Sketch, p: Any) -> list[str]:
    """Translate a pooling, whose output size Caffe rounds up by default.

    An average counts the padding, but not the part of the last window that overhangs the padding.
    """
    if (kind := enum_name(p, "pool")) == "STOCHASTIC":
        raise ModelError("stochastic pooling is not supported")
    if p.global_pooling:
        return [s.add("GlobalMaxPool" if kind == "MAX" else "GlobalAveragePool", s.x)]
    settings = _window(p) | {"ceil_mode": int(p.ceil_mode and enum_name(p, "round_mode") == "CEIL")}
    if kind == "AVE":
        return [s.add("AveragePool", s.x, count_include_pad=1, **settings)]
    y = s.add("MaxPool", s.x, **settings)
    return [y, s.indices(y)] if len(s.layer.outputs) > 1 else [y]


@rule("upsample", "Upsample")
def _upsample(s: Sketch, p: Any) -> str:
    """Unpool if there is a mask, as in SegNet and ENet, or else resize by nearest neighbour."""
    if len(s.inputs) > 1:
        return s.unpool(*s.inputs)
    if p.upsample_h and p.upsample_w:
        return s.resize(s.x, s.constant([p.upsample_h, p.upsample_w]), "nearest", "asymmetric")
    return s.resize(s.x, (p.scale_h or p.scale, p.scale_w or p.scale), "nearest", "asymmetric")


@rule("interp", "Interp")
def _interp(s: Sketch, p: Any) -> str:
    zoom, shrink = checked_window((p.zoom_factor, p.shrink_factor))
    if p.pad_beg or p.pad_end:
        raise ModelError("its pad_beg and pad_end must be 0")
    if len(s.inputs) > 1:
        size = s.add("Shape", s.inputs[1], start=2)
    elif p.height and p.width:
        size = s.constant([p.height, p.width])
    elif min(zoom, shrink) > 0:
        intervals = s.add("Div", s.add("Sub", s.add("Shape", s.x, start=2), 1), shrink)
        size = s.add("Add", s.add("Mul", intervals, zoom), 1)
    else:
        raise ModelError("its factors must be positive")
    return s.resize(s.x, size, "linear", "align_corners")


@rule("lrn", "LRN")
def _lrn(s: Sketch, p: Any) -> str:
    if (size := p.local_size) % 2 == 0:
        raise ModelError(f"its local_size must be odd, not {size}")
    if enum_name(p, "norm_region") == "ACROSS_CHANNELS":
        return s.add("LRN", s.x, size=size, alpha=p.alpha, beta=p.beta, bias=p.k)
    mean = s.add(
        "AveragePool", s.add("Mul", s.x, s.x), kernel_shape=(size, size), pads=(size // 2,) * 4,
        count_include_pad=1,
    )  # fmt: skip
    base = s.add("Add", s.add("Mul", mean, p.alpha), 1.0)  # Caffe ignores k in this mode.
    return s.add("Mul", s.x, s.add("Pow", base, -p.beta))


@rule("batch_norm", "BatchNorm", weighted=True)
def _batch_norm(s: Sketch, p: Any, blobs: Blobs) -> str:
    """Translate a BatchNorm, which stores its statistics as sums and their divisor as blob 3."""
    shape = _sizes(s, 1, 2)
    mean, variance = blobs.take(s, shape, 0, 0.1), blobs.take(s, shape, 1, 0.1)
    (count,) = blobs.take(s, (1,), 1).tolist()
    scale, shift = np.ones(mean.shape), np.zeros(mean.shape)
    if p.scale_bias or p.HasField("scale_filler") or p.HasField("bias_filler"):  # NVIDIA's fork
        scale, shift, count = blobs.take(s, shape, 1, 0.1), blobs.take(s, shape, 0, BIAS_SPREAD), 1
    if not p.use_global_stats:
        axes = [0, *range(2, s.rank(s.x))]
        y = s.standardised(s.x, axes, p.eps)
        return s.add("Add", s.add("Mul", y, s.per_channel(scale, y)), s.per_channel(shift, y))
    statistics = [values.astype(float) * (count and 1 / count) for values in (mean, variance)]
    return s.add("BatchNormalization", s.x, scale, shift, *statistics, epsilon=p.eps)


@rule("bn", "BN", weighted=True)
def _folded_batch_norm(s: Sketch, p: Any, blobs: Blobs) -> str:
    """Translate the BN layer of SegNet and ENet, which at inference is a scale and a shift."""
    if enum_name(p, "bn_mode") != "INFERENCE":
        raise ModelError("it needs bn_mode: INFERENCE, and weights with the statistics folded in")
    y = s.add("Mul", s.x, _broadcast_blob(s, blobs, 1, 1, _gain(s)))
    return s.add("Add", y, _broadcast_blob(s, blobs, 1, 1, 0))


@rule("scale", "Scale", weighted=True)
def _scale(s: Sketch, p: Any, blobs: Blobs) -> str:
    axes = s.rank(s.inputs[1]) if len(s.inputs) > 1 else p.num_axes
    y = s.add("Mul", s.x, _second_operand(s, p, blobs, _gain(s)))
    return (
        s.add(
            "Add", y, _broadcast_blob(s, blobs, p.axis, axes, 0, _filler_if_set(p, "bias_filler"))
        )
        if p.bias_term
        else y
    )


@rule("bias", "Bias", weighted=True)
def _bias(s: Sketch, p: Any, blobs: Blobs) -> str:
    return s.add("Add", s.x, _second_operand(s, p, blobs, 0))


@rule("prelu", "PReLU", weighted=True)
def _prelu(s: Sketch, p: Any, blobs: Blobs) -> str:
    return s.add("PRelu", s.x, _broadcast_blob(s, blobs, 1, int(not p.channel_shared), 0.25))


@rule("norm", "Normalize", weighted=True)
def _normalize(s: Sketch, p: Any, blobs: Blobs) -> str:
    """Normalise to an L2 norm of 1. SSD's version of the layer then applies a learned scale."""
    axes = list(range(1, s.rank(s.x) if p.across_spatial else 2))
    squares = s.add("Add", s.add("ReduceSum", s.add("Mul", s.x, s.x), axes), p.eps)
    y = s.add("Div", s.x, s.add("Sqrt", squares))
    if not (p.ByteSize() or blobs.left):
        return y
    return s.add("Mul", y, _broadcast_blob(s, blobs, 1, int(not p.channel_shared), 1))


def _sizes(s: Sketch, start: int, end: int) -> tuple[int, ...]:
    """Return the sizes of the input's axes from `start` up to `end`, or ANY if they are unknown."""
    if end > s.rank(s.x):
        raise ModelError(f"its input must have at least {end} axes")
    return (s.shape(s.x) or (ANY,) * end)[start:end]


def _broadcast_blob(
    s: Sketch, blobs: Blobs, axis: int, axes: int, mean: float, filler: Any = None
) -> np.ndarray:
    """Return the next blob, shaped to broadcast against the input.

    The blob spans `axes` axes of the input from `axis` on, or all the rest if `axes` is -1.
    """
    start = axis_of(axis, s.rank(s.x)) if axes else 0
    shape = _sizes(s, start, s.rank(s.x) if axes < 0 else start + axes)
    return s.per_channel(blobs.take(s, shape, mean, mean / 10 or BIAS_SPREAD, filler), s.x, start)


def _second_operand(s: Sketch, p: Any, blobs: Blobs, mean: float) -> Any:
    """Return the second operand of Scale or Bias: a second bottom, or else the next blob."""
    if len(s.inputs) == 1:
        return _broadcast_blob(s, blobs, p.axis, p.num_axes, mean, _filler_if_set(p, "filler"))
    rank, other = s.rank(s.x), s.inputs[1]
    missing = rank - axis_of(p.axis, rank) - s.rank(other) if s.rank(other) else 0
    return s.add("Reshape", other, [0] * s.rank(other) + [1] * missing) if missing > 0 else other


def _filler_if_set(p: Any, filler: str) -> Any:
    return getattr(p, filler) if p.HasField(filler) else None


def _gain(s: Sketch) -> float:
    return BRANCH_GAIN if s.layer.attributes["ends_branch"] else 1


def _window(p: Any) -> dict[str, Any]:
    def sides(name: str, both: Any, default: int) -> tuple[int, ...]:
        usual = zip((f"{name}_h", f"{name}_w"), _pair(both, default), strict=True)
        return checked_window(
            getattr(p, field) if p.HasField(field) else size for field, size in usual
        )

    taps, strides = sides("kernel", p.kernel_size, 0), sides("stride", p.stride, 1)
    if 0 in taps + strides:
        raise ModelError(f"its kernel and its stride must be positive, not {taps} and {strides}")
    return {"kernel_shape": taps, "strides": strides, "pads": sides("pad", p.pad, 0) * 2}


def _pair(sizes: Any, default: int) -> tuple[int, ...]:
    if len(sizes) > 2:
        raise ModelError(f"it is {len(sizes)}-D, and only 2-D is supported")
    return (tuple(sizes or [default]) * 2)[:2]
