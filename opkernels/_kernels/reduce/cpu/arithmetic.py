"""This module gives the kernels their arithmetic, on vectors of float32 or of int64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import from_dtype

from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.scalar_code import lanewise
from opkernels._backends.cpu.simd import VectorType, call_llvm, constant, pick
from opkernels._core import scalars
from opkernels._core.dtypes import DType
from opkernels._core.scalars import Scalar


class Arithmetic(NamedTuple):
    value: type[Any]
    src: type[Any]  # This and `dst` are the types in memory.
    dst: type[Any]
    widen: Any
    narrow: Any
    functions: dict[str, Any]  # These have the names in problem.py. "average" takes two vectors.


def arithmetic(isa: str, src: DType, dst: DType) -> Arithmetic:
    if src.is_float:
        conversions = widening(isa, src), narrowing(isa, dst)
        return Arithmetic(np.float32, src.storage, dst.storage, *conversions, _SHARED | _FLOATS)
    source, result = (np.uint8 if dtype.kind == "b" else dtype.storage for dtype in (src, dst))
    return Arithmetic(
        np.int64, source, result, _resized(np.int64), _resized(result), _SHARED | _WHOLE
    )


@intrinsic(prefer_literal=True)
def swapped(_: Any, vector: Any, distance: Any) -> Any:
    """Exchange the lanes whose numbers differ by the bit `distance`."""
    order = [lane ^ distance.literal_value for lane in range(vector.lanes)]
    return vector(vector, distance), lambda _, b, __, args: pick(b, args[0], args[0], order)


def _resized(element: type[Any]) -> Any:
    """Return a helper that extends or truncates signed integers."""

    @intrinsic
    def resize(_: Any, vector: Any) -> Any:
        result = VectorType(from_dtype(np.dtype(element)), vector.lanes)

        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            grows = result.dtype.bitwidth > vector.dtype.bitwidth
            return (b.sext if grows else b.trunc)(args[0], context.get_value_type(result))

        return result(vector), emit

    return resize


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    """Equal infinities have no difference, so it counts as 0 unless one is less than the other."""
    high, low = scalars.maximum(a, b), scalars.minimum(a, b)
    return high + scalars.log1p(scalars.exp(scalars.if_less(low, high, low - high, 0)))


def _extreme(comparison: str) -> Callable[[Any, Any, Any], Any]:
    return lambda b, x, y: b.select(b.icmp_signed(comparison, x, y), x, y)


_greater = _extreme(">")


def _root(b: Any, x: Any) -> Any:
    x, doubles = _greater(b, x, constant(x, 0)), ir.VectorType(ir.DoubleType(), x.type.count)
    root = call_llvm(b, f"llvm.sqrt.v{doubles.count}f64", doubles, b.sitofp(x, doubles))
    root = b.fptosi(root, x.type)
    return b.sub(root, b.zext(b.icmp_signed(">", b.mul(root, root), x), x.type))


def _converted(name: str, element: Any) -> Any:
    def emit(b: Any, x: Any) -> Any:
        return getattr(b, name)(x, ir.VectorType(element, x.type.count))

    return f.instructions(emit, types.float32 if name == "sitofp" else types.int64)


_as_floats, _truncated = _converted("sitofp", ir.FloatType()), _converted("fptosi", ir.IntType(64))
_log = lanewise(scalars.log)
_SHARED = {
    "add": inline(lambda a, b: a + b),
    "multiply": inline(lambda a, b: a * b),
    "unchanged": inline(lambda x: x),
    "square": inline(lambda x: x * x),
}
_FLOATS = {
    "greater": f.maximum,
    "lesser": lanewise(scalars.minimum),
    "log_add_exp": lanewise(_log_add_exp),
    "absolute": f.absolute,
    "average": f.divide,
    "root": f.sqrt,
    "logarithm": _log,
}
_WHOLE = {
    "greater": f.instructions(_greater),
    "lesser": f.instructions(_extreme("<")),
    "absolute": f.instructions(lambda b, x: _greater(b, x, b.sub(constant(x, 0), x))),
    "average": f.instructions(lambda b, x, n: b.sdiv(x, _greater(b, n, constant(n, 1)))),
    "root": f.instructions(_root),
    "logarithm": inline(lambda x: _truncated(_log(f.maximum(_as_floats(x), f.like(x, 1))))),
}
