"""The rules for ONNX's operators with weights or windows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opkernels import (
    conv2d,
    conv_transpose,
    elementwise,
    interpolate,
    lrn,
    pool,
    softmax,
    transpose,
    unpool,
)
from opkernels.conv.problem import Axis
from opkernels.net.lowering.site import Site, rule
from opkernels.net.program import Tensor
from opkernels.runtime.errors import ModelError
from opkernels.runtime.integers import axis_of
from opkernels.runtime.param import Unchanging


@rule("Conv")
def _conv(site: Site) -> Tensor:
    weight = _weight(site)
    param = conv2d.Param(
        Unchanging(weight), site.value(2), groups=site.attribute("group", 1),
        precision=site.precision, **_window(site, weight.shape[2:]),
    )  # fmt: skip
    return site.apply(param, site.x)


@rule("ConvTranspose")
def _conv_transpose(site: Site) -> Tensor:
    weight, mode = _weight(site), site.attribute("auto_pad", "NOTSET")
    settings = _window(site, weight.shape[2:])
    extra, sizes = np.array(site.attribute("output_padding", (0, 0))), np.array(site.x.shape[2:])
    wanted = site.attribute("output_shape", sizes * settings["stride"] if "SAME" in mode else None)
    if wanted is not None:
        reach = (np.array(weight.shape[2:]) - 1) * settings["dilation"] + 1
        excess = (sizes - 1) * settings["stride"] + reach + extra - wanted[-2:]
        cut, extra = np.maximum(excess, 0), extra + np.maximum(-excess, 0)
        before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        settings["padding"] = np.stack([before, cut - before], 1)
    param = conv_transpose.Param(
        Unchanging(weight), site.value(2), output_padding=extra.tolist(),
        groups=site.attribute("group", 1), **settings,
    )  # fmt: skip
    return site.apply(param, site.x)


@rule("Gemm", "MatMul")
def _dense(site: Site) -> Tensor:
    """As a 1×1 convolution, which later takes in what follows it."""
    x, matrix = site.x, _weight(site)
    if matrix.ndim != 2:
        raise ModelError(f"its second input must be a matrix, not of shape {matrix.shape}")
    weight = matrix if site.attribute("transB") else matrix.T
    if site.attribute("transA") and len(x.shape) > 1:
        x = site.apply(transpose.Param([*range(len(x.shape) - 2), -1, -2]), x)
    *rows, depth = x.shape
    if depth != weight.shape[1]:
        raise ValueError(f"its weights are for {weight.shape[1]} inputs, not {depth}")
    param = conv2d.Param(
        Unchanging(weight[..., None, None]), layout="NHWC", precision=site.precision
    )
    y = site.apply(param, site.reshape(x, (math.prod(rows), 1, 1, depth)))
    y = site.reshape(y, (*rows, len(weight)))
    if (alpha := site.attribute("alpha", 1)) != 1:
        y = site.apply(elementwise.Param(("multiply", alpha)), y)
    if (bias := site.value(2)) is not None and site.attribute("beta", 1):
        y = site.apply(elementwise.Param("add"), y, y.holding(bias * site.attribute("beta", 1)))
    return y


@rule("BatchNormalization")
def _batch_norm(site: Site) -> Tensor:
    if site.attribute("training_mode") or any(site.node.outputs[1:]):
        raise ModelError("it is in training mode")
    x, (scale, shift, mean, variance) = site.x, (site.value(i).astype(float) for i in range(1, 5))
    if scale.shape != x.shape[1 : 1 + scale.ndim]:
        raise ValueError(f"its statistics have shape {scale.shape}")
    gain = scale / np.sqrt(variance + site.attribute("epsilon", 1e-5))
    offset = shift - mean * gain
    shape = (*gain.shape, *[1] * (len(x.shape) - 1 - gain.ndim))
    constants = (x.holding(values.reshape(shape)) for values in (gain, offset))
    return site.apply(elementwise.Param("multiply", "add"), x, *constants)


@rule("MaxPool", "AveragePool")
def _pool(site: Site) -> list[Tensor]:
    size = site.attribute("kernel_shape")
    settings: dict[str, Any] = _window(site, size) | {
        "ceil_mode": bool(site.attribute("ceil_mode"))
        and site.attribute("auto_pad", "NOTSET") == "NOTSET",
        "count_padding": bool(site.attribute("count_include_pad")),
        "column_major": bool(site.attribute("storage_order")),
    }
    kinds = ("max", "argmax") if site.node.op == "MaxPool" else ("average",)
    return [
        site.apply(pool.Param(kind, size, **settings), site.x)
        for kind in kinds[: len(site.node.outputs)]
    ]


@rule("MaxUnpool", data=2)
def _unpool(site: Site) -> Tensor:
    (x, indices, *_), size = site.tensors, site.attribute("kernel_shape")
    settings, wanted = _window(site, size), site.numbers(2)
    del settings["dilation"]
    y = site.apply(unpool.Param(size, out_size=wanted and wanted[-2:], **settings), x, indices)
    # Kernels pass over an index outside its window, so these would be lost in silence.
    if pooled := next(
        (s for s in site.steps if s.output is indices and s.operator == "pool"), None
    ):
        if pooled.inputs[0].shape != y.shape:
            raise ValueError(
                f"its indices are of {pooled.inputs[0].shape}, and its result is {y.shape}"
            )
        if pooled.param.column_major or _windows(pooled.param) != _windows(site.steps[-1].param):
            raise ModelError("its windows must be those of the MaxPool that gave its indices")
    return y


def _windows(param: Any) -> tuple[Any, ...]:
    """The padding after an axis moves none of them."""
    before = param.padding if param.padding == "same" else [sides[0] for sides in param.padding]
    return param.size, param.stride, getattr(param, "dilation", (1, 1)), before


def undoing(pooling: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of the MaxUnpool for a MaxPool. What a last window may overhang counts as
    padding, or ONNX Runtime would refuse the result as too small."""
    settings = dict(pooling)
    if settings.pop("ceil_mode", 0):
        before, after = np.reshape(settings["pads"], (2, 2))
        after = np.minimum(after + settings["strides"], settings["kernel_shape"]) - 1
        settings["pads"] = (*before.tolist(), *after.tolist())
    return settings


@rule("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceSum")
def _reduce(site: Site) -> Tensor:
    x, rank, kind = site.x, len(site.x.shape), "max" if "Max" in site.node.op else "average"
    every = range(
        2 * site.node.op.startswith("Global"), rank * (not site.attribute("noop_with_empty_axes"))
    )
    axes, shape = sorted({axis_of(axis, rank) for axis in site.numbers(1, every)}), list(x.shape)
    if rank == 4 and axes in ([2, 3], [1, 2]):
        x = site.apply(pool.Param(kind, layout="NCHW" if 3 in axes else "NHWC"), x)
    else:
        for axis in axes:
            box = math.prod(shape[:axis]), shape[axis], 1, math.prod(shape[axis + 1 :])
            x, shape[axis] = site.apply(pool.Param(kind, layout="NHWC"), site.reshape(x, box)), 1
    if site.node.op == "ReduceSum":
        x = site.apply(elementwise.Param(("multiply", math.prod(site.x.shape[i] for i in axes))), x)
    kept = [i for i in range(rank) if i not in axes or site.attribute("keepdims", 1)]
    return site.reshape(x, [1 if i in axes else shape[i] for i in kept])


@rule("Resize")
def _resize(site: Site) -> Tensor:
    x, rank = site.x, len(site.x.shape)
    axes = [axis_of(axis, rank) for axis in site.attribute("axes", range(rank))]
    shape, scales, region = np.array(x.shape), np.ones(rank), np.repeat([[0.0], [1.0]], rank, 1)
    sizes, policy = shape.copy(), site.attribute("keep_aspect_ratio_policy", "stretch")
    coordinates = site.attribute("coordinate_transformation_mode", "half_pixel")
    if coordinates == "tf_crop_and_resize" and site.numbers(1):
        region[:, axes] = site.value(1).reshape(2, -1)
    if exact := site.numbers(3):
        sizes[axes] = exact
    if not exact:
        scales[axes] = site.numbers(2)
        sizes = np.floor(shape.astype(np.float32) * scales.astype(np.float32)).astype(int)
    elif policy != "stretch":
        scales[axes] = (min if policy == "not_larger" else max)(sizes[axes] / shape[axes])
        sizes, exact = np.floor(shape * scales + 0.5).astype(int), None
    changed = set(np.flatnonzero((sizes != shape) | (scales != 1) | (region != [[0], [1]]).any(0)))
    if rank != 4 or not (changed <= {2, 3} or changed <= {1, 2}):
        raise ModelError(
            f"only a height and a width can be resized, not {x.shape} to {tuple(sizes.tolist())}"
        )
    plane = slice(1, 3) if 1 in changed else slice(2, 4)
    param = interpolate.Param(
        sizes[plane].tolist(), scale=None if exact else scales[plane].tolist(),
        method=site.attribute("mode", "nearest"), coordinates=coordinates,
        rounding=site.attribute("nearest_mode", "round_prefer_floor"),
        sharpness=site.attribute("cubic_coeff_a", -0.75),
        antialias=bool(site.attribute("antialias")),
        exclude_outside=bool(site.attribute("exclude_outside")),
        region=region[:, plane].ravel().tolist(), fill=site.attribute("extrapolation_value", 0),
        layout="NHWC" if 1 in changed else "NCHW",
    )  # fmt: skip
    return site.apply(param, x)


@rule("LRN")
def _lrn(site: Site) -> Tensor:
    return site.apply(lrn.Param(**site.node.attributes), site.x)


@rule("Softmax", "LogSoftmax")
def _softmax(site: Site) -> Tensor:
    return site.apply(
        softmax.Param(site.attribute("axis", -1), log=site.node.op != "Softmax"), site.x
    )


def _weight(site: Site) -> np.ndarray:
    if (weight := site.value(1)).dtype.kind != "f":
        raise ModelError(f"its weights must be floats, not {weight.dtype}")
    return weight


def _window(site: Site, taps: Any) -> dict[str, Any]:
    """The stride, the dilation and the padding."""
    if len(taps) != 2:
        raise ModelError(f"it is {len(taps)}-D, and only 2-D is supported")
    stride, dilation = site.attribute("strides", (1, 1)), site.attribute("dilations", (1, 1))
    mode, (top, left, bottom, right) = site.attribute("auto_pad"), site.attribute("pads", (0,) * 4)
    padding: Any = {"SAME_UPPER": "same", "VALID": 0}.get(mode, ((top, bottom), (left, right)))
    if mode == "SAME_LOWER":
        axes = (
            axis.with_padding("same")
            for axis in map(Axis, site.x.shape[2:], taps, stride, dilation)
        )
        padding = [(axis.after, axis.before) for axis in axes]
    return {"stride": stride, "dilation": dilation, "padding": padding}
