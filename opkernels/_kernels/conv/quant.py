"""This module holds a uint8 convolution's scales and zero points, and derives its constants."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core.activations import Activation
from opkernels._core.integers import whole
from opkernels._core.tensor import Quantisation

_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Quant:
    """A Quant holds scales and zero points: a byte `q` means `scale * (q - zero)`. It is immutable.

    Each argument is `(scale, zero)`. The weights may have one scale, and one zero point, for each
    output channel. Scales are rounded to float32.

    >>> Quant(src=(0.5, 128), weight=([1, 2], 0), dst=(0.25, 0)).weight
    ((1.0, 2.0), 0)
    """

    src: tuple[float, int]
    weight: tuple[Any, Any]
    dst: tuple[float, int]

    def __post_init__(self) -> None:
        for name in ("src", "weight", "dst"):
            pair = getattr(self, name)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"quant's {name} must be (scale, zero), not {pair!r:.60}")
            checked = _each(_scale, name, pair[0]), _each(_zero, name, pair[1])
            object.__setattr__(self, name, checked)


def _each(check: Any, name: str, value: Any) -> Any:
    if name == "weight" and np.ndim(value) > 1:
        raise ValueError(
            "quant's weight scale and zero point must each be one value or have shape (out,),"
            f" not {np.shape(value)}"
        )
    if name == "weight" and np.ndim(value) == 1:
        return tuple(check(name, item) for item in value)
    return check(name, value)


def _scale(name: str, value: Any) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "fiu":
        raise TypeError(f"quant's {name} scale must be a number, not {value!r:.60}")
    with np.errstate(over="ignore"):
        scale = float(np.float32(value))
    if not 0 < scale < np.inf:
        raise ValueError(f"quant's {name} scale must be a positive, finite float32, not {value}")
    return scale


def _zero(name: str, value: Any) -> int:
    zero = whole(f"quant's {name} zero point", value, -128 if name == "weight" else 0)
    if zero > 255:
        raise ValueError(f"quant's {name} zero point must be at most 255, not {zero}")
    return zero


def check(quant: Quant, weight: np.ndarray, bias: np.ndarray | None) -> None:
    """Raise an error unless `quant` suits these weights and no accumulator can overflow int32."""
    for name, values in zip(("scale", "zero point"), quant.weight, strict=True):
        if np.size(values) not in (1, len(weight)):
            raise ValueError(
                f"quant's weight {name} must be one value or {len(weight)}, one for each output"
                f" channel, not {len(values)}"
            )
    limits, zeros = np.iinfo(weight.dtype), np.ravel(quant.weight[1])
    if (outside := zeros[(zeros < limits.min) | (zeros > limits.max)]).size:
        raise ValueError(f"quant's weight zero point must fit {weight.dtype}, not be {outside[0]}")
    if not np.isfinite(multipliers(quant, len(weight))).all():
        raise ValueError("quant's src scale × weight scale / dst scale must fit float32")
    rows = centred(quant, weight).reshape(len(weight), -1)
    up, down = (np.maximum(sign * rows, 0).sum(1, np.int64) for sign in (1, -1))
    below, above, start = quant.src[1], 255 - quant.src[1], 0 if bias is None else bias
    most, least = start + up * above + down * below, start - up * below - down * above
    if most.max() > _INT32.max or least.min() < _INT32.min:
        raise ValueError(
            "sums must fit int32, but with these weights and this bias they can range from"
            f" {least.min()} to {most.max()}"
        )


def centred(quant: Quant, weight: np.ndarray) -> np.ndarray:
    """Return the weights minus their zero point, as int16."""
    return weight - np.array(quant.weight[1], np.int16).reshape(-1, *[1] * (weight.ndim - 1))


def multipliers(quant: Quant, channels: int) -> np.ndarray:
    """Return the multiplier that requantizes each output channel's int32 accumulator."""
    with np.errstate(over="ignore"):
        exact = quant.src[0] * np.array(quant.weight[0]) / quant.dst[0]
        return np.broadcast_to(exact.astype(np.float32), channels)


def limits(dst: Quantisation, activation: Activation) -> tuple[int, int]:
    """Return the range to which a uint8 result is clamped, which also applies the activation."""
    scale, zero = dst
    six = min(zero + round(6 / scale), 255)
    return zero if activation else 0, six if activation == "relu6" else 255
