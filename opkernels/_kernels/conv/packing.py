"""Weights, biases and slopes, laid out for kernels that take output channels a panel at a time."""

from collections.abc import Callable

import numpy as np

from opkernels._backends.host import aligned_empty
from opkernels._core.integers import ceil_div, round_up
from opkernels._kernels.conv import quant
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem


def rounded_weight(p: Problem, param: Param) -> np.ndarray:
    """(groups, out, in, taps), in the problem's dtype. Bytes are int16, less their zero point."""
    if param.quant:
        weight = quant.centred(param.quant, param.weight)
    else:
        with np.errstate(over="ignore"):
            weight = param.weight.astype(p.dtype, copy=False)
    return weight.reshape(p.groups, p.group_out, p.group_in, p.taps)


def panels(
    matrix: np.ndarray, width: int, depth_multiple: int = 1, dtype: type = np.float32
) -> np.ndarray:
    """(groups, out, depth) as (groups, panels, depth, width), filled up with zeros."""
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
    """The same, of filters that are `flattened` a panel at a time, with no whole copy."""
    packed = aligned_empty((len(filters), ceil_div(filters.shape[1], width), depth, width), dtype)
    packed[:, -1] = 0
    for panel in range(packed.shape[1]):
        part = flattened(filters[:, panel * width : (panel + 1) * width])
        packed[:, panel, : part.shape[2], : part.shape[1]] = part.transpose(0, 2, 1)
        packed[:, panel, part.shape[2] :] = 0
    return packed


def tap_major(p: Problem, param: Param) -> np.ndarray:
    """(groups, out, depth), with the input channels of each tap together."""
    return rounded_weight(p, param).transpose(0, 1, 3, 2).reshape(p.groups, p.group_out, p.depth)


def bias_and_factor(p: Problem, param: Param, width: int) -> tuple[np.ndarray, np.ndarray]:
    """In panels of `width` channels. The factor is the slope, or for bytes the multiplier."""
    if param.quant is None:
        return per_channel(p, param.bias, width), per_channel(p, param.slope, width)
    multipliers = quant.multipliers(param.quant, p.groups * p.group_out)
    return per_channel(p, param.bias, width, np.int32), per_channel(p, multipliers, width)


def per_channel(
    p: Problem, values: np.ndarray | None, width: int, dtype: type = np.float32
) -> np.ndarray:
    """A bias or the slopes, with each group filled up to whole panels. None is zeros."""
    if values is None:
        values = np.zeros(p.groups * p.group_out)
    with np.errstate(over="ignore"):
        return panels(values.reshape(p.groups, p.group_out, 1), width, dtype=dtype).ravel()
