"""This module holds a quantised convolution's scales and zero points, and derives its constants."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import activations, quantised
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._core.integers import whole
from opkernels._core.quantised import EVERY_BYTE, Arithmetic, Rounding
from opkernels._core.tensor import Quantisation

_INT32 = np.iinfo(np.int32)
_TENSORS = ("src", "dst", "residual", "before_activation")


@dataclasses.dataclass(frozen=True)
class Quant:
    """A Quant holds scales and zero points: a byte `q` means `scale * (q - zero)`. It is immutable.

    Each argument is `(scale, zero)`. The weights may have one scale, and one zero point, for each
    output channel. Scales are rounded to float32.

    residual: that of a call's `residual`.
    before_activation: that of the bytes which the activation looks up in a table. Every activation
        but "relu", "relu6" and "clip" needs it.

    >>> Quant(src=(0.5, 128), weight=([1, 2], 0), dst=(0.25, 0)).weight
    ((1.0, 2.0), 0)
    """

    src: tuple[float, int]
    weight: tuple[Any, Any]
    dst: tuple[float, int]
    residual: tuple[float, int] | None = None
    before_activation: tuple[float, int] | None = None

    def __post_init__(self) -> None:
        for name in ("weight", *_TENSORS):
            if (pair := getattr(self, name)) is not None or name not in _TENSORS[2:]:
                object.__setattr__(self, name, checked(f"quant's {name}", pair, name == "weight"))


class Requantisation(NamedTuple):
    """This is the epilogue of a quantised layer, which starts from the scaled accumulator.

    It adds a residual's `y_term`, rounds, and looks the byte up if there is a `table`. If the
    problem has `residual_last`, the residual is instead added to that byte, as `Arithmetic.add`.
    """

    rounding: Rounding = Rounding()
    table: bytes = b""
    residual: Arithmetic | None = None

    def then(self, table: bytes, is_added: bool = False) -> "Requantisation | None":
        """Return the epilogue that goes on to a table. Only a clamp can follow a last residual."""
        if is_added and self.residual:
            if not (ends := quantised.as_clamp(table)):
                return None
            last = self.residual._replace(rounding=self.residual.rounding.clamped(*ends))
            return self._replace(residual=last)
        table = quantised.looked_up(table, np.frombuffer(self.table or EVERY_BYTE, "B")).tobytes()
        if ends := quantised.as_clamp(table):
            return self._replace(rounding=self.rounding.clamped(*ends), table=b"")
        return self._replace(table=table)

    @np.errstate(all="ignore")
    def __call__(self, values: np.ndarray, residual: Any, residual_last: bool) -> np.ndarray:
        added = None if residual is None else self.residual
        if added and not residual_last:
            values = values + added.y_term(residual)
        y = self.rounding(values)
        y = quantised.looked_up(self.table, y) if self.table else y
        return added.add(y, residual) if added and residual_last else y


def checked(name: str, pair: Any, per_channel: bool = False) -> tuple[Any, Any]:
    """Return a scale and a zero point as Python numbers, or raise an error."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be (scale, zero), not {pair!r:.60}")
    return _each(_scale, name, pair[0], per_channel), _each(_zero, name, pair[1], per_channel)


def _each(check: Any, name: str, value: Any, per_channel: bool) -> Any:
    if per_channel and np.ndim(value) > 1:
        raise ValueError(
            f"{name} scale and zero point must each be one value or have shape (out,),"
            f" not {np.shape(value)}"
        )
    if per_channel and np.ndim(value) == 1:
        return tuple(check(name, item) for item in value)
    return check(name, value)


def _scale(name: str, value: Any) -> float:
    if type(value) is not float and (np.ndim(value) or np.asarray(value).dtype.kind not in "fiu"):
        raise TypeError(f"{name} scale must be a number, not {value!r:.60}")
    if not 0 < (scale := quantised.single(value)) < np.inf:
        raise ValueError(f"{name} scale must be a positive, finite float32, not {value}")
    return scale


def _zero(name: str, value: Any) -> int:
    zero = whole(f"{name} zero point", value, -128)
    if zero > 255:
        raise ValueError(f"{name} zero point must be at most 255, not {zero}")
    return zero


def is_signed(quant: Quant) -> bool:
    """Return whether the zero points show that the tensors are int8."""
    return any(pair and pair[1] < 0 for pair in map(vars(quant).get, _TENSORS))


def as_unsigned(quant: Quant, dtype: DType) -> Quant:
    """Return the Quant of the uint8 tensors that stand for those of `dtype`."""
    least, changes = int(dtype.limits.min), dict[str, Any]()
    for name in _TENSORS:
        if pair := getattr(quant, name):
            if not least <= pair[1] <= least + 255:
                raise ValueError(f"quant's {name} zero point must fit {dtype}, not be {pair[1]}")
            changes[name] = pair[0], pair[1] - least
    return dataclasses.replace(quant, **changes) if least else quant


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
    start = np.zeros(1, np.int64) if bias is None else bias.astype(np.int64)
    if np.abs(start).max() + 255 * 255 * weight[0].size <= _INT32.max:
        return
    rows = centred(quant, weight).reshape(len(weight), -1)
    up, down = (np.maximum(sign * rows, 0).sum(1, np.int64) for sign in (1, -1))
    below, above = quant.src[1], 255 - quant.src[1]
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
        exact = quant.src[0] * np.array(quant.weight[0]) / (quant.before_activation or quant.dst)[0]
        return np.broadcast_to(exact.astype(np.float32), channels)


def is_clamp(activation: Activation) -> bool:
    """Return whether an activation commutes with rounding, and so needs no table."""
    functions = {op.function for op in activations.chain_of(activation)}
    return functions <= {"relu", "relu6", "maximum", "minimum"}


def requantisation(quant: Quant, activation: Activation, slope: Any) -> Requantisation:
    """Return the epilogue for uint8 tensors, or raise an error if there is none."""
    if not (quant.before_activation or is_clamp(activation)):
        raise ValueError(
            f"with quant, activation {activation!r} is a table of bytes, so quant needs their"
            " (scale, zero) as before_activation"
        )
    if slope is not None and len(set(slope.tolist())) > 1:
        raise ValueError("with quant, slope must be one value")
    first, dst = Quantisation(*quant.before_activation or quant.dst), Quantisation(*quant.dst)
    inputs = quantised.dequantise(EVERY_BYTE, first)
    outputs = activations.evaluate(activation, inputs, None if slope is None else slope[0])
    residual = quant.residual and Arithmetic.of_sum(first, Quantisation(*quant.residual), first)
    if residual and not residual.is_tame:
        raise ValueError("quant's residual scale / dst scale must be between 2⁻⁶⁰ and 2⁶⁰")
    made = Requantisation(Rounding(first.zero_point), b"", residual)
    return made.then(quantised.quantise(outputs, dst).tobytes()) or made


def greatest_gain(quant: Quant, weight: np.ndarray) -> int:
    """Return the greatest sum of magnitudes of one filter's centred weights."""
    return int(np.abs(centred(quant, weight)).reshape(len(weight), -1).sum(1, np.int64).max())
