"""Weights and biases for the tensor cores: the host's side of kernels_cuda/gemm/tensor.cuh."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.sources import Source
from opkernels._core.structs import CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

SLICE = 32  # bytes of input channels in one product
PIECE = 16  # bytes that a copy moves, and that a thread stores at once
MOST_PIXELS = 2**31 - 2**16
# Additions to a running sum, which then has about half the error that is allowed: in float32 for
# split operands, and otherwise in the tensor cores, which truncate
MOST_SPLIT_TERMS, MOST_TERMS = 8192, 16384
MOST_BIAS_BYTES = 8 << 20


# These are the number formats of the tensor cores. TF32X3 is float32 as high and low parts in TF32,
# in three products. OFFSET_INT8 is for weights that fit int8 only less an offset, which then
# multiplies the sum of the inputs.
FORMATS = ("FP16", "BF16", "TF32", "TF32X3", "INT8", "OFFSET_INT8")
_FORMATS = {FLOAT32: ("TF32X3",), FLOAT16: ("FP16",), BFLOAT16: ("BF16",), UINT8: FORMATS[-2:]}
_LEAST_CAPABILITY = {FLOAT32: 80, FLOAT16: 75, BFLOAT16: 80, UINT8: 75}


class TensorLayer(NamedTuple):
    base: launcher.Layer
    offset: Annotated[Array, CType.pointer("const int")]  # OFFSET_INT8 has one for each channel.
    # Padding is read as 0, not as the source's zero point. So for uint8 there is a row of `bias`
    # for each way that a window can cross the border, and the rows are this far apart.
    border_pitch: int
    panels: Divisor  # This counts those of a group.
    line: Divisor  # This counts the pixels in a line of the result.
    lines: Divisor  # This counts the lines in an image.


def refusal(p: Problem, traits: Traits, slices: int, together: int = 1) -> str | None:
    """For a kernel whose sums have `slices`, which if split it takes `together` at a time."""
    if traits.capability < _LEAST_CAPABILITY[p.dtype]:
        return "tensor cores take float32 and bfloat16 from Ampere on, and the rest from Turing on"
    if not p.quantised and slices > (MOST_SPLIT_TERMS * together if is_split(p) else MOST_TERMS):
        return "its running sums would be too long to be accurate"
    crossings = (2 * p.y.taps + 1) * (2 * p.x.taps + 1) * (p.quantised and _is_padded(p))
    if 4 * crossings * p.groups * round_up(p.group_out, 128) > MOST_BIAS_BYTES:
        return "its table of biases for the border would be too large"
    if max(p.pixels, p.batch * p.y.size * p.x.size) > MOST_PIXELS:
        return "it takes fewer than 2**31 pixels"
    return None


def formats(p: Problem) -> tuple[str, ...]:
    """The one that it has. For bytes, the weights decide between two."""
    return ("TF32",) if p.dtype == FLOAT32 and p.precision == "fast" else _FORMATS[p.dtype]


def is_split(p: Problem) -> bool:
    return formats(p) == ("TF32X3",)


def slices_of_tap(p: Problem) -> int:
    return ceil_div(p.group_in * p.dtype.itemsize, SLICE)


def slice_bytes(p: Problem, width: int) -> int:
    """Of the weights."""
    return width * SLICE * (2 if is_split(p) else 1)


def products(p: Problem) -> int:
    """The instructions for a slice."""
    return 3 if is_split(p) else 1


def epilogue(p: Problem, prefix: str, outputs: float) -> dict[str, float]:
    """The work on so many outputs, for the cost model. bfloat16 costs what float16 does."""
    return {
        f"{prefix}_{FLOAT16 if p.dtype == BFLOAT16 else p.dtype}": outputs,
        f"{prefix}_planar": outputs * (not p.channels_last),
        f"{prefix}_unaligned": outputs
        * (p.channels_last and p.group_out * p.dtype.itemsize % PIECE > 0),
    }


class Panel(NamedTuple):
    """The output channels of a tile, and of one warp in it."""

    width: int
    warp_width: int

    def run(self, p: Problem) -> int:
        """The channels that a thread stores at once."""
        return min(PIECE // p.dtype.itemsize, (self.warp_width & -self.warp_width) // 4)

    def source(self, file: str, p: Problem, form: str, **defines: object) -> Source:
        return launcher.source(file, p, FORMAT=form, BN=self.width, RUN=self.run(p), **defines)


def tensor_layer(
    p: Problem, param: Param, device: "CudaDevice", panel: Panel,
    order: Callable[[np.ndarray], np.ndarray], line: int,
) -> tuple[str, TensorLayer]:  # fmt: skip
    """Pack the constants, and return the number format and the layer.

    `order` turns (groups, out, taps, in) into (groups, out, depth), a whole number of slices.
    `line` is how many pixels the kernel counts in a line of the result.
    """
    width, run = panel.width, panel.run(p)

    def upload() -> tuple[str, Array, Array]:
        weight, offsets = packing.rounded_weight(p, param).transpose(0, 1, 3, 2), None
        if p.quantised:  # the least shift that brings a channel's weights into int8
            shift = np.clip(0, weight.max((2, 3)) - 127, weight.min((2, 3)) + 128)
            weight = (weight - shift[..., None, None]).astype(np.int8)
            if shift.any():
                offsets = device.constant(packing.per_channel(p, shift, width, np.int32))
        weights = param._constant(device, _slices(_planes(p, order(weight)), width, run))
        return formats(p)[offsets is not None], weights, offsets

    crossings = _crossings(p, param)

    def upload_constants() -> list[Array]:
        bias, factor = packing.bias_and_factor(p, param, width)
        if param.quant:
            bias = bias - _zero_point_sums(p, param, crossings, width)
        return [param._constant(device, a) for a in (bias, factor)]

    form, weights, offsets = param._pack((order, width, run, p.dtype, device), upload)
    constants = param._pack((tensor_layer, width, crossings, device), upload_constants)
    panels = ceil_div(p.group_out, width)
    border_pitch = p.groups * panels * width * (len(crossings[0]) > 1)
    layer, sizes = launcher.layer(p, weights, *constants), map(divisor, (panels, line, p.y.out))
    return form, TensorLayer(layer, offsets, border_pitch, *sizes)


def filled(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """With zeros, to a multiple of that many along an axis."""
    spare = [(0, 0)] * array.ndim
    spare[axis] = 0, -array.shape[axis] % multiple
    return np.pad(array, spare) if spare[axis][1] else array


def by_tap(weight: np.ndarray) -> np.ndarray:
    """The order in which each tap has whole slices of its own."""
    return filled(weight, 3, SLICE // weight.itemsize).reshape(*weight.shape[:2], -1)


def _planes(p: Problem, matrix: np.ndarray) -> list[np.ndarray]:
    if p.dtype != FLOAT32:
        return [matrix]
    head = _to_tf32(matrix)
    if not is_split(p):
        return [head]
    return [head, _to_tf32(np.subtract(matrix, head, np.zeros_like(head), where=np.isfinite(head)))]


def _to_tf32(values: np.ndarray) -> np.ndarray:
    """Rounded, or cut off where that would overflow."""
    bits, kept = values.view(np.uint32), np.uint32(0xFFFFE000)
    with np.errstate(invalid="ignore"):
        rounded = np.where(np.abs(values) < 3.4e38, bits + np.uint32(0x1000), bits) & kept
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


def _slices(planes: list[np.ndarray], width: int, run: int) -> np.ndarray:
    """(groups, panels, slices, planes, width / 8, 2, 8) pieces: matrices of 8 channels by a piece.

    A thread holds a pair of columns in each 8, so the channels are shuffled to make those a run.
    """
    column, span = np.arange(width), 4 * run
    channel = column // span * span + column % 8 // 2 * run + column % span // 8 * 2 + column % 2
    stacked = np.stack([filled(plane, 1, width) for plane in planes])
    pieces = np.ascontiguousarray(stacked).view(f"V{PIECE}")
    count, groups, _, depth = pieces.shape
    pieces = pieces.reshape(count, groups, -1, width, depth)[:, :, :, channel]
    pieces = pieces.reshape(count, groups, -1, width // 8, 8, depth // 2, 2)
    return np.ascontiguousarray(pieces.transpose(1, 2, 5, 0, 3, 6, 4)).view(stacked.dtype)


Ranges = tuple[tuple[int, int], ...]


def _crossings(p: Problem, param: Param) -> tuple[Ranges, Ranges]:
    """For each axis and each value of the kernel's `crossing`, the taps inside the image."""
    if not (param.quant and param.quant.src[1]) or not _is_padded(p):
        return ((0, p.y.taps),), ((0, p.x.taps),)
    return _ranges(p.y), _ranges(p.x)


def _is_padded(p: Problem) -> bool:
    return any(axis.padded > axis.size for axis in (p.y, p.x))


def _ranges(axis: Axis) -> Ranges:
    edges = np.array([[0], [axis.size]])
    corners = (edges - np.arange(axis.taps + 1) * axis.dilation).ravel()  # where a range changes
    first, end = np.clip(-((corners - edges) // axis.dilation), 0, axis.taps)
    ranges = np.zeros((2 * axis.taps + 1, 2), int)
    ranges[first + end] = np.stack([first, end], 1)
    return tuple(map(tuple, ranges.tolist()))


def _zero_point_sums(
    p: Problem, param: Param, crossings: tuple[Ranges, Ranges], width: int
) -> np.ndarray:
    """(crossings, channels): what the source's zero point adds to a sum, modulo 2³²."""
    assert param.quant
    taps = (
        packing.rounded_weight(p, param).sum(2, np.int64).reshape(p.groups, -1, p.y.taps, p.x.taps)
    )
    below = np.pad(taps.cumsum(2).cumsum(3), ((0, 0), (0, 0), (1, 0), (1, 0)))
    (top, bottom), (left, right) = (np.transpose(ranges) for ranges in crossings)
    rows = below[:, :, bottom] - below[:, :, top]
    sums = filled((rows[..., right] - rows[..., left]) * param.quant.src[1], 1, width)
    return sums.reshape(p.groups * round_up(p.group_out, width), -1).T.astype(np.int32)
