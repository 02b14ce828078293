"""This module packs weights, biases and slopes into panels of output channels.

A panel is the run of output channels that one tile of a kernel computes. `depth` is the GEMM's K,
the reduction dimension. A kernel declares a `Layout`, so that it can also take live weights.
"""

from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32, FLOAT64
from opkernels._core.tensor import Array
from opkernels._kernels.conv import quant
from opkernels._kernels.conv.layout import Layout, padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem


def rounded_weight(p: Problem, param: Param) -> np.ndarray:
    """Return the weights as (groups, out, in, taps), rounded to the problem's dtype.

    Quantised weights are returned as int16, with their zero point subtracted.
    """
    return param._rounded_weight(p).reshape(p.groups, p.group_out, p.group_in, p.taps)


def shifts_into_int8(weight: np.ndarray) -> np.ndarray:
    """Return for each filter of `rounded_weight` the least shift that brings it into int8."""
    return np.clip(0, weight.max((2, 3)) - 127, weight.min((2, 3)) + 128)


def matrix(p: Problem, param: Param) -> np.ndarray:
    """Return `rounded_weight` as a matrix with a row for each output channel."""
    return rounded_weight(p, param).reshape(-1, p.depth)


def panel_rows(p: Problem, width: int) -> np.ndarray:
    """Return the table of `matrix`'s rows as (panels, width), with each group in whole panels."""
    return padded(np.arange(p.groups * p.group_out).reshape(p.groups, -1), width).reshape(-1, width)


def tap_major(p: Problem) -> np.ndarray:
    """Return the table of `matrix`'s columns as (taps, input channels)."""
    return np.arange(p.depth).reshape(p.group_in, p.taps).T


def tap_major_indices(p: Problem) -> np.ndarray:
    """Return the tap along `z`, `y` and `x`, and the channel, of each item of `tap_major`."""
    return np.indices((p.z.taps, p.y.taps, p.x.taps, p.group_in)).reshape(4, -1)


def gemm_layout(p: Problem, width: int, depth_multiple: int = 1, dtype: Any = FLOAT32) -> Layout:
    """Return the layout (groups, panels, depth, width), with each tap's channels together."""
    depth = padded(tap_major(p).ravel(), depth_multiple)
    return Layout.of_panels(panel_rows(p, width), depth, dtype)


def constants(p: Problem, param: Param, device: Device, layout: Layout, width: int) -> list[Array]:
    """Return the weights on a device, and then the `channel_constants`."""
    weights = param._constant(device, "weight", layout, p)
    return [weights, *channel_constants(p, param, device, width)]


def channel_constants(p: Problem, param: Param, device: Device, width: int) -> list[Array]:
    """Return `bias_and_scale`, and then `table`, on a device."""
    bias, factor = bias_and_scale(p, param, width)
    layout = Layout.of_panels(panel_rows(p, width), np.arange(1), bias.dtype)
    return [
        device.constant(bias) if param.bias is None else param._constant(device, "bias", layout, p),
        device.constant(factor),
        table(p, device),
    ]


def table(p: Problem, device: Device) -> Array:
    """Return the table of a quantised layer's epilogue on a device, or None if it has none."""
    entries = p.requantisation and p.requantisation.table
    return device.constant(np.frombuffer(entries, np.uint8)) if entries else None


def plain_layout(p: Problem, width: int, dtype: Any = FLOAT32) -> Layout:
    """Return the layout (groups, panels, depth, width), with each channel's taps together."""
    return Layout.of_panels(panel_rows(p, width), np.arange(p.depth), dtype)


def bias_and_scale(p: Problem, param: Param, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bias and a factor for each channel, padded to panels of `width` channels.

    The factor is the leaky ReLU's slope or, for uint8, the multiplier that requantizes.
    """
    if param.quant is None:
        return per_channel(p, param.bias, width), per_channel(p, param.slope, width)
    multipliers = quant.multipliers(param.quant, p.groups * p.group_out)
    return per_channel(p, param.bias, width, np.int32), per_channel(p, multipliers, width)


def per_channel(p: Problem, values: np.ndarray | None, width: int, dtype: Any = None) -> np.ndarray:
    """Return per-channel values with each group padded to whole panels. None gives zeros."""
    dtype = dtype or (np.float64 if p.dtype == FLOAT64 else np.float32)
    if values is None:
        values = np.zeros(p.groups * p.group_out)
    with np.errstate(over="ignore"):
        return np.pad(
            values.reshape(p.groups, -1).astype(dtype), ((0, 0), (0, -p.group_out % width))
        ).ravel()
