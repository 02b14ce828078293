"""This module packs weights, biases and slopes into panels of output channels.

A panel is the run of output channels that one tile of a kernel computes. `depth` is the GEMM's K,
the reduction dimension.
"""

from collections.abc import Callable

import numpy as np

from opkernels._backends.host import aligned_empty
from opkernels._core.integers import ceil_div, round_up
from opkernels._kernels.conv import quant
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem


def rounded_weight(p: Problem, param: Param) -> np.ndarray:
    """Return the weights as (groups, out, in, taps), rounded to the problem's dtype.

    Quantised weights are returned as int16, with their zero point subtracted.
    """
    if param.quant:
        weight = quant.centred(param.quant, param.weight)
    else:
        with np.errstate(over="ignore"):
            weight = param.weight.astype(p.dtype, copy=False)
    return weight.reshape(p.groups, p.group_out, p.group_in, p.taps)


def panels(
    matrix: np.ndarray, width: int, depth_multiple: int = 1, dtype: type = np.float32
) -> np.ndarray:
    """Pack (groups, out, depth) as (groups, panels, depth, width), padded with zeros."""
    return panels_of(
        matrix, lambda part: part, round_up(matrix.shape[2], depth_multiple), width, dtype
    )


def panels_of(
    filters: np.ndarray,
    flattened: Callable[[np.ndarray], np.ndarray],
    depth: int,
    width: int,
    dtype: type,
) -> np.ndarray:
    """Pack like `panels`, but apply `flattened` to one panel at a time, to avoid a full copy."""
    packed = aligned_empty((len(filters), ceil_div(filters.shape[1], width), depth, width), dtype)
    packed[:, -1] = 0
    for panel in range(packed.shape[1]):
        part = flattened(filters[:, panel * width : (panel + 1) * width])
        packed[:, panel, : part.shape[2], : part.shape[1]] = part.transpose(0, 2, 1)
        packed[:, panel, part.shape[2] :] = 0
    return packed


def tap_major(p: Problem, param: Param) -> np.ndarray:
    """Return the weights as (groups, out, depth), with each tap's input channels contiguous."""
    return rounded_weight(p, param).transpose(0, 1, 3, 2).reshape(p.groups, p.group_out, p.depth)


def bias_and_scale(p: Problem, param: Param, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bias and a factor for each channel, padded to panels of `width` channels.

    The factor is the leaky ReLU's slope or, for uint8, the multiplier that requantizes.
    """
    if param.quant is None:
        return per_channel(p, param.bias, width), per_channel(p, param.slope, width)
    multipliers = quant.multipliers(param.quant, p.groups * p.group_out)
    return per_channel(p, param.bias, width, np.int32), per_channel(p, multipliers, width)


def per_channel(
    p: Problem, values: np.ndarray | None, width: int, dtype: type = np.float32
) -> np.ndarray:
    """Return per-channel values with each group padded to whole panels. None gives zeros."""
    if values is None:
        values = np.zeros(p.groups * p.group_out)
    with np.errstate(over="ignore"):
        return panels(values.reshape(p.groups, p.group_out, 1), width, dtype=dtype).ravel()
