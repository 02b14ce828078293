"""These rules lower the ONNX operators that have weights or windows."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opkernels import (
    conv_transpose,
    elementwise,
    interpolate,
    lrn,
    pool,
    softmax,
    transpose,
    unpool,
)
from opkernels._core.errors import ModelError
from opkernels._core.geometry import Axis
from opkernels._core.integers import axis_of
from opkernels._core.maps import to_channels_first, to_channels_last
from opkernels._core.param import BorrowedWeights
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor

# Each attribute that has a value for each axis gets this one for an added height.
_OF_A_ROW = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}


def _also_1d(lower: Callable[[LoweringContext], Any]) -> Callable[[LoweringContext], Any]:
    """Extend a 2-D rule to 1-D, where the signal is a feature map of one row."""

    @functools.wraps(lower)
    def extended(context: LoweringContext) -> Any:
        node, given = context.node, dict(context.node.attributes)
        if context.x.rank != 3:
            return lower(context)
        counts = {name: len(given[name]) for name in (*_OF_A_ROW, "pads") if given.get(name)}
        if wrong := [name for name, n in counts.items() if n != 1 + (name == "pads")]:
            raise ValueError(f"it is 1-D, and its {wrong[0]} is {given[wrong[0]]}")
        given |= {name: (_OF_A_ROW[name], *given[name]) for name in counts if name != "pads"}
        if "pads" in counts:
            given["pads"] = (0, given["pads"][0], 0, given["pads"][1])
        if given.get("output_shape"):
            given["output_shape"] = (1, given["output_shape"][-1])
        inputs = [
            _as_row(context, x) if x and i < 2 else x
            for i, x in enumerate(map(context.input, range(len(node.inputs))))
        ]
        if node.op == "MaxUnpool" and (shape := context.numbers(2)):
            inputs[2] = context.x.constant_like([1, shape[-1]])
        made = lower(context.for_node(node._replace(attributes=given), inputs))
        results = [made] if isinstance(made, Tensor) else made
        return [context.reshape(y, (*y.shape[:2], y.shape[3])) for y in results]

    return extended


def _as_row(context: LoweringContext, x: Tensor) -> Tensor:
    """Give a tensor a height of 1. Indices are traced to their pooling, for MaxUnpool to check."""
    shape = (*x.shape[:2], 1, *x.shape[2:])
    step = None if x.dtype.is_float else context.producer(x)
    return context.reshape(step.inputs[0] if step and step.param is None else x, shape)


@rule("Conv")
@_also_1d
def _conv(context: LoweringContext) -> Tensor:
    weight = _weight(context)
    param = context.layer(
        BorrowedWeights(weight), context.value(2), groups=context.attribute("group", 1),
        precision=context.precision, **_window(context, weight.shape[2:]),
    )  # fmt: skip
    return context.apply(param, context.x)


@rule("ConvTranspose")
@_also_1d
def _conv_transpose(context: LoweringContext) -> Tensor:
    weight, mode = _weight(context), context.attribute("auto_pad", "NOTSET")
    settings = _window(context, weight.shape[2:])
    context.budget.check_sides("it asks for a side of", context.attribute("output_shape", ()))
    _pay_for_tables(context, weight.shape[2:], settings["stride"])
    extra, sizes = (
        np.array(context.attribute("output_padding", (0,) * (weight.ndim - 2))),
        np.array(context.x.shape[2:]),
    )
    wanted = context.attribute(
        "output_shape", sizes * settings["stride"] if "SAME" in mode else None
    )
    if wanted is not None:
        reach = (np.array(weight.shape[2:]) - 1) * settings["dilation"] + 1
        excess = (sizes - 1) * settings["stride"] + reach + extra - wanted[-len(sizes) :]
        cut, extra = np.maximum(excess, 0), extra + np.maximum(-excess, 0)
        before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        settings["padding"] = np.stack([before, cut - before], 1)
    param = conv_transpose.Param(
        BorrowedWeights(weight), context.value(2), output_padding=extra.tolist(),
        groups=context.attribute("group", 1), **settings,
    )  # fmt: skip
    return context.apply(param, context.x)


@rule("BatchNormalization")
def _batch_norm(context: LoweringContext) -> Tensor:
    if context.attribute("training_mode") or any(context.node.outputs[1:]):
        raise ModelError("it is in training mode")
    x, statistics = context.x, [context.value(i) for i in range(1, 5)]
    channels: tuple[int, ...] = (x.channels if x.rank > 1 else 1,)  # A vector has one channel.
    if statistics[0].ndim > 1:
        channels += x.shape[2:]
    for values in statistics:
        if values.shape != channels[: statistics[0].ndim]:
            raise ValueError(f"its statistics have shape {values.shape}")
    scale, shift, mean, variance = (values.astype(float) for values in statistics)
    gain = scale / np.sqrt(variance + context.attribute("epsilon", 1e-5))
    offset = shift - mean * gain
    shape = (*gain.shape, *[1] * (x.rank - 1 - gain.ndim))
    constants = (x.constant_like(values.reshape(shape)) for values in (gain, offset))
    return context.apply(elementwise.Param("multiply", "add"), x, *constants)


@rule("MaxPool", "AveragePool")
@_also_1d
def _pool(context: LoweringContext) -> list[Tensor]:
    size = context.attribute("kernel_shape")
    settings: dict[str, Any] = _window(context, size) | {
        "ceil_mode": bool(context.attribute("ceil_mode"))
        and context.attribute("auto_pad", "NOTSET") == "NOTSET",
        "count_padding": bool(context.attribute("count_include_pad")),
        "column_major": bool(context.attribute("storage_order")),
    }
    _pay_for_tables(context, size)
    kinds = ("max", "argmax") if context.node.op == "MaxPool" else ("average",)
    if len(size) == 3:
        if any(context.node.outputs[1:]):
            raise ModelError("it is 3-D, and only 1-D and 2-D pooling gives indices")
        settings["size"], settings["layout"] = size, "NHWC"
        identity = {"size": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}
        return [_separably(context, pool.Param, settings, identity, kinds[0])]
    return [
        context.apply(pool.Param(kind, size, **settings), context.x)
        for kind in kinds[: len(context.node.outputs)]
    ]


def _separably(
    context: LoweringContext,
    make: Any,
    settings: dict[str, Any],
    identity: dict[str, Any],
    *args: Any,
) -> Tensor:
    """Apply a 3-D operator as two 2-D ones: within each plane, and then across the planes.

    `identity` has the settings that have a value for each axis, with the value that leaves an axis
    alone. It may be a function of the axis's size.
    """

    def part(pick: Callable[[Any, Any], Any], size: int = 0) -> Any:
        own = {
            name: pick(settings[name], neutral(size) if callable(neutral) else neutral)
            for name, neutral in identity.items()
            if isinstance(settings[name], tuple | list)
        }
        return make(*args, **settings | own)

    x = context.apply(transpose.Param(to_channels_last(5)), context.x)
    batch, depth, *_, channels = x.shape
    planes = context.reshape(x, (batch * depth, *x.shape[2:]))
    planes = context.apply(part(lambda values, _: values[1:]), planes)
    area = math.prod(sides := planes.shape[1:3])
    across = part(lambda values, neutral: (values[0], neutral), area)
    y = context.apply(across, context.reshape(planes, (batch, depth, area, channels)))
    y = context.reshape(y, (*y.shape[:2], *sides, channels))
    return context.apply(transpose.Param(to_channels_first(5)), y)


@rule("MaxUnpool", data=2)
@_also_1d
def _unpool(context: LoweringContext) -> Tensor:
    (x, indices, *_), size = context.tensors, context.attribute("kernel_shape")
    settings, wanted = _window(context, size), context.numbers(2)
    if len(size) == 3:
        raise ModelError("it is 3-D, and only 1-D and 2-D are supported")
    del settings["dilation"]
    context.budget.check_sides("it asks for a side of", (wanted or ())[-2:])
    _pay_for_tables(context, size, settings["stride"], sum((wanted or ())[-2:]))
    param = unpool.Param(size, out_size=wanted and wanted[-2:], **settings)
    y = context.apply(param, x, indices)
    # Kernels ignore an index outside its window, so a mismatch would silently drop values.
    if (pooled := context.producer(indices)) and isinstance(pooled.param, pool.Param):
        if pooled.inputs[0].shape != y.shape:
            raise ValueError(
                f"its indices refer to shape {pooled.inputs[0].shape}, but its result is {y.shape}"
            )
        if pooled.param.column_major or _window_placement(pooled.param) != _window_placement(param):
            raise ModelError("its windows must be those of the MaxPool that gave its indices")
    return y


def _pay_for_tables(
    context: LoweringContext, taps: Any, growth: Any = (1, 1, 1), added: int = 0
) -> None:
    """Check the limits on the tables that list the taps of each row and each column of a result."""
    sides = context.x.shape[2:]
    context.budget.check_sides("its input has a side of", sides)
    margin = added + sum(map(abs, context.attribute("pads", ())))
    strides = context.attribute("strides", (1, 1, 1)) if max(growth) == 1 else (1, 1, 1)
    context.budget.spend_taps(
        sum(
            (n * factor + margin) // max(stride, 1) * -(-count // max(factor, 1))
            for n, count, factor, stride in zip(sides, taps, growth, strides, strict=False)
        )
    )


def _window_placement(param: Any) -> tuple[Any, ...]:
    """Return the settings that position the windows. Trailing padding does not move them."""
    before = param.padding if param.padding == "same" else [sides[0] for sides in param.padding]
    return param.size, param.stride, getattr(param, "dilation", (1, 1)), before


def unpool_attributes(pooling: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes of the MaxUnpool that inverts a MaxPool.

    In ceil mode, the last window's overhang is declared as padding. Otherwise ONNX Runtime would
    reject the result as too small.
    """
    settings = dict(pooling)
    if settings.pop("ceil_mode", 0):
        before, after = np.reshape(settings["pads"], (2, 2))
        after = np.minimum(after + settings["strides"], settings["kernel_shape"]) - 1
        settings["pads"] = (*before.tolist(), *after.tolist())
    return settings


@rule("Resize")
def _resize(context: LoweringContext) -> Tensor:
    x, rank = context.x, len(context.x.shape)
    axes = [axis_of(axis, rank) for axis in context.attribute("axes") or range(rank)]
    shape, scales, region = np.array(x.shape), np.ones(rank), np.repeat([[0.0], [1.0]], rank, 1)
    sizes = shape.astype(float)
    policy = context.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    coordinates = context.attribute("coordinate_transformation_mode", "half_pixel")
    if coordinates == "tf_crop_and_resize" and context.numbers(1):
        region[:, axes] = context.value(1).reshape(2, -1)
    exact = context.numbers(3)
    if len(given := exact or context.numbers(2, [])) != len(set(axes)) or min(given) <= 0:
        raise ValueError(f"it needs a positive size or scale for each of its axes, not {given}")
    (sizes if exact else scales)[axes] = given
    if not exact:
        sizes = np.floor(shape.astype(np.float32) * scales.astype(np.float32))
    elif policy != "stretch":
        ratios = sizes[axes].astype(np.float32) / shape[axes].astype(np.float32)
        scales[axes] = (min if policy == "not_larger" else max)(ratios)
        sizes, exact = np.floor(shape.astype(np.float32) * scales.astype(np.float32) + 0.5), None
    cropped = (region != [[0], [1]]).any(0)
    context.budget.check_sides("it asks for a side of", map(int, sizes[sizes != shape]))
    sizes = sizes.astype(int)
    if (sizes == shape).all() and not cropped.any():
        return x
    changed = set(np.flatnonzero((sizes != shape) | (scales != 1) | cropped))
    channels_last = rank == 4 and 1 in changed
    is_volume = rank == 5
    plane = slice(1, 3) if channels_last else slice(rank - 2 - is_volume, rank)
    if rank < 2 or not changed <= set(range(rank)[plane]):
        raise ModelError(
            f"only a depth, a height and a width can be resized, not {x.shape} to"
            f" {tuple(sizes.tolist())}"
        )
    context.budget.check_sides("its input has a side of", x.shape[plane])
    context.budget.spend_taps(4 * int(np.maximum(sizes, shape)[plane].sum()))
    settings = {
        "size": sizes[plane].tolist(), "scale": None if exact else scales[plane].tolist(),
        "method": context.attribute("mode", "nearest"), "coordinates": coordinates,
        "rounding": context.attribute("nearest_mode", "round_prefer_floor"),
        "sharpness": context.attribute("cubic_coeff_a", -0.75),
        "antialias": bool(context.attribute("antialias")),
        "exclude_outside": bool(context.attribute("exclude_outside")),
        "spans": region[:, plane].T.tolist(), "fill": context.attribute("extrapolation_value", 0),
        "layout": "NHWC" if channels_last or is_volume else "NCHW",
    }  # fmt: skip
    if is_volume:
        context.budget.spend_taps(4 * int(sizes[3:].prod()))
        identity = {"size": lambda size: size, "scale": 1, "spans": (0, 1)}
        return _separably(context, _interpolation, settings, identity)
    param = _interpolation(**settings)
    maps = x if rank == 4 else context.reshape(x, (math.prod(x.shape[:-2]), 1, *x.shape[-2:]))
    return context.reshape(context.apply(param, maps), sizes)


def _interpolation(size: Any, spans: Any, **settings: Any) -> interpolate.Param:
    return interpolate.Param(size, region=np.transpose(spans).ravel().tolist(), **settings)


@rule("LRN")
def _lrn(context: LoweringContext) -> Tensor:
    return context.apply(lrn.Param(**context.node.attributes), context.x)


@rule("Softmax", "LogSoftmax")
def _softmax(context: LoweringContext) -> Tensor:
    return context.apply(
        softmax.Param(context.attribute("axis", -1), log=context.node.op != "Softmax"), context.x
    )


def _weight(context: LoweringContext) -> np.ndarray:
    weight = context.value(1)
    if not context.tensors[1].dtype.is_float:
        raise ModelError(f"its weights must be floats, not {weight.dtype}")
    return weight


def _window(context: LoweringContext, taps: Any) -> dict[str, Any]:
    """Return the node's stride, dilation and padding as Param arguments."""
    if (rank := len(taps)) not in (2, 3):
        raise ModelError(f"it is {rank}-D, and only 1-D, 2-D and 3-D are supported")
    if tuple(declared := context.attribute("kernel_shape", taps)) != tuple(taps):
        raise ValueError(f"its kernel_shape is {declared}, but its weights have {tuple(taps)}")
    stride, dilation = (context.attribute(name) or (1,) * rank for name in ("strides", "dilations"))
    mode = context.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")
    if len(pads := context.attribute("pads") or (0,) * 2 * rank) != 2 * rank:
        raise ValueError(f"it is {rank}-D, and its pads is {pads}")
    sides = tuple(zip(pads[:rank], pads[rank:], strict=True))
    padding: Any = {"SAME_UPPER": "same", "VALID": 0}.get(mode, sides)
    if mode == "SAME_LOWER":
        axes = (
            axis.with_padding("same")
            for axis in map(Axis, context.x.shape[2:], taps, stride, dilation)
        )
        padding = [(axis.after, axis.before) for axis in axes]
    return {"stride": stride, "dilation": dilation, "padding": padding}
