"""This CPU kernel applies a ufunc to strided views of any dtypes, and copies integers and booleans.

Tiling: a vector is LANES columns of one row. Its operands are converted to the domain, which is
float32 or a 64-bit integer. The dtypes and the ufunc are chosen at run time, so one build serves
its whole domain.

Contract: as in kernel.py. A float that goes into an integer is within the range of int64.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import from_dtype

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.elements import conversions
from opkernels._backends.cpu.jit import I64, inline
from opkernels._backends.cpu.scalar_code import switch, ufunc_applier
from opkernels._backends.cpu.simd import VectorType, broadcast, splat
from opkernels._core.dtypes import BOOL, FLOAT32, DType
from opkernels._kernels.strided.copies import DTYPES
from opkernels._kernels.strided.cpu.abi import LANES, Arguments
from opkernels._kernels.strided.cpu.kernel import in_blocks


def applied(isa: str, domain: DType) -> Callable[..., None]:
    number, apply = domain.storage, ufunc_applier(domain)
    load_any, store_any = _accessors(isa, domain)

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        for row in range(height):
            for left in range(0, width, LANES):
                x = y = z = splat(number(a.fill), LANES)
                for view in range(a.views - 1, 0, -1):
                    step = a.column_steps[view]
                    first = at[view] + row * a.row_steps[view] + left * step
                    x, y, z = (
                        load_any(a.dtypes[view], arrays[view], first, step, width - left),
                        x,
                        y,
                    )
                first = at[0] + row * a.row_steps[0] + left
                store_any(a.dtypes[0], arrays[0], first, apply(a.ufunc, x, y, z), width - left)

    return in_blocks(block)


def _accessors(isa: str, domain: DType) -> tuple[Any, Any]:
    """Return the helpers that load and store up to LANES elements of a dtype, given its code."""
    vector = VectorType(from_dtype(domain.numpy), LANES)
    served = {code: d for code, d in enumerate(DTYPES) if domain.is_float or not d.is_float}
    floats, longs = conversions(isa), ir.VectorType(I64, LANES)
    numbers = ir.VectorType(ir.FloatType(), LANES) if domain.is_float else longs

    def storage(dtype: DType) -> Any:
        element = ir.FloatType() if dtype == FLOAT32 else ir.IntType(8 * dtype.itemsize)
        return ir.VectorType(element, LANES)

    def widened(b: Any, x: Any, dtype: DType) -> Any:
        if dtype.is_float:
            return floats[dtype][0](b, x, numbers)
        if dtype == BOOL:
            x = b.icmp_unsigned("!=", x, x.type(None))
        signed, unsigned = (b.sitofp, b.uitofp) if domain.is_float else (b.sext, b.zext)
        return (signed if dtype.kind == "i" else unsigned)(x, numbers)

    def narrowed(b: Any, x: Any, dtype: DType) -> Any:
        if dtype.is_float:
            return floats[dtype][1](b, x, storage(dtype))
        if dtype == BOOL:
            compare = b.fcmp_unordered if domain.is_float else b.icmp_unsigned
            return b.zext(compare("!=", x, x.type(None)), storage(dtype))
        return b.trunc(b.fptosi(x, longs) if domain.is_float else x, storage(dtype))

    @intrinsic
    def load_any(_: Any, code: Any, address: Any, at: Any, step: Any, count: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            result = cgutils.alloca_once(b, numbers)

            def emit_case(dtype: DType) -> None:
                b.store(widened(b, _load(b, storage(dtype), *args[1:]), dtype), result)

            switch(b, args[0], served, emit_case)
            return b.load(result)

        return vector(*[types.int64] * 5), emit

    @intrinsic
    def store_any(_: Any, code: Any, address: Any, at: Any, values: Any, count: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            code, address, at, x, count = args
            switch(b, code, served, lambda d: _store(b, narrowed(b, x, d), address, at, count))

        return types.none(*[types.int64] * 3, vector, types.int64), emit

    return load_any, store_any


def _load(b: Any, kind: Any, address: Any, at: Any, step: Any, count: Any) -> Any:
    first = b.gep(b.inttoptr(address, kind.element.as_pointer()), [at])
    spare = cgutils.alloca_once(b, kind)
    dense = b.and_(b.icmp_signed("==", step, I64(1)), b.icmp_signed(">=", count, I64(LANES)))
    with b.if_then(b.not_(dense)):
        b.store(broadcast(b, b.load(first), LANES), spare)
        slots = b.bitcast(spare, first.type)
        end = b.select(b.icmp_signed("<", count, I64(LANES)), count, I64(LANES))
        with cgutils.for_range(b, b.select(cgutils.is_null(b, step), I64(0), end)) as loop:
            b.store(b.load(b.gep(first, [b.mul(step, loop.index)])), b.gep(slots, [loop.index]))
    return b.load(b.select(dense, b.bitcast(first, spare.type), spare), align=1)


def _store(b: Any, x: Any, address: Any, at: Any, count: Any) -> None:
    first = b.gep(b.inttoptr(address, x.type.element.as_pointer()), [at])
    spare, partial = cgutils.alloca_once(b, x.type), b.icmp_signed("<", count, I64(LANES))
    b.store(x, b.select(partial, spare, b.bitcast(first, spare.type)), align=1)
    with b.if_then(partial, likely=False):
        cgutils.memcpy(b, first, b.bitcast(spare, first.type), count)
