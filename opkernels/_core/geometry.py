"""This module describes the geometry of a sliding window, for convolution and pooling."""

from typing import Any, NamedTuple

import numpy as np

from opkernels._core.integers import ceil_div, is_sequence, pair

Pair = tuple[int, int]
# A border says what lies outside an array. Device code knows it by its position here.
BORDERS = ("zeros", "reflect", "replicate", "circular", "symmetric")


class Axis(NamedTuple):
    """An axis describes a sliding window along one axis of its input."""

    size: int  # the input's size, without padding
    taps: int = 1  # the filter's size
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def reach(self) -> int:
        """Return how many input pixels one window spans, including its dilation."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def out(self) -> int:
        size, taps, stride, dilation, before, after = self  # Planning asks for this very often.
        return (before + size + after - (taps - 1) * dilation - 1) // stride + 1

    def with_padding(self, padding: Any) -> "Axis":
        """Return this axis with `padding`, which is (before, after) or "same"."""
        if padding == "same":
            last = (ceil_div(self.size, self.stride) - 1) * self.stride
            total = max(last + self.reach - self.size, 0)
            padding = total // 2, total - total // 2
        return Axis(*self[:4], *padding)

    @classmethod
    def transposed(cls, out: int, taps: int, stride: int, dilation: int, padding: Any) -> "Axis":
        """Return the axis with the smallest input size that gives `out` outputs."""
        axis = cls(0, taps, stride, dilation, *padding)
        return axis._replace(size=(out - 1) * stride + axis.reach - axis.padded)

    def reads(self, outputs: int) -> np.ndarray:
        """Return the input index that each tap of each output reads, as (outputs, taps)."""
        starts = np.arange(outputs) * self.stride - self.before
        return np.add.outer(starts, np.arange(self.taps) * self.dilation)

    def readers(self, outputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Invert `reads`: find the output that reads each input pixel through each tap.

        Return a (size, taps) mask of where such an output exists, that output's index in the same
        shape, and the tap of each column. The taps are in descending order.
        """
        taps = np.arange(self.taps)[::-1]
        places = np.subtract.outer(np.arange(self.size) + self.before, taps * self.dilation)
        output, rest = np.divmod(places, self.stride)
        return (rest == 0) & (output >= 0) & (output < outputs), output, taps


def bordered(at: np.ndarray, size: int, border: str) -> np.ndarray:
    """Return the index that each position on an endless axis reads, or -1 for a zero."""
    if border == "zeros":
        return np.where((at >= 0) & (at < size), at, -1)
    if border == "replicate":
        return np.clip(at, 0, size - 1)
    period = max({"circular": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[border], 1)
    phase = at % period
    return np.where(phase < size, phase, period - phase - (border == "symmetric"))


_PADDINGS = {
    1: "(before, after)",
    2: "(h, w), ((top, bottom), (left, right))",
    3: "(d, h, w), a (before, after) for each of those",
}


def checked_padding(value: Any, rank: int = 2) -> tuple[Pair, ...] | str:
    if isinstance(value, str) and value in ("same", "valid"):
        return value if value == "same" else ((0, 0),) * rank
    axes = value if is_sequence(value) else (value,) * rank
    if rank == 1 and len(axes) == 2 and not is_sequence(axes[0]):
        axes = (axes,)
    if isinstance(value, str) or len(axes) != rank:
        raise ValueError(
            f'padding must be an integer, {_PADDINGS[rank]}, "valid" or "same", not {value!r}'
        )
    return tuple(pair("padding", sides, 0) for sides in axes)


def explicit_padding(value: Any, rank: int = 2) -> tuple[Pair, ...]:
    if isinstance(padding := checked_padding(value, rank), str):
        raise ValueError(f"padding must be given in pixels here, not as {value!r}")
    return padding
