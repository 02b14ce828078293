"""These kernel helpers convert vectors to and from integers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.elementary import ROUNDER
from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import VectorType, constant


@intrinsic
def convert(_: Any, vector: Any, kind: Any) -> Any:
    """Convert a vector's elements to the type `kind`.

    Integers convert to `np.float32`, or to other integers with wraparound. Floats that hold whole
    numbers convert to `np.int32`.
    """
    result = VectorType(kind.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, wanted, words = args[0], context.get_value_type(result), ir.VectorType(I32, vector.lanes)
        if result == vector:
            return x
        if vector.dtype != types.float32:
            x = (builder.sext if vector.dtype.signed else builder.zext)(x, words)
            return (builder.sitofp if result.dtype == types.float32 else builder.trunc)(x, wanted)
        assert result.dtype == types.int32
        return builder.fptosi(x, wanted)

    return result(vector, kind), emit


def saturated_unsigned(builder: Any, x: Any, kind: Any) -> Any:
    """Emit the rounding of floats to uint8 or uint16, with saturation. NaN gives 0."""
    top = constant(x, 2.0**kind.element.width - 1)
    x = builder.select(builder.fcmp_ordered(">", x, x.type(None)), x, x.type(None))
    x = builder.select(builder.fcmp_ordered(">", x, top), top, x)
    return rounded_unsigned(builder, x, kind)


def saturated_signed(builder: Any, x: Any, kind: Any) -> Any:
    """Emit the rounding of floats to int8, with saturation. NaN gives -128."""
    x = builder.select(builder.fcmp_ordered(">", x, constant(x, -128)), x, constant(x, -128))
    x = builder.select(builder.fcmp_ordered(">", x, constant(x, 127)), constant(x, 127), x)
    return rounded_unsigned(builder, x, kind)


def rounded_unsigned(builder: Any, x: Any, kind: Any) -> Any:
    """Emit the rounding of floats that are within the integers' range. Ties go to even."""
    shifted = builder.fadd(x, constant(x, ROUNDER))
    return builder.trunc(builder.bitcast(shifted, ir.VectorType(I32, x.type.count)), kind)
