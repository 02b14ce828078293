"""This module traces plain Python into straight-line arithmetic on vectors of floats.

A function marked `@formula` runs when its kernel compiles, on tracer objects that emit an
instruction for each operation. Its loops are thus fully unrolled, and its lists vanish.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu.simd import call_llvm, constant


class Term:
    """A term is a vector, or a product of two that is deferred so that adding it emits one FMA."""

    def __init__(self, builder: Any, vector: Any, factor: Any = None) -> None:
        self._builder, self._vector, self._factor = builder, vector, factor

    def value(self) -> Any:
        if self._factor is None:
            return self._vector
        return self._builder.fmul(self._vector, self._factor)

    def __mul__(self, other: "Term | float") -> "Term":
        if isinstance(other, Term):
            return Term(self._builder, self.value(), other.value())
        if abs(other) == 1:
            return self if other > 0 else -self
        return Term(self._builder, self.value(), constant(self._vector, float(other)))

    def __neg__(self) -> "Term":
        return Term(self._builder, self._builder.fneg(self._vector), self._factor)

    def __add__(self, other: "Term") -> "Term":
        builder, kind = self._builder, self._vector.type
        a, b = (self, other) if other._factor is None else (other, self)
        if a._factor is None:
            return Term(builder, builder.fadd(a._vector, b._vector))
        name = f"llvm.fmuladd.v{kind.count}{kind.element.intrinsic_name}"
        return Term(builder, call_llvm(builder, name, kind, a._vector, a._factor, b.value()))

    def __sub__(self, other: "Term") -> "Term":
        return self + -other


def formula(function: Callable[..., Sequence[Term]]) -> Any:
    """Mark a helper that takes tuples of vectors, all of one type, and returns one such tuple."""

    def trace(builder: Any, tuples: Sequence[Sequence[Any]]) -> list[Any]:
        terms = ([Term(builder, vector) for vector in vectors] for vectors in tuples)
        return [term.value() for term in function(*terms)]

    @intrinsic
    def apply(_: Any, *args: Any) -> Any:
        # A dry run tells how many results there are.
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
        blank = ir.VectorType(ir.FloatType(), 1)(None)
        dry = trace(ir.IRBuilder(scratch.append_basic_block()), [[blank] * len(a) for a in args])
        result = types.UniTuple(args[0].dtype, len(dry))

        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            tuples = cgutils.unpack_tuple(builder, packed[0])
            vectors = trace(builder, [cgutils.unpack_tuple(builder, t) for t in tuples])
            return context.make_tuple(builder, result, vectors)

        return result(types.StarArgTuple(args)), emit

    return apply
