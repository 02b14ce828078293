"""This module generates the SIMD code that applies a colour matrix on the CPU.

Bytes are split into even and odd pixels in 16-bit lanes, which line up with subsampled chroma. x86
multiplies and adds pairs of such lanes in one instruction (pmaddwd), and narrows with saturation in
another. A weight too large for 16 bits is split over the pair (x, 128 x), so the result is exact.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import VectorType, call_llvm, constant, pick
from opkernels._kernels.pixels.formats import PAIRS, Format
from opkernels._kernels.pixels.matrix import Matrix, Row

_X86 = {
    "avx2": ("avx2.pmadd.wd", "avx2.packssdw", "avx2.packuswb"),
    "avx512": ("avx512.pmaddw.d.512", "avx512.packssdw.512", "avx512.packuswb.512"),
}


def transformer(matrix: Matrix, src: Format, dst: Format, isa: str) -> Any:
    """Return an intrinsic that maps a tuple of `src`'s channel vectors to a tuple of `dst`'s.

    Subsampled chroma has half as many lanes. On x86, a vector of bytes must fill one register.
    """

    @intrinsic
    def transform(_: Any, channels: Any) -> Any:
        luma = channels[0]
        chroma = VectorType(luma.dtype, luma.lanes // 2) if dst.subsampled else luma
        result = types.Tuple.from_types([luma, *[chroma] * (len(matrix.rows) - 1)])

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            inputs = cgutils.unpack_tuple(builder, args[0])
            if luma.dtype == types.float32:
                outputs = [_float_row(builder, row, inputs) for row in matrix.rows]
            else:
                code = _X86Bytes if luma.dtype == types.uint8 and isa in _X86 else _Integers
                outputs = code(builder, inputs[0].type, isa).apply(matrix, src, dst, inputs)
            return context.make_tuple(builder, result, outputs)

        return result(channels), emit

    return transform


def _float_row(builder: Any, row: Row, inputs: Sequence[Any]) -> Any:
    total = constant(inputs[0], row.offset) if row.offset or not any(row.weights) else None
    for weight, x in zip(row.weights, inputs, strict=True):
        if weight and total is None:
            total = x if weight == 1 else builder.fmul(x, constant(x, weight))
        elif weight:
            name = f"llvm.fmuladd.v{x.type.count}f32"
            total = call_llvm(builder, name, x.type, x, constant(x, weight), total)
    return total


class _Integers:
    """This class emits portable fixed-point code, for uint8 or uint16 on any processor."""

    def __init__(self, builder: Any, samples: Any, isa: str) -> None:
        self.builder, self.samples, self.isa = builder, samples, isa
        self.bits, self.half = samples.element.width, samples.count // 2
        self.wide = ir.VectorType(ir.IntType(2 * self.bits), self.half)

    def apply(self, matrix: Matrix, src: Format, dst: Format, inputs: list[Any]) -> list[Any]:
        b = self.builder
        if src.bits < self.bits:
            inputs = [b.lshr(x, constant(x, self.bits - src.bits)) for x in inputs]
        if matrix.floor:
            floor = constant(inputs[0], matrix.floor)
            name = f"llvm.usub.sat.v{self.samples.count}i{self.bits}"
            inputs[0] = call_llvm(b, name, self.samples, inputs[0], floor)
        even, odd = zip(*map(self.split, inputs), strict=True)
        sampled = list(map(b.add, even, odd)) if dst.layout == PAIRS else even
        outputs, first = [], (None, None)
        for i, row in enumerate(matrix.rows):
            row = row._replace(offset=row.offset + row.weights[0] * matrix.floor)
            if row.is_copy:
                outputs.append(
                    inputs[row.weights.index(1)]
                    if any(row.weights)
                    else constant(inputs[0], row.offset)
                )
            elif i and dst.subsampled:
                outputs.append(self.narrow(self.evaluate(row, sampled, None, False)))
            else:
                pair = [
                    self.evaluate(row, x, f, src.subsampled)
                    for x, f in zip((even, odd), first, strict=True)
                ]
                first = first if i else (pair[0], pair[1])
                outputs.append(self.merge(*pair))
        return outputs

    def split(self, x: Any) -> tuple[Any, Any]:
        """Return the even and the odd pixels, in lanes twice as wide.

        Subsampled chroma is shared by each pair of pixels, so it is returned twice.
        """
        b = self.builder
        if x.type.count == self.half:
            return (wide := b.zext(x, self.wide)), wide
        x = b.bitcast(x, self.wide)
        return b.and_(x, constant(x, (1 << self.bits) - 1)), b.lshr(x, constant(x, self.bits))

    def evaluate(self, row: Row, inputs: Sequence[Any], first: Any, shared_chroma: bool) -> Any:
        """Return a row's result in wide lanes, not yet saturated."""
        b, kind = self.builder, ir.VectorType(I32, self.half)
        total = kind([row.offset] * self.half)
        # Luma is added last, so that pixels with the same chroma can reuse the chroma terms.
        for weight, x in reversed(
            list(zip((*row.weights, row.feedback), (*inputs, first), strict=True))
        ):
            if weight:
                total = b.add(total, b.mul(b.sext(x, kind), constant(total, weight)))
        return b.trunc(b.ashr(total, constant(total, row.shift)), self.wide)

    def narrow(self, x: Any) -> Any:
        b = self.builder
        for comparison, bound in (("<", constant(x, 0)), (">", constant(x, (1 << self.bits) - 1))):
            x = b.select(b.icmp_signed(comparison, x, bound), bound, x)
        return b.trunc(x, ir.VectorType(self.samples.element, self.half))

    def merge(self, even: Any, odd: Any) -> Any:
        order = (i // 2 + i % 2 * self.half for i in range(2 * self.half))
        return pick(self.builder, self.narrow(even), self.narrow(odd), order)


class _X86Bytes(_Integers):
    """This class emits AVX2 or AVX-512 code for uint8.

    x86 unpacks and packs within each 128-bit block, so the pack undoes the unpack's permutation.
    """

    def evaluate(self, row: Row, inputs: Sequence[Any], first: Any, shared_chroma: bool) -> Any:
        b, kind = self.builder, ir.VectorType(I32, self.half // 2)
        multiply, pack, _ = (f"llvm.x86.{name}" for name in _X86[self.isa])
        pairs, small = [], []
        weighted = zip((*row.weights, row.feedback), (*inputs, first), strict=True)
        for i, (weight, x) in reversed(list(enumerate(weighted))):
            if abs(weight) >= 1 << 15 or (weight and shared_chroma and i == 0):
                pairs.append(((weight % 128, x), (int(weight) >> 7, b.shl(x, constant(x, 7)))))
            elif weight:
                small.append((weight, x))
        small += [(0, self.wide(None))] * (len(small) % 2)
        pairs[:0] = zip(small[0::2], small[1::2], strict=True)
        halves = []
        for start in (0, 4):
            order = [i // 8 * 8 + start + i % 8 // 2 + i % 2 * self.half for i in range(self.half)]
            total = kind([row.offset] * kind.count)
            for (u, x), (v, y) in pairs:
                weights = self.wide([u, v] * kind.count)
                total = b.add(total, call_llvm(b, multiply, kind, pick(b, x, y, order), weights))
            halves.append(b.ashr(total, constant(total, row.shift)))
        return call_llvm(b, pack, self.wide, *halves)

    def merge(self, even: Any, odd: Any) -> Any:
        both = call_llvm(self.builder, f"llvm.x86.{_X86[self.isa][2]}", self.samples, even, odd)
        order = (i // 16 * 16 + i % 16 // 2 + i % 2 * 8 for i in range(2 * self.half))
        return pick(self.builder, both, both, order)
