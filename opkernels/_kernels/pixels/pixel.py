"""This module composes a conversion's formula: read the samples, transform, and pick the channels.

It is the one definition of every colour conversion. The reference calls it with arrays, and the
kernels trace it: see _core/expressions.py.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opkernels._core.dtypes import DType
from opkernels._core.expressions import FLOAT, INT, Number, Value, node
from opkernels._kernels.pixels import matrix, sampling, spaces
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import Component
from opkernels._kernels.pixels.sampling import Load, Sum

Fetch = Callable[[int, Number, Number, int], Number]
_GREEN_BITS = {"565": 6, "555": 5}


def number_of(dtype: DType) -> np.dtype:
    """Return the dtype that a formula holds samples in."""
    return FLOAT if dtype.kind == "f" else INT


def sample(c: Conversion, name: str, operands: Sequence[Value], setting: tuple[int, ...]) -> Value:
    """Return an input of a traced formula that stands for a sample of the source."""
    return node(name, operands, number_of(c.dtype), (0, (1 << 8 * c.dtype.itemsize) - 1), setting)


def stored(c: Conversion, load: Load, part: Component, y: Number, x: Number) -> Number:
    """Return the result's sample of `part` at pixel (y, x), from the samples as they are stored.

    An integer has yet to be saturated to the result's dtype.
    """
    src, dst = c.src, c.dst

    def significant(*place: Number) -> Number:
        raw = load(*place)
        if src.bits % 8 == 0:
            return raw
        return raw >> src.shift if src.shift else np.minimum(raw, src.white(c.dtype))

    value = _channel(c, significant, part, y, x)
    return np.clip(value, 0, dst.white(c.result)) * (1 << dst.shift) if dst.bits % 8 else value


def saturated(value: Number, dtype: DType) -> Number:
    return value if dtype.kind == "f" else np.clip(value, 0, int(np.iinfo(dtype).max))


def colour(
    c: Conversion, fetch: Fetch, size: tuple[Number, Number], y: Number, x: Number
) -> list[Number]:
    """Return the saturated channels of any one pixel of a frame of `size`.

    `fetch(plane, row, start, offset)` gives the sample at `start + offset` in a row.
    """
    height, width = size
    if c.src.mosaic:  # As in OpenCV, the outermost pixels repeat their neighbours' colours.
        y, x = np.clip(y, 1, height - 2), np.clip(x, 1, width - 2)

    def load(part: Component, row: Number, column: Number) -> Number:
        if c.chroma == "linear" or c.dst.x_shift:
            row = np.clip(row, 0, (height - 1) >> part.y_shift)
            column = np.clip(column, 0, (width - 1) >> part.x_shift)
        return fetch(part.plane, row, column * part.step, part.offset)

    return [saturated(stored(c, load, part, y, x), c.result) for part in c.dst.components]


def _channel(c: Conversion, load: Load, part: Component, y: Number, x: Number) -> Number:
    src, dst, name = c.src, c.dst, part.name
    parts = {each.name: each for each in src.components}

    @functools.cache
    def channel(name: str) -> Sum:
        return sampling.resampled(c, load, parts[name], part, y, x)

    def channels(names: str) -> list[Number]:
        return [channel(each).total for each in names]

    if src.model in _GREEN_BITS:
        values = spaces.unpacked_bits(_GREEN_BITS[src.model], *channels(src.channels))
        return _from_colours(c, dict(zip("RGBA", values, strict=True)), name)
    if name == "0" or (name == "A" and "A" not in parts):
        return dst.white(c.result)
    if src.mosaic:
        near = sampling.Neighbours.of(c, load, y, x)
        if c.like_opencv and dst.model == "GRAY":
            return matrix.gray_of_mosaic(near, c.dtype)
        return _from_colours(c, sampling.demosaiced(near, src.model == "BAYER_EA"), name)
    if src.model in spaces.SPACES:
        return spaces.to_rgb(src.model, channels(src.channels))["RGB".index(name)]
    if dst.model in spaces.SPACES:
        return spaces.from_rgb(dst.model, channels("RGB"))[part.offset]
    if dst.model in _GREEN_BITS:
        rgb = channels("LLL" if src.model == "GRAY" else "RGB")
        return spaces.packed_bits(_GREEN_BITS[dst.model], rgb, *channels("A" * ("A" in parts)))[
            part.offset
        ]
    if "PREMULTIPLIED" in (src.model, dst.model) and name != "A":
        scale = spaces.premultiplied if src.model == "RGB" else spaces.unpremultiplied
        return scale(*channels(name + "A"))
    return _linear(c, channel, name)


def _from_colours(c: Conversion, colours: dict[str, Number], name: str) -> Number:
    return _linear(
        c._replace(src=c.src._replace(model="RGB")), lambda each: Sum(colours[each]), name
    )


def _linear(c: Conversion, channel: matrix.Channel, name: str) -> Number:
    models = c.src.model, c.dst.model
    in_opencv = c.like_opencv and c.chroma == "nearest" and not (c.matrix or c.range)
    if not in_opencv or (c.src.is_video and c.src.bits > 8):
        return matrix.by_standard(c, channel, name)
    if name == "A" or c.src.model == c.dst.model:
        return channel(name).total
    if c.src.model == "GRAY" or models == ("YUV", "GRAY"):
        return channel(c.src.channels[0]).total
    return matrix.like_opencv(c, channel, name)
