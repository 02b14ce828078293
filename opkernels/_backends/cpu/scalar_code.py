"""This module emits scalar functions as LLVM IR on vectors, and wraps them for kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends import float64_formulas
from opkernels._backends.cpu import elementary
from opkernels._backends.cpu.abi import C_FUNCTIONS
from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import VectorType, broadcast, call_llvm, constant, join, pick
from opkernels._core import activations, chains, ufuncs
from opkernels._core.activations import Activation
from opkernels._core.chains import Chain
from opkernels._core.dtypes import DType
from opkernels._core.scalars import Backend, Scalar

_MANTISSA_BITS, _SQRT_HALF = 23, 0x3F3504F3  # _SQRT_HALF is the bit pattern of √½.
_ROUND_DOWN, _CURRENT_ROUNDING = 9, 4  # These are immediates of AVX-512.


class _Backend:
    """This backend emits each primitive on vectors of `lanes` floats, by the method of that name.

    `formulas` defines the primitives that are composed of other primitives.
    """

    def __init__(
        self, builder: Any, lanes: int, formulas: dict[str, Callable[..., Scalar]]
    ) -> None:
        self._builder, self._formulas = builder, formulas
        self._floats, self._words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(I32, lanes)
        self.add, self.subtract, self.negate = builder.fadd, builder.fsub, builder.fneg
        self.multiply, self.divide = builder.fmul, builder.fdiv

    def __call__(self, primitive: str, *operands: Any) -> Any:
        if formula := self._formulas.get(primitive):
            return formula(*(Scalar(self, x) for x in operands)).value
        if formula := float64_formulas.FORMULAS.get(primitive):
            return _Float64Backend(self._builder, self._floats.count).evaluate(formula, *operands)
        return getattr(self, primitive)(*operands)

    @np.errstate(over="ignore")
    def constant(self, value: float) -> Any:
        return constant(self._floats(None), float(np.float32(value)))

    def abs(self, x: Any) -> Any:
        return self._call("fabs", x)

    def sqrt(self, x: Any) -> Any:
        return self._call("sqrt", x)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self._call("fmuladd", a, b, c)

    def if_less(self, a: Any, b: Any, yes: Any, no: Any) -> Any:
        return self._builder.select(self._builder.fcmp_ordered("<", a, b), yes, no)

    def if_equal(self, a: Any, b: Any, yes: Any, no: Any) -> Any:
        return self._builder.select(self._builder.fcmp_ordered("==", a, b), yes, no)

    def maximum(self, x: Any, y: Any) -> Any:
        return self._keeping_nan(self.if_less(x, y, y, x), y)

    def minimum(self, x: Any, y: Any) -> Any:
        return self._keeping_nan(self.if_less(y, x, y, x), y)

    # The rest are the private primitives of elementary.py.

    def power_of_two(self, rounded: Any) -> Any:
        biased = self._builder.add(self._bits(rounded), self._word(127))
        return self._float(self._builder.shl(biased, self._word(_MANTISSA_BITS)))

    def exponent(self, x: Any) -> Any:
        return self._builder.sitofp(self._exponent(x), self._floats)

    def mantissa(self, x: Any) -> Any:
        scale = self._builder.shl(self._exponent(x), self._word(_MANTISSA_BITS))
        return self._float(self._builder.sub(self._bits(x), scale))

    def fraction(self, x: Any) -> Any:
        return self._avx512("reduce", lambda mask, x: (x, I32(_ROUND_DOWN), x, mask), x)

    def scale(self, x: Any, power: Any) -> Any:
        return self._avx512("scalef", lambda mask, x, power: (x, power, x, mask), x, power)

    def reciprocal(self, x: Any) -> Any:
        return self._avx512("rcp14", lambda mask, x: (x, x, mask), x)

    def _avx512(self, name: str, arguments: Callable[..., tuple[Any, ...]], *vectors: Any) -> Any:
        """Apply an AVX-512 intrinsic to the vectors, one register at a time."""
        builder, lanes, parts = self._builder, min(self._floats.count, 16), []
        mask, rounding = ir.IntType(max(lanes, 8))(-1), [I32(_CURRENT_ROUNDING)] * (lanes == 16)
        name, rounding = (name, []) if name == "rcp14" else (f"mask.{name}", rounding)
        for start in range(0, self._floats.count, lanes):
            registers = [pick(builder, v, v, range(start, start + lanes)) for v in vectors]
            full_name = f"llvm.x86.avx512.{name}.ps.{32 * lanes}"
            operands = *arguments(mask, *registers), *rounding
            parts.append(call_llvm(builder, full_name, registers[0].type, *operands))
        return join(builder, parts)

    def _exponent(self, x: Any) -> Any:
        shifted = self._builder.sub(self._bits(x), self._word(_SQRT_HALF))
        return self._builder.ashr(shifted, self._word(_MANTISSA_BITS))

    def _keeping_nan(self, chosen: Any, y: Any) -> Any:
        """Return `chosen`, with all bits set (which is a NaN) in the lanes where `y` is NaN.

        The caller's comparison has already propagated any NaN in its other operand.
        """
        mask = self._builder.sext(self._builder.fcmp_unordered("uno", y, y), self._words)
        return self._float(self._builder.or_(self._bits(chosen), mask))

    def _call(self, name: str, *operands: Any) -> Any:
        full_name = f"llvm.{name}.v{self._floats.count}{self._floats.element.intrinsic_name}"
        return call_llvm(self._builder, full_name, self._floats, *operands)

    def _word(self, value: int) -> Any:
        return constant(self._words(None), value)

    def _bits(self, x: Any) -> Any:
        return self._builder.bitcast(x, self._words)

    def _float(self, bits: Any) -> Any:
        return self._builder.bitcast(bits, self._floats)


class _Float64Backend(_Backend):
    """This backend emits the basic primitives on vectors of float64."""

    def __init__(self, builder: Any, lanes: int) -> None:
        super().__init__(builder, lanes, {})
        self._floats = ir.VectorType(ir.DoubleType(), lanes)

    def constant(self, value: float) -> Any:
        return constant(self._floats(None), value)

    def _keeping_nan(self, chosen: Any, y: Any) -> Any:
        return self.if_equal(y, y, chosen, y)

    def evaluate(self, formula: Callable[..., Scalar], *operands: Any) -> Any:
        """Apply a formula to vectors of float32, and round its result to that."""
        widened = (Scalar(self, self._builder.fpext(x, self._floats)) for x in operands)
        return self._builder.fptrunc(formula(*widened).value, operands[0].type)


class _LibraryBackend(_Float64Backend):
    """This backend also has the transcendental primitives, which call the C library."""

    def __call__(self, primitive: str, *operands: Any) -> Any:
        if primitive not in C_FUNCTIONS:
            return super().__call__(primitive, *operands)
        builder, (result,) = self._builder, operands
        for lane in map(I32, range(self._floats.count)):
            x = builder.extract_element(result, lane)
            result = builder.insert_element(result, call_llvm(builder, primitive, x.type, x), lane)
        return result


def float64_activator(activation: Activation) -> Any:
    """Return the kernel helper `activate(values, slopes)` for vectors of float64."""
    chain = activations.chain_of(activation)

    @intrinsic
    def activate(_: Any, values: Any, slopes: Any) -> Any:
        return values(values, values), lambda _, builder, __, args: chains.emit(
            chain, _LibraryBackend(builder, values.lanes), args[0], args[1], in_float64=True
        )

    return activate


def lanewise(formula: Callable[..., Scalar]) -> Any:
    """Return a kernel helper that applies a formula to vectors of one type."""

    @intrinsic
    def helper(_: Any, *vectors: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            backend = _Backend(builder, vectors[0].lanes, elementary.PRECISE)
            if vectors[0].dtype == types.float64:
                backend = _Float64Backend(builder, vectors[0].lanes)
            operands = cgutils.unpack_tuple(builder, packed[0])
            return formula(*(Scalar(backend, x) for x in operands)).value

        return vectors[0](types.StarArgTuple(vectors)), emit

    return helper


def switch(builder: Any, selector: Any, choices: Mapping[int, Any], emit_case: Any) -> None:
    """Emit a switch on `selector` with one case for each choice. The first is the default."""
    blocks, end = [builder.append_basic_block() for _ in choices], builder.append_basic_block()
    instruction = builder.switch(selector, blocks[0])
    for block, (number, choice) in zip(blocks, choices.items(), strict=True):
        if block is not blocks[0]:
            instruction.add_case(selector.type(number), block)
        builder.position_at_end(block)
        emit_case(choice)
        builder.branch(end)
    builder.position_at_end(end)


def activator(isa: str, build: tuple[Activation, ...], coarse: bool = False) -> Any:
    """Return the kernel helper `activate(selector, accumulators, slope)`.

    The accumulators are a vector or a tuple of vectors, and the slope is a vector or a scalar.
    `coarse` says that the result will be rounded to 16 bits.
    """
    choices = list(map(activations.chain_of, build))
    # A constant operand may be a divisor of any size, whose reciprocal could overflow.
    coarse = coarse and all(op.value is None for chain in choices for op in chain)
    formulas = elementary.fast(isa, coarse)

    @intrinsic
    def activate(_: Any, selector: Any, accumulators: Any, slope: Any) -> Any:
        tiled = isinstance(accumulators, types.UniTuple)
        lanes = (accumulators.dtype if tiled else accumulators).lanes

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            backend = _Backend(builder, lanes, formulas)
            rows = cgutils.unpack_tuple(builder, args[1]) if tiled else [args[1]]
            results = [cgutils.alloca_once(builder, row.type) for row in rows]

            def emit_case(chain: Chain) -> None:
                y = args[2] if isinstance(slope, VectorType) else broadcast(builder, args[2], lanes)
                for row, result in zip(rows, results, strict=True):
                    builder.store(chains.emit(chain, backend, row, y), result)

            switch(builder, args[0], dict(enumerate(choices)), emit_case)
            rows = list(map(builder.load, results))
            return context.make_tuple(builder, accumulators, rows) if tiled else rows[0]

        return accumulators(types.int64, accumulators, slope), emit

    return activate


def interpreter(lanes: int) -> Any:
    """Return the kernel helper `apply(function, x, y, y_step, vectors)`.

    The helper applies the function with index `function` in place to `vectors` vectors at the
    pointer `x`. The second operands start at `y`, and lie `y_step` vectors apart.
    """

    @intrinsic
    def apply(_: Any, function: Any, x: Any, y: Any, y_step: Any, vectors: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            backend = _Backend(builder, lanes, elementary.PRECISE)
            pointer = ir.VectorType(ir.FloatType(), lanes).as_pointer()
            xs, ys = (builder.bitcast(start, pointer) for start in args[1:3])

            def emit_case(chain: Chain) -> None:
                with cgutils.for_range(builder, args[4]) as loop:
                    first = builder.gep(xs, [loop.index])
                    second = builder.gep(ys, [builder.mul(loop.index, args[3])])
                    operands = (builder.load(at, align=4) for at in (first, second))
                    builder.store(chains.emit(chain, backend, *operands), first, align=4)

            switch(builder, args[0], dict(enumerate(chains.EVERY_FUNCTION)), emit_case)

        return types.none(types.int64, x, y, types.int64, types.int64), emit

    return apply


def ufunc_applier(domain: DType) -> Any:
    """Return the kernel helper `apply(number, x, y, z)`, which takes vectors of `domain`."""

    @intrinsic
    def apply(_: Any, number: Any, x: Any, y: Any, z: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            backend: Backend = (
                _Backend(builder, x.lanes, elementary.PRECISE)
                if domain.is_float
                else _integer_backend(builder, args[1], signed=domain.kind == "i")
            )
            result = cgutils.alloca_once(builder, args[1].type)

            def emit_case(formula: ufuncs.Formula) -> None:
                builder.store(ufuncs.emit(formula, backend, *args[1:]), result)

            switch(builder, args[0], ufuncs.formulas(domain), emit_case)
            return builder.load(result)

        return x(types.int64, x, x, x), emit

    return apply


def _integer_backend(b: Any, like: Any, signed: bool) -> Backend:
    compare = b.icmp_signed if signed else b.icmp_unsigned
    primitives = {
        "constant": lambda value: constant(like, int(value)),
        "add": b.add, "subtract": b.sub, "multiply": b.mul, "negate": b.neg,
        "divide": b.sdiv if signed else b.udiv, "and": b.and_, "or": b.or_, "xor": b.xor,
        "if_less": lambda x, y, yes, no: b.select(compare("<", x, y), yes, no),
        "if_equal": lambda x, y, yes, no: b.select(compare("==", x, y), yes, no),
    }  # fmt: skip
    return lambda primitive, *operands: primitives[primitive](*operands)
