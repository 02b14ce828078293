"""This module generates SIMD code for a traced formula (_core/expressions.py).

With `narrow` lanes, a step handles one register of 16-bit lanes. An integer whose bounds allow it
stays there, and any other number takes two registers of 32-bit lanes. Those hold the low and the
high half of each 16-byte piece, which is the order that x86 unpacks to and packs from.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import call_llvm, constant, join, pick
from opkernels._backends.cpu.target import LANES
from opkernels._core.expressions import BOOL, COMPARISONS, FLOAT, INT, OPERATIONS, Value

I8, I16 = ir.IntType(8), ir.IntType(16)
_X86 = {
    "avx2": {"madd": "avx2.pmadd.wd", "pack": "avx2.pack{}"},
    "avx512": {"madd": "avx512.pmaddw.d.512", "pack": "avx512.pack{}.512"},
}
_WRAPPING = {
    "add": "add", "subtract": "sub", "multiply": "mul", "bitwise_and": "and_", "bitwise_or": "or_",
}  # fmt: skip
_FLOAT_OPERATORS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negative": "fneg",
}
_FLOAT_CALLS = {"fma": "fma", "absolute": "fabs", "floor": "floor", "rint": "roundeven"}
_ORDERED = {*COMPARISONS, "minimum", "maximum", "right_shift", "absolute"}  # These mind the sign.


def _signed(value: Value) -> bool:
    return value.low >= -(1 << 15) and value.high < 1 << 15


def _unsigned(value: Value) -> bool:
    return value.low >= 0 and value.high < 1 << 16


class Code:
    """This emits each node once. `leaf` emits an input, as one register of the step's lanes."""

    def __init__(self, builder: Any, isa: str, narrow: bool, leaf: Callable[[Value], Any]) -> None:
        self.builder, self.isa, self.has_narrow, self.leaf = builder, isa, narrow, leaf
        self.half = LANES[isa]
        self.lanes = self.half * (1 + narrow)
        self._done: dict[tuple[int, bool], Any] = {}

    def assume(self, value: Value, registers: list[Any]) -> None:
        """Use these wide registers for a node, which then is not computed."""
        self._done[id(value), True] = registers

    def wide(self, value: Value) -> list[Any]:
        if (id(value), True) not in self._done:
            self._done[id(value), True] = self._wide(value)
        return self._done[id(value), True]

    def narrow(self, value: Value) -> Any:
        """Return the low 16 bits of an integer that fits in them."""
        if (id(value), False) not in self._done:
            self._done[id(value), False] = self._narrow(value)
        return self._done[id(value), False]

    def words(self, value: Value, signed: bool) -> Any:
        """Return an integer saturated to int16 or uint16."""
        if (_signed if signed else _unsigned)(value):
            return self.narrow(value)
        return self.packed(self.wide(value), signed)

    def packed(self, pair: Sequence[Any], signed: bool) -> Any:
        """Saturate two registers to lanes of half the width. Each piece has a's, and then b's."""
        a, b = pair
        bits, count = a.type.element.width // 2, a.type.count
        kind = ir.VectorType(ir.IntType(bits), 2 * count)
        if self.isa in _X86:
            name = _X86[self.isa]["pack"].format("us"[signed] + ("sdw" if bits == 16 else "swb"))
            return call_llvm(self.builder, f"llvm.x86.{name}", kind, a, b)
        return self.saturated(join(self.builder, [a, b]), bits, signed)

    def saturated(self, x: Any, bits: int, signed: bool = False) -> Any:
        low = -(1 << bits - 1) if signed else 0
        x = self._call(
            "smin", self._call("smax", x, constant(x, low)), constant(x, low + 2**bits - 1)
        )
        return self.builder.trunc(x, ir.VectorType(ir.IntType(bits), x.type.count))

    def _is_narrow(self, value: Value) -> bool:
        """Return whether this node's own instruction can work on 16-bit lanes."""
        if not self.has_narrow or value.dtype == FLOAT or value.op in ("dot", "view", "astype"):
            return False
        numbers = [x for x in (value, *value.operands) if x.dtype != BOOL]
        tests = [x for x in value.operands if x.dtype == BOOL]
        if value.op in _ORDERED:
            return all(map(_signed, numbers)) or all(map(_unsigned, numbers))
        return all(_signed(x) or _unsigned(x) for x in numbers) and all(map(self._is_narrow, tests))

    def _narrow(self, value: Value) -> Any:
        if value.op == "constant":
            return ir.VectorType(I16, self.lanes)([value.setting] * self.lanes)
        if value.op not in OPERATIONS:
            return self.leaf(value)
        if not self._is_narrow(value):
            return self.packed(self.wide(value), _signed(value))
        signed = all(_signed(x) for x in value.operands if x.dtype != BOOL)
        return self._integer(value.op, signed, *map(self.narrow, value.operands))

    def _wide(self, value: Value) -> list[Any]:
        b, count = self.builder, self.lanes // self.half
        kind = ir.VectorType(ir.FloatType() if value.dtype == FLOAT else I32, self.half)
        if value.op == "constant":
            return [kind([value.setting] * self.half)] * count
        if value.dtype == INT and self._is_narrow(value):
            x = self.narrow(value)
            top = b.ashr(x, constant(x, 15)) if value.low < 0 else x.type(None)
            return [b.bitcast(pair, kind) for pair in self._zipped(x, top)]
        if value.op not in OPERATIONS:
            return [self.leaf(value)]
        if value.op == "dot":
            return self._dot(value)
        each = zip(*map(self.wide, value.operands), strict=True)
        if value.op in ("view", "astype"):
            cast = (
                b.bitcast if value.op == "view" else b.sitofp if value.dtype == FLOAT else b.fptosi
            )
            return [cast(x, kind) for (x,) in each]
        if value.operands[-1].dtype == FLOAT:
            return [self._float(value.op, *operands) for operands in each]
        return [self._integer(value.op, True, *operands) for operands in each]

    def _zipped(self, x: Any, y: Any) -> list[Any]:
        """Return the pairs of 16-bit lanes, in the order of the two wide registers."""
        n = self.lanes
        orders = ([i // 8 * 8 + at + i % 8 // 2 + i % 2 * n for i in range(n)] for at in (0, 4))
        return [pick(self.builder, x, y, order) for order in orders]

    def _call(self, name: str, *operands: Any) -> Any:
        kind = operands[0].type
        suffix = f"v{kind.count}{kind.element.intrinsic_name}"
        return call_llvm(self.builder, f"llvm.{name}.{suffix}", kind, *operands)

    def _integer(self, op: str, signed: bool, *x: Any) -> Any:
        b = self.builder
        if op in _WRAPPING:
            return getattr(b, _WRAPPING[op])(*x)
        if op in COMPARISONS:
            return (b.icmp_signed if signed else b.icmp_unsigned)(COMPARISONS[op], *x)
        if op in ("minimum", "maximum"):
            return self._call("us"[signed] + op[:3], *x)
        if op == "absolute":
            return self._call("abs", x[0], ir.IntType(1)(0)) if signed else x[0]
        return {"where": b.select, "right_shift": b.ashr if signed else b.lshr}[op](*x)

    def _float(self, op: str, *x: Any) -> Any:
        b = self.builder
        if op in _FLOAT_OPERATORS:
            return getattr(b, _FLOAT_OPERATORS[op])(*x)
        if op in COMPARISONS:
            return (b.fcmp_unordered if op == "not_equal" else b.fcmp_ordered)(COMPARISONS[op], *x)
        if op in ("minimum", "maximum"):
            return b.select(b.fcmp_ordered("<" if op == "minimum" else ">", *x), *x)
        return b.select(*x) if op == "where" else self._call(_FLOAT_CALLS[op], *x)

    def _dot(self, dot: Value) -> list[Any]:
        """x86 multiplies and adds pairs of 16-bit lanes in one instruction.

        A weight that is too large for it is split exactly over the pair (x, x << spare).
        """
        b, kind = self.builder, ir.VectorType(I32, self.half)
        (weights, offset), products = dot.setting, []
        waiting: list[tuple[int, Any]] = []

        def pair(*terms: tuple[int, Any]) -> list[Any]:
            (u, x), (v, y) = terms
            both, name = x.type([u, v] * self.half), f"llvm.x86.{_X86[self.isa]['madd']}"
            return [call_llvm(b, name, kind, each, both) for each in self._zipped(x, y)]

        for weight, value in zip(weights, dot.operands, strict=True):
            spare = min(15 - max(value.high, ~value.low).bit_length(), 7)
            if self.has_narrow and self.isa in _X86 and spare >= 0 and abs(weight) < 32767 << spare:
                x = self.narrow(value)
                if abs(weight) >= 1 << 15:
                    shifted = b.shl(x, constant(x, spare))
                    products.append(pair((weight % (1 << spare), x), (weight >> spare, shifted)))
                elif waiting:
                    products.append(pair(waiting.pop(), (weight, x)))
                else:
                    waiting.append((weight, x))
            else:
                products.append([b.mul(x, constant(x, weight)) for x in self.wide(value)])
        products += [pair(term, (0, term[1].type(None))) for term in waiting]
        start = kind([offset] * self.half)
        return [functools.reduce(b.add, terms, start) for terms in zip(*products, strict=True)]
