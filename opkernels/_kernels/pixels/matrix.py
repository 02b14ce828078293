"""This module builds the colour matrix between two formats, which is compiled into the kernels."""

from typing import NamedTuple

import numpy as np

from opkernels._core.dtypes import DType
from opkernels._core.param import one_of
from opkernels._kernels.pixels.formats import PAIRS, Format

STANDARDS = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
}  # Kr, Kb
RANGES = ("limited", "full")

# OpenCV rounds its fixed-point constants in its own ways, so bit-exact results need its numbers.
# Each table is a shift, then the rows for (Y, U, V) from (R, G, B), or (R, G, B) from (Y, U, V).
_GRAY = 15, (9798, 19235, 3735)
_DECODE = 20, (1220542, 0, 1673527), (1220542, -409993, -852492), (1220542, 2116026, 0)
_ENCODE_420 = 20, (269484, 528482, 102760), (-155188, -305135, 460324), (460324, -385875, -74448)
_ENCODE_422 = 14, (4211, 8258, 1606), (-1212, -2384, 3596), (3596, -3015, -582)  # on sums of pairs
# OpenCV's three-channel modes encode U and V by scaling B - Y and R - Y. They decode with four
# weights: that of V in R, those of U and V in G, and that of U in B.
_ENCODE_444 = {"YUV": (0.492, 0.877), "YCRCB": (0.564, 0.713)}
_DECODE_444 = {"YUV": (1.140, -0.395, -0.581, 2.032), "YCRCB": (1.403, -0.344, -0.714, 1.773)}


class Row(NamedTuple):
    """A row computes one output channel of a colour matrix.

    The output is (weights · inputs + feedback · the first output + offset) >> shift, saturated.
    Floats are neither shifted nor saturated. A weight of 0 ignores its input, even a NaN.
    """

    weights: tuple[float, ...]
    offset: float = 0
    shift: int = 0
    feedback: int = 0

    @property
    def is_copy(self) -> bool:
        """Return whether this row only copies one input, or yields a constant."""
        used = [weight for weight in self.weights if weight]
        return not self.shift and (not used or (used == [1] and not self.offset))


class Matrix(NamedTuple):
    """A colour matrix has a row per destination channel and a weight per source channel.

    Both follow their format's channel order. The chroma rows of a 4:2:0 result read the top-left
    pixel of each 2×2 block, and those of a 4:2:2 result read the sum of each pair of pixels.
    """

    rows: tuple[Row, ...]
    floor: int = 0  # the lower bound to which the first input is clamped


def checked_standard(
    src: Format, dst: Format, matrix: str | None, range: str | None
) -> dict[str, str | None]:
    """Check that `matrix` and `range` are known and apply to this conversion, and return them."""
    one_of("matrix", matrix, (None, *STANDARDS))
    one_of("range", range, (None, *RANGES))
    if (matrix or range) and src.model in (dst.model, "GRAY"):
        raise ValueError(
            f"matrix and range must be None from {src.name} to {dst.name},"
            " which only moves channels"
        )
    return {"matrix": matrix, "range": range}


def between(
    src: Format, dst: Format, dtype: DType, standard: str | None, range: str | None
) -> Matrix:
    """Return the colour matrix from `src` to `dst`.

    It reproduces OpenCV's arithmetic, unless a standard or a range is named, or OpenCV lacks the
    format.
    """
    floor = 0
    if standard or range or src.bits > 8:
        limited = range == "limited" or (range is None and (src.subsampled or dst.subsampled))
        rows = _standard_rows(src, dst, dtype, STANDARDS[standard or "bt601"], limited)
        if limited and src.model == "YUV" and dtype.kind == "u":
            floor = 16 << src.bits - 8
    elif src.model in (dst.model, "GRAY") or (src.model, dst.model) == ("YUV", "GRAY"):
        rows = {}  # Every channel is a copy or a constant.
    else:
        rows = _opencv_rows(src, dst, dtype)
        floor = 16 * src.subsampled
    inputs = {"YUV": "YUV", "RGB": "RGB", "GRAY": "L"}[src.model]

    def row(channel: str) -> Row:
        if channel in rows:
            weights = dict(zip(inputs, rows[channel].weights, strict=True))
            return rows[channel]._replace(weights=tuple(weights.get(c, 0) for c in src.channels))
        if channel == "A" and "A" not in src.channels:
            return Row((0,) * len(src.channels), offset=_white(dtype))
        copied = channel if channel in src.channels else src.channels[0]
        return Row(tuple(int(c == copied) for c in src.channels))

    number = float if dtype.kind == "f" else int
    typed = (
        r._replace(weights=tuple(map(number, r.weights)), offset=number(r.offset))
        for r in map(row, dst.channels)
    )
    return Matrix(tuple(typed), floor)


def _white(dtype: DType) -> int:
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _fixed(weights: np.ndarray, shift: int) -> np.ndarray:
    return np.rint(weights * (1 << shift)) if shift else weights


def _affine(
    names: str, shift: int, weights: np.ndarray, before: tuple[float, ...], after: tuple[float, ...]
) -> dict[str, Row]:
    """Return rows for weights · (inputs - before) + after, rounded to nearest unless shift is 0."""
    offsets = np.multiply(after, 1 << shift) - (weights * before).sum(1) + ((1 << shift) >> 1)
    return {
        n: Row(tuple(w), o, shift)
        for n, w, o in zip(names, weights.tolist(), offsets.tolist(), strict=False)
    }


def _standard_rows(
    src: Format, dst: Format, dtype: DType, constants: tuple[float, float], limited: bool
) -> dict[str, Row]:
    kr, kb = constants
    kg = 1 - kr - kb
    step, top = 1 << src.bits - 8, (1 << src.bits) - 1
    spans = np.array([219 * step, 224 * step, 224 * step] if limited else [top] * 3, float)
    zeros: tuple[float, ...] = (16 * step * limited, 128 * step, 128 * step)
    shift = {"uint8": 20, "uint16": 13}.get(dtype.name, 0)  # the largest that fits int32
    if dst.layout == PAIRS:
        shift = 15  # The weights that multiply sums of two bytes must fit in 16 bits.
    if dtype.kind == "f":
        spans, zeros = spans / 255, (zeros[0] / 255, 0.5, 0.5)

    if src.model == "RGB":
        luma = np.array([kr, kg, kb])
        forward = np.array(
            [luma, ([0, 0, 1] - luma) / (2 - 2 * kb), ([1, 0, 0] - luma) / (2 - 2 * kr)]
        )
        weights = forward * spans[:, None] / _white(dtype)
        weights[1:] /= 1 + (dst.layout == PAIRS)
        names = "L" if dst.model == "GRAY" else "YUV"
        return _affine(names, shift, _fixed(weights, shift), (0, 0, 0), zeros)
    r, b = 2 - 2 * kr, 2 - 2 * kb
    backward = np.array([[1, 0, r], [1, -b * kb / kg, -r * kr / kg], [1, b, 0], [1, 0, 0]])
    return _affine("RGBL", shift, _fixed(backward / spans * _white(dtype), shift), zeros, (0,) * 4)


def _opencv_rows(src: Format, dst: Format, dtype: DType) -> dict[str, Row]:
    if src.subsampled:
        return _affine("RGB", _DECODE[0], np.array(_DECODE[1:]), (16, 128, 128), (0, 0, 0))
    if dst.subsampled:
        table = _ENCODE_422 if dst.layout == PAIRS else _ENCODE_420
        return _affine("YUV", table[0], np.array(table[1:]), (0, 0, 0), (16, 128, 128))

    kr, kb = STANDARDS["bt601"]
    luma, floats = np.array([kr, 1 - kr - kb, kb]), dtype.kind == "f"
    if dst.model == "GRAY":
        shift, weights = (0, luma) if floats else _GRAY
        return _affine("L", shift, np.array([weights]), (0, 0, 0), (0,))

    shift, middle = (0, 0.5) if floats else (14, 128)
    if src.model == "YUV":
        rv, gu, gv, bu = _DECODE_444[src.name]
        backward = _fixed(np.array([[1, 0, rv], [1, gu, gv], [1, bu, 0]]), shift)
        return _affine("RGB", shift, backward, (0, middle, middle), (0, 0, 0))
    u, v = _ENCODE_444[dst.name]
    forward = np.array([luma, [0, 0, u], [v, 0, 0]])
    if floats:
        forward[1:] -= np.outer([u, v], luma)
    rows = _affine("YUV", shift, _fixed(forward, shift), (0, 0, 0), (0, middle, middle))
    if not floats:  # OpenCV subtracts the rounded luma, so the first output is fed back.
        for name, weight in zip("UV", _fixed(np.array([u, v]), shift), strict=True):
            rows[name] = rows[name]._replace(feedback=-int(weight))
    return rows
