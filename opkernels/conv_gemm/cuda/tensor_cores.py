"""This module packs weights and biases for the kernels that use kernels_cuda/gemm/tensor.cuh."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

from opkernels._backends import scalar_code
from opkernels._backends.cuda.arguments import Divisor, address, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.sources import Source
from opkernels._core.structs import CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.formats import PIECE, SLICE, formats_of, why_not
from opkernels._kernels.conv.layout import Layout, padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

MAX_PIXELS = 2**31 - 2**16
MAX_BIAS_BYTES = 8 << 20


class TensorLayer(NamedTuple):
    base: launcher.Layer
    offset: Annotated[Array, CType.pointer("const int")]  # one per channel, for OFFSET_INT8
    # Padding is read as 0, not as the source's zero point. So for uint8 there is a row of `bias`
    # for each way that a window can cross the border, and the rows are this far apart.
    border_pitch: int
    panels: Divisor  # panels in a group
    line: Divisor  # pixels in a line of the result
    lines: Divisor  # lines in an image of the result


class PrologueOperands(NamedTuple):
    scale: Annotated[Array, CType.pointer("const void")]
    shift: Annotated[Array, CType.pointer("const float")]


def sources_of(src: Array) -> tuple[int, ...]:
    """Return the addresses of the source and of a prologue's operands, which may be null."""
    return (*map(address, src), 0)[:3] if isinstance(src, tuple) else (src.data.ptr, 0, 0)


def refusal(p: Problem, traits: Traits, slices: int, together: int = 1) -> str | None:
    """Return why the tensor cores cannot run the problem, or None. See `why_not`."""
    if reason := why_not(p.dtype, p.precision, traits, slices, together):
        return reason
    if p.prologue and p.group_in * p.dtype.itemsize % PIECE:
        return f"a prologue needs pixels that are a multiple of {PIECE} bytes"
    if p.quantised and not p.is_plain:
        return "it takes uint8 in one or two dimensions, with zeros as padding"
    crossings = (2 * p.y.taps + 1) * (2 * p.x.taps + 1) * (p.quantised and _is_padded(p))
    if 4 * crossings * p.groups * round_up(p.group_out, 128) > MAX_BIAS_BYTES:
        return "its table of biases for the border would be too large"
    if max(p.pixels, p.batch * p.z.size * p.y.size * p.x.size) > MAX_PIXELS:
        return "it takes fewer than 2**31 pixels"
    return None


def formats(p: Problem) -> tuple[str, ...]:
    return formats_of(p.dtype, p.precision)


def is_tf32x3(p: Problem) -> bool:
    return formats(p) == ("TF32X3",)


def slices_per_tap(p: Problem) -> int:
    return ceil_div(p.group_in * p.dtype.itemsize, SLICE)


def slice_bytes(p: Problem, width: int) -> int:
    """Return the bytes in one slice of the weights of `width` channels."""
    return width * SLICE * (2 if is_tf32x3(p) else 1)


def products(p: Problem) -> int:
    """Return the number of MMA instructions for each slice."""
    return 3 if is_tf32x3(p) else 1


def stores_pairs(p: Problem) -> bool:
    """Return whether two neighbouring pixels of a channel always make one aligned word."""
    return not p.channels_last and p.dtype.itemsize == 2 and p.x.out % 2 == 0


def epilogue(p: Problem, prefix: str, outputs: float, kept: bool = False) -> dict[str, float]:
    """Return the epilogue's cost features for `outputs` outputs. bfloat16 counts as float16.

    `kept` says that the bias and the factors are in registers.
    """
    return {
        f"{prefix}_{'kept' if kept else FLOAT16 if p.dtype == BFLOAT16 else p.dtype}": outputs,
        f"{prefix}_activation": outputs * costs.activation_size(p.activation),
        f"{prefix}_residual": outputs * (p.residual_last and not p.quantised),
        f"{prefix}_bytes": outputs * p.adds_bytes,
        f"{prefix}_planar": outputs * (not p.channels_last and not stores_pairs(p)),
        f"{prefix}_pairs": outputs * stores_pairs(p),
        f"{prefix}_unaligned": outputs
        * (p.channels_last and p.group_out * p.dtype.itemsize % PIECE > 0),
    }


class Panel(NamedTuple):
    """A panel is the output channels of one tile, of which each warp computes `warp_width`."""

    width: int
    warp_width: int

    def run(self, p: Problem) -> int:
        """Return the number of channels that a thread stores at once."""
        return min(PIECE // p.dtype.itemsize, (self.warp_width & -self.warp_width) // 4)

    def in_packs(self, p: Problem) -> bool:
        return p.channels_last and p.group_out % self.run(p) == 0

    def source(self, file: str, p: Problem, form: str, line: int = 0, **defines: object) -> Source:
        """Return a build. `line` is the length of a line of outputs, if the kernel pads it."""
        defines |= scalar_code.prologue_defines("cuda", p.prologue)
        defines["IN_PACKS"] = self.in_packs(p)
        defines["IN_PAIRS"] = stores_pairs(p) and line % 2 == 0
        return launcher.source(file, p, FORMAT=form, BN=self.width, RUN=self.run(p), **defines)


def tensor_layer(
    p: Problem, param: Param, device: "CudaDevice", panel: Panel,
    order: Callable[[np.ndarray, int], np.ndarray], line: int,
) -> tuple[str, TensorLayer]:  # fmt: skip
    """Pack the constants, and return the number format and the layer.

    `order` turns `packing.tap_major(p)` and the bytes in a weight into the table of the depth,
    which is a whole number of slices. `line` is how many pixels the kernel counts in a line of the
    result.
    """
    width, run = panel.width, panel.run(p)

    def upload() -> tuple[str, Array, Array]:
        layout = _layout(p, order(packing.tap_major(p), p.dtype.itemsize), width, run)
        if not p.quantised:
            return formats(p)[0], param._constant(device, "weight", layout, p), None
        weight, offsets = packing.matrix(p, param), None
        if (shift := packing.shifts_into_int8(weight[None, ..., None])[0]).any():
            offsets = device.constant(packing.per_channel(p, shift, width, np.int32))
        weights = device.constant(layout.pack((weight - shift[:, None]).astype(np.int8)))
        return formats(p)[offsets is not None], weights, offsets

    crossings = _crossings(p)

    def upload_constants() -> list[Array]:
        if not param.quant:
            return packing.channel_constants(p, param, device, width)
        bias, factor = packing.bias_and_scale(p, param, width)
        bias = bias - _zero_point_sums(p, param, crossings, width)
        return [device.constant(bias), device.constant(factor), packing.table(p, device)]

    form, weights, offsets = param._pack((order, width, run, p.dtype, device), upload)
    constants = param._pack((tensor_layer, width, crossings, device), upload_constants)
    panels = ceil_div(p.group_out, width)
    border_pitch = p.groups * panels * width * (len(crossings[0]) > 1)
    layer = launcher.layer(p, param, (weights, *constants))
    return form, TensorLayer(layer, offsets, border_pitch, *map(divisor, (panels, line, p.y.out)))


def by_tap(taps: np.ndarray, itemsize: int) -> np.ndarray:
    """Order the depth by tap, with each tap padded to whole slices."""
    return padded(taps, SLICE // itemsize).ravel()


def _layout(p: Problem, depth: np.ndarray, width: int, run: int) -> Layout:
    """Lay out each slice of a panel as core matrices, of 8 channels by one 16-byte piece.

    A thread holds two of every 8 MMA columns, so the channels are permuted to make a thread's
    channels consecutive.
    """
    column, span = np.arange(width), 4 * run
    channel = column // span * span + column % 8 // 2 * run + column % span // 8 * 2 + column % 2
    return Layout(
        packing.panel_rows(p, width)[:, channel].reshape(-1, width // 8, 8),
        depth.reshape(-1, SLICE // PIECE, PIECE // p.dtype.itemsize),
        np.int8 if p.quantised else p.dtype,
        (p.dtype == FLOAT32) + is_tf32x3(p),
    )


Ranges = tuple[tuple[int, int], ...]


def _crossings(p: Problem) -> tuple[Ranges, Ranges]:
    """Return the range of taps inside the image, for each axis and each value of `crossing`.

    `crossing` is the function in kernels_cuda/gemm/tensor.cuh.
    """
    if not has_border_biases(p):
        return ((0, p.y.taps),), ((0, p.x.taps),)
    return _ranges(p.y), _ranges(p.x)


def has_border_biases(p: Problem) -> bool:
    return bool(p.src_zero) and _is_padded(p)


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
    """Return what the source's zero point adds to each accumulator, modulo 2³².

    The result's shape is (crossings, channels).
    """
    taps = (
        packing.rounded_weight(p, param).sum(2, np.int64).reshape(p.groups, -1, p.y.taps, p.x.taps)
    )
    below = np.pad(taps.cumsum(2).cumsum(3), ((0, 0), (0, 0), (1, 0), (1, 0)))
    (top, bottom), (left, right) = (np.transpose(ranges) for ranges in crossings)
    rows = below[:, :, bottom] - below[:, :, top]
    sums = (rows[..., right] - rows[..., left]) * p.src_zero
    sums = np.pad(sums, ((0, 0), (0, -p.group_out % width), (0, 0), (0, 0)))
    return sums.reshape(p.groups * round_up(p.group_out, width), -1).T.astype(np.int32)
