"""This module traces NumPy formulas, so that one definition serves the reference and every device.

Called with arrays, a formula is its own reference. Called with `Value`s, it yields a graph that the
backends' `expression_code` turns into SIMD or C code. Nothing is reassociated or contracted, so a
formula without a division gives the same bits everywhere.

A formula uses NumPy's operators, the ufuncs in `UFUNCS`, `np.where`, `np.clip`, `astype`, `view`,
and this module's functions. Its operands share a dtype, or are Python numbers. The minimum or
maximum of a NaN is unspecified.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

Number: TypeAlias = Any  # a Value, an array or a Python number
BOOL, INT, LONG, FLOAT, DOUBLE = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
COMPARISONS = {
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==",
    "not_equal": "!=",
}  # fmt: skip
# An integer result of these lies between their results at the corners of the operands' bounds.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "minimum": min,
    "maximum": max, "right_shift": operator.rshift,
}  # fmt: skip
UFUNCS = {
    *COMPARISONS, *_MONOTONIC, "bitwise_and", "bitwise_or", "divide", "absolute", "floor", "ceil",
    "rint", "negative",
}  # fmt: skip
OPERATIONS = {
    *UFUNCS,
    "where",
    "astype",
    "view",
    "fma",
    "dot",
}  # Other nodes are inputs or constants.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "right_shift": 0, "bitwise_or": 0}
_ANY_INT = -(2**31), 2**31 - 1
_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000  # A sum with it holds an integer in its low bits.


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """A value is a node of a traced formula. Equal nodes are one object.

    `setting` is the part that is known when tracing, such as a constant's number. An int32 lies
    from `low` to `high`, which lets a backend use narrow lanes.
    """

    op: str
    operands: tuple["Value", ...]
    setting: Any
    dtype: np.dtype
    low: int
    high: int

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None) -> "Value":
        name = ufunc.__name__
        if name == "left_shift":
            return inputs[0] * (1 << inputs[1])
        if name == "negative" and self.dtype == INT:
            return self * -1
        if name not in UFUNCS or method != "__call__":
            raise TypeError(f"a traced formula cannot use {name}")
        return _applied(name, _alike(inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Number:
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is not np.where:
            raise TypeError(f"a traced formula cannot use {function.__name__}")
        test, *choices = args
        if not isinstance(test, Value):
            return choices[not test]
        a, b = _alike(choices)
        return node("where", (test, a, b), a.dtype, (min(a.low, b.low), max(a.high, b.high)))

    def __bool__(self) -> bool:
        raise TypeError("a traced formula cannot branch on a value: use np.where")

    def astype(self, dtype: Any) -> "Value":
        """Convert the value. A float is truncated, and must fit in the integer."""
        return self if dtype == self.dtype else node("astype", (self,), dtype)

    def view(self, dtype: Any) -> "Value":
        return node("view", (self,), dtype)


_nodes: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


def node(
    op: str,
    operands: Sequence[Value],
    dtype: Any,
    bounds: tuple[int, int] = _ANY_INT,
    setting: Any = None,
) -> Value:
    """Return a node. A kernel makes its formula's inputs with it, under names of its own."""
    fits = dtype == INT and _ANY_INT[0] <= bounds[0] and bounds[1] <= _ANY_INT[1]
    value = Value()
    value.op, value.operands, value.setting = op, tuple(operands), setting
    value.dtype, (value.low, value.high) = np.dtype(dtype), bounds if fits else _ANY_INT
    key = op, tuple(map(id, operands)), repr(setting), value.dtype, value.low, value.high
    return _nodes.setdefault(key, value)


def variable(name: str, dtype: Any) -> Value:
    """Return the input that a kernel knows by this name."""
    return node("variable", (), dtype, setting=(name,))


def lifted(number: Number, dtype: Any) -> Value:
    """Return a Python number as a constant of `dtype`, and a value as it is."""
    if isinstance(number, Value):
        return number
    exact = np.dtype(dtype).type(number).item()
    if isinstance(exact, int) and exact != number:
        raise TypeError(f"{number} is no integer: convert the other operand with astype")
    return node("constant", (), dtype, (exact, exact), exact)


def _alike(numbers: Sequence[Number]) -> list[Value]:
    dtypes = {x.dtype for x in numbers if isinstance(x, Value)}
    if len(dtypes) > 1:
        raise TypeError(f"a traced formula mixes the dtypes {dtypes}: use astype")
    dtype = dtypes.pop() if dtypes else np.result_type(*numbers)
    return [lifted(x, dtype) for x in numbers]


def _applied(name: str, operands: list[Value]) -> Value:
    a, b, bounds = operands[0], operands[-1], _ANY_INT
    if name in COMPARISONS:
        return node(name, operands, BOOL)
    if a.dtype != INT:
        return node(name, operands, a.dtype)
    if name in ("add", "multiply") and a.op == "constant":
        a, b = operands = [b, a]
    if b.op == "constant" and b.setting == _NEUTRAL.get(name):
        return a
    if (name == "minimum" and a.high <= b.low) or (name == "maximum" and a.low >= b.high):
        return a
    if name in _MONOTONIC:
        corners = itertools.product((a.low, a.high), (b.low, b.high))
        results = list(itertools.starmap(_MONOTONIC[name], corners))
        bounds = min(results), max(results)
    elif name == "absolute":
        bounds = 0, max(-a.low, a.high)
    elif name == "bitwise_and" and b.low >= 0:
        bounds = 0, b.high
    elif name == "bitwise_or" and min(a.low, b.low) >= 0:
        bounds = 0, (1 << max(a.high, b.high).bit_length()) - 1
    return node(name, operands, INT, bounds)


def in_order(results: Iterable[Value]) -> list[Value]:
    """Return every node that `results` need, each after its operands."""
    found: dict[int, Value] = {}
    pending = [(value, False) for value in reversed(list(results))]
    while pending:
        value, ready = pending.pop()
        if ready:
            found.setdefault(id(value), value)
        elif id(value) not in found:
            pending += [(value, True), *((each, False) for each in reversed(value.operands))]
    return list(found.values())


def _traced(numbers: Iterable[Number]) -> bool:
    return any(isinstance(x, Value) for x in numbers)


def fma(a: Number, b: Number, c: Number) -> Number:
    """Return a * b + c in float32, with one rounding."""
    if _traced((a, b, c)):
        return node("fma", _alike((a, b, c)), FLOAT)
    a, b, c = (np.asarray(x, FLOAT).astype(DOUBLE) for x in (a, b, c))
    product = a * b  # It is exact in float64, but the sum may not be.
    total = product + c
    part = total - product
    error, bits = (product - (total - part)) + (c - part), np.asarray(total).view(LONG)
    # Rounding the sum to odd makes the second rounding, to float32, come out right.
    step = np.where((error > 0) == (total > 0), 1, -1) * ((abs(error) > 0) & (bits & 1 == 0))
    return (bits + step).view(DOUBLE).astype(FLOAT)


def dot(weights: Iterable[float], values: Iterable[Number], offset: float = 0) -> Number:
    """Return weights · values + offset. A weight of 0 ignores its value, even a NaN.

    The last term is added first, so sums that differ only in their first terms share the rest.
    """
    terms = [(w, x) for w, x in zip(weights, values, strict=True) if w][::-1]
    if not terms:
        return offset
    if terms[0][1].dtype == FLOAT:
        (weight, x), *rest = terms
        total = fma(x, weight, offset) if offset else x if weight == 1 else x * float(weight)
        for weight, x in rest:
            total = fma(x, weight, total)
        return total
    if not _traced(x for _, x in terms):
        return sum((int(weight) * x for weight, x in terms), int(offset))
    ends = [sorted((int(w) * x.low, int(w) * x.high)) for w, x in terms]
    low, high = (int(offset) + sum(side) for side in zip(*ends, strict=True))
    setting = tuple(int(weight) for weight, _ in terms), int(offset)
    return node("dot", [x for _, x in terms], INT, (low, high), setting)


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """Evaluate a float32 polynomial, whose coefficients start with the highest power's."""
    total: Number = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def rounded(x: Number, scale: Number = 1.0, offset: int = 0) -> Number:
    """Return x * scale + offset as the nearest int32, which must lie within ±2²²."""
    return fma(x, scale, _MAGIC + offset).view(INT) - _MAGIC_BITS


def reciprocal(x: Number) -> Number:
    """Return 1 / x within an ulp or two, for a positive x. Unlike a division, it is portable."""
    guess = (0x7EF311C7 - x.view(INT)).view(FLOAT)
    minus_x = -x
    error = fma(minus_x, guess, 1.0)
    guess = fma(fma(error, error, error), guess, guess)
    return fma(fma(minus_x, guess, 1.0), guess, guess)
