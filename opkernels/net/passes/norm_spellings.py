"""This module recognises a normalisation that an exporter has decomposed into basic operators.

It works backwards from a result. The divisor must be a function of one sum of squares, and the
dividend must be the values that were squared.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opkernels import elementwise, group_norm, layer_norm, pool, reduce
from opkernels.net.program import Step, Tensor

MAX_STEPS = 16  # between a reduction and its use. This keeps the work for each step bounded.
# A layer norm gives a row to one team, so a few very long rows are quicker as reductions.
LONG_ROW, FEW_ROWS = 1 << 14, 64

Operand: TypeAlias = Tensor | np.ndarray | None


class Norm(NamedTuple):
    """This is `param` applied to `x` with `axes` moved last: a row's axes, or the channels."""

    x: Tensor
    axes: tuple[int, ...]
    param: Any


class Op(NamedTuple):
    """An op is one function of an elementwise step. A constant operand is an array."""

    function: str
    first: Operand
    second: Operand


class _Spread(NamedTuple):
    """This is max(weight Σ x² + epsilon, floor) ^ power, where the sum is over `axes`."""

    x: Tensor
    axes: tuple[int, ...]
    weight: float
    power: float
    epsilon: float = 0
    floor: float = 0

    def after(self, op: Op) -> "_Spread | None":
        """Return what an op makes of this spread, unless that is no longer one."""
        function, first, second = op
        if function == "reciprocal" or (function == "divide" and _number(first) == 1):
            return self._replace(power=-self.power)
        if function == "_power_base":  # It changes only signs, and a spread is never negative.
            return self
        if function == "sqrt":
            return self._replace(power=self.power / 2)
        if (number := _number(second)) is None or not 1e-18 < number < 1e18:
            return None
        if function == "maximum" and self.power in (0.5, 1) and not self.floor:
            return self._replace(floor=number ** (1 / self.power))
        if self.power != 1 or self.floor:
            return None
        if function == "add":
            return self._replace(epsilon=self.epsilon + number)
        factor = {"multiply": number, "divide": 1 / number}.get(function, 0)
        scaled = self._replace(weight=self.weight * factor, epsilon=self.epsilon * factor)
        return scaled if 1e-18 < scaled.weight < 1e18 and scaled.epsilon < 1e18 else None


class Matcher:
    """A matcher is told each step in turn, and answers questions about their results."""

    def __init__(self) -> None:
        self.producers: dict[Any, Step] = {}
        self._ops: dict[Any, Op] = {}

    def add(self, step: Step) -> list[Op]:
        """Note a step. If it is elementwise, return its ops."""
        self.producers.update(dict.fromkeys(step.outputs, step))
        if not isinstance(step.param, elementwise.Param):
            return []
        x, *others = (t if t.value is None else t.value for t in step.inputs)
        ops, y = [], step.output
        for i, op in enumerate(step.param.chain, 1):
            constant = None if op.value is None else np.array(op.value)
            ops.append(Op(op.function, x, others.pop(0) if op.takes_source else constant))
            x = y if i == len(step.param.chain) else Tensor(y.shape, y.dtype)
            self._ops[x] = ops[-1]
        return ops

    def norm(self, y: Tensor) -> Norm | None:
        """Return the norm that `y` is, if it is the result of a norm's last op."""
        for function, power in ("divide", 0.5), ("multiply", -0.5):
            for values, size in self._operands(y, function):
                if (spread := self._spread(size, power)) and self._same(values, spread.x):
                    return self._norm(spread, y)
        return self._tensorflow_norm(y)

    def _tensorflow_norm(self, y: Tensor) -> Norm | None:
        """Match x · gain + (bias − mean · gain), where the gain may include a scale."""
        for product, shift in self._operands(y, "add"):
            for x, gain in self._operands(product, "multiply"):
                for root, scale in [(gain, np.ones(())), *self._operands(gain, "multiply")]:
                    spread = self._spread(root, -0.5) if isinstance(scale, np.ndarray) else None
                    if not (spread and isinstance(x, Tensor) and self._uncentred(spread) is x):
                        continue
                    for bias, mean in self._shifts(shift, gain):
                        fits = self._is_mean(mean, x, spread.axes) and not spread.floor
                        norm = self._norm(spread, y) if fits else None
                        norm = norm and with_affine(norm, "multiply", scale)
                        return norm and with_affine(norm, "add", bias)
        return None

    def _shifts(self, shift: Operand, gain: Operand) -> Iterator[tuple[Operand, Operand]]:
        """Yield each (bias, mean) for which `shift` is bias − mean · gain."""
        zero = np.zeros(())
        for bias, term in self._operands(shift, "subtract"):
            yield from ((bias, m) for m, g in self._operands(term, "multiply") if g is gain)
        for bias, term in [(zero, shift), *self._operands(shift, "add")]:
            for negated in (m for m, g in self._operands(term, "multiply") if g is gain):
                factors = self._operands(negated, "multiply")
                yield from ((bias, m) for m, sign in factors if _number(sign) == -1)

    def _norm(self, spread: _Spread, y: Tensor) -> Norm | None:
        uncentred, axes = self._uncentred(spread), spread.axes
        x = uncentred or spread.x
        count, kept = _count(x, axes), [i for i in range(len(x.shape)) if i not in axes]
        if x.shape != y.shape or not (axes and all(x.shape)) or (spread.floor and spread.epsilon):
            return None
        # With a floor, the kernel takes a sum. Otherwise it takes a mean.
        weight = spread.weight * (1 if spread.floor else count)
        scale, epsilon = weight**-0.5, (spread.floor or spread.epsilon) / weight
        if uncentred and not spread.floor and len(kept) == 2 <= len(axes) and kept[0] == 0:
            return Norm(x, (kept[1],), group_norm.Param(x.shape[kept[1]], scale, epsilon=epsilon))
        if count > LONG_ROW and _count(x, kept) < FEW_ROWS:
            return None
        if spread.floor:
            x, kind, epsilon = spread.x, "l2", math.sqrt(epsilon)
        else:
            kind = "layer" if uncentred else "rms"
        return Norm(x, axes, layer_norm.Param(scale, kind=kind, axis=-len(axes), epsilon=epsilon))

    def _spread(self, size: Operand, power: float) -> _Spread | None:
        if not (found := self._statistic(size)):
            return None
        kind, x, axes, ops = found
        if kind in ("mean", "sum"):
            roots = (a for a, b in self._operands(x, "multiply") if a is b)
            if not isinstance(root := next(roots, None), Tensor):
                return None
            x = root
        elif kind not in ("l2", "sum_square"):
            return None
        weight = 1 / max(_count(x, axes), 1) if kind == "mean" else 1
        spread: _Spread | None = _Spread(x, axes, weight, 0.5 if kind == "l2" else 1)
        for op in ops:
            spread = spread and spread.after(op)
        return spread if spread and spread.power == power else None

    def _statistic(self, t: Operand) -> tuple[str, Tensor, tuple[int, ...], list[Op]] | None:
        """Trace `t` back to a reduction. Return its kind, input and axes, and the ops since.

        `t` must broadcast along the reduced axes, though it may be reshaped on the way.
        """
        if isinstance(t, Tensor) and (op := self._ops.get(t)) and _is_expansion(op):
            t = op.first
        ops, shape = list[Op](), getattr(t, "shape", ())
        for _ in range(MAX_STEPS):
            if not isinstance(t, Tensor):
                return None
            if op := self._ops.get(t):
                ops.insert(0, op)
                t = op.first if isinstance(op.first, Tensor) else op.second
            elif (step := self.producers.get(t)) and step.param is None:
                t = step.inputs[0]
            elif step and (reduction := _reduction(step)):
                aligned = (1,) * (len(t.shape) - len(shape)) + shape == t.shape
                return (reduction[0], step.inputs[0], reduction[1], ops) if aligned else None
            else:
                break
        return None

    def _uncentred(self, spread: _Spread) -> Tensor | None:
        """Return x, if the values that the spread squares are x − mean(x)."""
        for x, mean in self._operands(spread.x, "subtract"):
            if isinstance(x, Tensor) and self._is_mean(mean, x, spread.axes):
                return x
        return None

    def _is_mean(self, t: Operand, x: Tensor, axes: tuple[int, ...]) -> bool:
        found = self._statistic(t)
        return bool(found and found[:3] == ("mean", x, axes) and not found[3])

    def _same(self, a: Operand, b: Tensor) -> bool:
        """Exporters repeat x − mean(x), and some repeat the mean too."""
        pairs = zip(self._operands(a, "subtract"), self._operands(b, "subtract"), strict=False)
        for (x, mean), (other_x, other_mean) in pairs:
            if isinstance(x, Tensor) and x is other_x and (found := self._statistic(mean)):
                return a is b or all(self._is_mean(m, x, found[2]) for m in (mean, other_mean))
        return a is b

    def _operands(self, t: Operand, function: str) -> list[tuple[Operand, Operand]]:
        """If `t` is a result of `function`, return its operands in each order that it allows."""
        if not isinstance(t, Tensor) or not (op := self._ops.get(t)) or op.function != function:
            return []
        orders = [(op.first, op.second), (op.second, op.first)]
        return orders if function in ("add", "multiply") else orders[:1]


def along_axes(norm: Norm, values: Operand) -> np.ndarray | None:
    """Return a finite constant in the shape of the norm's axes, if it varies along no others."""
    shape = norm.x.shape
    if not isinstance(values, np.ndarray) or values.ndim > len(shape):
        return None
    sizes = (1,) * (len(shape) - values.ndim) + values.shape
    if any(n != 1 and (i not in norm.axes or n != shape[i]) for i, n in enumerate(sizes)):
        return None
    moved = np.moveaxis(values.reshape(sizes), norm.axes, range(len(norm.axes)))
    values = moved.reshape([sizes[i] for i in norm.axes]).astype(np.float64)
    return values if np.isfinite(values).all() else None


@np.errstate(all="ignore")
def with_affine(norm: Norm, function: str, operand: Operand) -> Norm | None:
    """Return the norm with an arithmetic op folded into its scale and bias, if that is possible."""
    p, values = norm.param, along_axes(norm, operand)
    if values is None or function not in ("add", "subtract", "multiply", "divide"):
        return None
    apply = getattr(np, function)
    scale = apply(p.scale, values) if function in ("multiply", "divide") else p.scale
    scale, bias = np.asarray(scale), np.asarray(apply(p.bias, values))
    fits = all(np.isfinite(v.astype(np.float32)).all() for v in (scale, bias))
    return norm._replace(param=p._replace(scale=scale, bias=bias)) if fits else None


def _reduction(step: Step) -> tuple[str, tuple[int, ...]] | None:
    p = step.param
    if isinstance(p, pool.Param) and (p.kind, p.size) == ("average", None):
        return "mean", (p.layout.index("H"), p.layout.index("W"))
    if isinstance(p, reduce.Param):
        return p.kind, tuple(sorted(p._axes(len(step.output.shape))))
    return None


def _is_expansion(op: Op) -> bool:
    """Expand is lowered to a product with ones, which are one value in memory."""
    ones = op.second
    if op.function != "multiply" or not isinstance(ones, np.ndarray) or not ones.size:
        return False
    return (ones.size == 1 or not any(ones.strides)) and ones.flat[0] == 1


def _number(operand: Operand) -> float | None:
    return float(operand.item()) if isinstance(operand, np.ndarray) and operand.size == 1 else None


def _count(x: Tensor, axes: Any) -> int:
    return math.prod(x.shape[axis] for axis in axes)
