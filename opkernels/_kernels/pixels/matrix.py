"""These formulas are the linear colour transforms: the standards' YCbCr, and OpenCV's own.

Each takes a function that gives a source channel by name, and returns one channel of the result.
The caller saturates integers.
"""

from collections.abc import Callable, Sequence

import numpy as np

from opkernels._core.dtypes import DType
from opkernels._core.expressions import FLOAT, Number, dot, rounded
from opkernels._kernels.pixels.conversion import STANDARDS, Conversion
from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.sampling import Neighbours, Sum

Channel = Callable[[str], Sum]
RGB_TO_XYZ = (
    (0.412453, 0.357580, 0.180423),
    (0.212671, 0.715160, 0.072169),
    (0.019334, 0.119193, 0.950227),
)
XYZ_TO_RGB = (
    (3.240479, -1.53715, -0.498535),
    (-0.969256, 1.875991, 0.041556),
    (0.055648, -0.204043, 1.057311),
)
_LUMA = 0.299, 0.587, 0.114

# OpenCV rounds its fixed-point constants in its own ways, so bit-exact results need its numbers.
# Each table is a shift, then the rows for (Y, U, V) from (R, G, B), or (R, G, B) from (Y, U, V).
_GRAY = 15, (9798, 19235, 3735)
_DECODE = 20, (1220542, 0, 1673527), (1220542, -409993, -852492), (1220542, 2116026, 0)
_ENCODE_420 = 20, (269484, 528482, 102760), (-155188, -305135, 460324), (460324, -385875, -74448)
_ENCODE_422 = 14, (4211, 8258, 1606), (-1212, -2384, 3596), (3596, -3015, -582)  # on sums of pairs
# OpenCV's three-channel modes encode U and V by scaling B - Y and R - Y. They decode with the
# weights of U and V in each of R, G and B.
_ENCODE_444 = {"YUV": {"U": 0.492, "V": 0.877}, "YCRCB": {"U": 0.564, "V": 0.713}}
_DECODE_444 = {
    "YUV": {"R": (0, 1.140), "G": (-0.395, -0.581), "B": (2.032, 0)},
    "YCRCB": {"R": (0, 1.403), "G": (-0.344, -0.714), "B": (1.773, 0)},
}
_TOLERANCE = 0.125  # of the result's unit, for the rounding of fixed-point weights
_OVERSHOOT = 2  # A chroma filter's sum is at most this many times its gain times white.


def _fixed(
    weights: Sequence[float],
    values: Sequence[Number],
    shift: int,
    before: Sequence[float] = (0, 0, 0),
    after: float = 0,
) -> Number:
    """Return weights · (values - before) / 2^shift + after, rounded to the nearest integer."""
    offset = after * (1 << shift) - sum(w * b for w, b in zip(weights, before, strict=False))
    return dot(weights, values, offset + (1 << shift >> 1)) >> shift


def _weighted(weights: Sequence[float], values: Sequence[Number], shift: int) -> Number:
    """Return weights · values, in fixed point unless the values are floats."""
    if values[0].dtype == FLOAT:
        return dot(weights, values)
    return _fixed([round(w * (1 << shift)) for w in weights], values, shift)


def like_opencv(c: Conversion, channel: Channel, name: str) -> Number:
    """Return a channel of a conversion between two of RGB, YUV, XYZ and gray."""
    src, dst, floats = c.src, c.dst, c.dtype.kind == "f"
    values = [channel(each).total for each in src.model]
    row = "L" if dst.model == "GRAY" else dst.model
    index = row.index(name)
    if src.x_shift:
        values[0] = np.maximum(values[0], 16) - 16
        return _fixed(_DECODE[1:][index], values, _DECODE[0], (0, 128, 128))
    if dst.x_shift:
        table = _ENCODE_420 if dst.y_shift else _ENCODE_422
        return _fixed(table[1:][index], values, table[0], after=128 if index else 16)
    if "XYZ" in (src.model, dst.model):
        return _weighted((RGB_TO_XYZ if dst.model == "XYZ" else XYZ_TO_RGB)[index], values, 12)
    if dst.model == "GRAY":
        return dot(_LUMA, values) if floats else _fixed(_GRAY[1], values, _GRAY[0])

    middle = 0.5 if floats else 1 << 8 * c.dtype.itemsize - 1
    if src.model == "YUV":
        return values[0] + _weighted(
            _DECODE_444[src.name][name], [x - middle for x in values[1:]], 14
        )
    luma = _weighted(_LUMA, values, 14)
    if name == "Y":
        return luma
    difference, scale = values[2 if name == "U" else 0] - luma, _ENCODE_444[dst.name][name]
    if floats:
        return dot([scale], [difference], middle)
    return _fixed([round(scale * (1 << 14))], [difference], 14, after=middle)


def gray_of_mosaic(n: Neighbours, dtype: DType) -> Number:
    """Return the luma of the interpolated colours, which OpenCV rounds only once."""
    red, green, blue = (round(w * (1 << 14)) for w in _LUMA)
    row, column, own = n.left + n.right, n.above + n.below, n.own * 4
    bias = 1 << 15 if dtype.itemsize == 2 else 0  # This keeps a sum of 32 bits within int32.

    def coloured(weight: int, opposite: int) -> Number:
        if bias:
            return total((weight, green, green, opposite), (own, row, column, n.corners))
        return total((weight, green, opposite), (own, row + column, n.corners))

    def between(beside: int, above: int) -> Number:
        if bias:
            return total((2 * green, 2 * green, 2 * beside, 2 * above), (n.own, n.own, row, column))
        return total((green, 2 * beside, 2 * above), (own, row, column))

    def total(weights: Sequence[int], values: Sequence[Number]) -> Number:
        return _fixed(weights, values, 16, after=-bias) + bias

    return n.by_site(
        coloured(red, blue), between(red, blue), between(blue, red), coloured(blue, red)
    )


def by_standard(c: Conversion, channel: Channel, name: str) -> Number:
    """Return a channel of a conversion among RGB, a standard's YCbCr and gray, at any depths."""
    weights, sums, zeros = [], [], []
    source = c._replace(range=c.source_range or c.range)
    span, after = _levels(c, c.dst, c.result, name)
    for each, weight in _standard_weights(c, name).items():
        total, gain = channel(each)
        source_span, zero = _levels(source, c.src, c.dtype, each)
        if c.like_opencv and each == "Y" and zero and c.dtype.kind == "u":
            total, zero = np.maximum(total, int(zero)) - int(zero), 0
        weights.append(weight * span / source_span / gain)
        sums.append(Sum(total, gain))
        zeros.append(zero * gain)
    values = [each.total for each in sums]
    if not weights:
        return after
    if weights == [1] and zeros == [after]:
        return values[0]
    offset = after - sum(w * zero for w, zero in zip(weights, zeros, strict=True))
    if c.dtype.kind == "f":
        return dot(weights, values, offset)
    if (most := max(each.gain for each in sums)) > 1 and c.dtype.itemsize == 1:
        # With equal gains, all the weights fit in 16 bits at a fine enough scale.
        ratios = [most // each.gain for each in sums]
        sums = [Sum(each.total * r, most) for each, r in zip(sums, ratios, strict=True)]
        weights, zeros = np.divide(weights, ratios).tolist(), np.multiply(zeros, ratios).tolist()
        values = [each.total for each in sums]
    if (shift := _shift(c, weights, sums, zeros)) is None:
        return rounded(dot(weights, [x.astype(FLOAT) for x in values], offset))
    return _fixed([round(w * (1 << shift)) for w in weights], values, shift, zeros, after)


def _standard_weights(c: Conversion, name: str) -> dict[str, float]:
    """Return the weights of the source's channels, for signals from 0 to 1 or from -½ to ½."""
    kr, kb = STANDARDS[c.matrix or "bt601"]
    kg, red, blue = 1 - kr - kb, 2 - 2 * kr, 2 - 2 * kb
    if name == "A" or c.src.model == c.dst.model:
        return {name: 1}
    if c.src.model == "GRAY":
        return {} if name in "UV" else {"L": 1}
    if c.src.model == "YUV":
        chroma = {
            "R": {"V": red},
            "G": {"U": -blue * kb / kg, "V": -red * kr / kg},
            "B": {"U": blue},
        }
        return {"Y": 1, **chroma.get(name, {})}
    luma = {"R": kr, "G": kg, "B": kb}
    if name in "YL":
        return luma
    own, scale = ("B", blue) if name == "U" else ("R", red)
    return {each: ((each == own) - weight) / scale for each, weight in luma.items()}


def _levels(c: Conversion, fmt: Format, dtype: DType, name: str) -> tuple[float, float]:
    """Return the span of a channel's samples, and the sample that stands for zero."""
    white, video = fmt.white(dtype), c.src.is_video or c.dst.is_video
    step = 1 / 255 if dtype.kind == "f" else (white + 1) // 256
    is_luma = name == "Y" or (name == "L" and fmt is c.dst and c.src.model in ("RGB", "BAYER"))
    limited = not fmt.is_jpeg and (c.range == "limited" or (c.range is None and video))
    if name in "UV":
        return 224 * step if limited else white, 0.5 if dtype.kind == "f" else 128 * step
    return (219 * step, 16 * step) if is_luma and limited else (white, 0)


def _shift(c: Conversion, weights: list[float], sums: list[Sum], zeros: list[float]) -> int | None:
    """Return the fractional bits of fixed-point weights, or None if int32 is too coarse."""
    white, largest = c.src.white(c.dtype), max(map(abs, weights))
    reaches = [white * gain * (_OVERSHOOT if gain > 16 else 1) for _, gain in sums]
    if c.chroma == "nearest" and c.dtype.itemsize == c.result.itemsize == 1:
        # The weights that multiply 4:2:2's sums of pairs must fit in 16 bits.
        return 15 if c.dst.x_shift > c.dst.y_shift else 20
    if c.chroma == "nearest" and (white, c.dst.white(c.result), c.dst.model) in (
        (1023, 65535, "RGB"),
        (1023, 65535, "GRAY"),
    ):
        return 13
    # Weights of 16 bits suit x86's multiply-add, and each partial sum must fit in 32.
    bound = 2 * sum(abs(w) * reach for w, reach in zip(weights, reaches, strict=True))
    shift = int(np.log2(min(32767 / largest, 2**31 / (bound + c.dst.white(c.result) + 1))))
    errors = (abs(round(w * 2**shift) / 2**shift - w) for w in weights)
    spans = (max(reach - zero, zero) for reach, zero in zip(reaches, zeros, strict=True))
    return shift if sum(e * s for e, s in zip(errors, spans, strict=True)) <= _TOLERANCE else None
