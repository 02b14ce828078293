"""This kernel helper multiplies several narrow numbers in each 32-bit lane, and sums them."""

import functools
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import broadcast, call_llvm, join, pick
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.cpu.translation import features
from opkernels._core.dtypes import BFLOAT16, INT16, UINT8, DType

_PAIR_PRODUCTS = {"avx2": "llvm.x86.avx2.pmadd.wd", "avx512": "llvm.x86.avx512.pmaddw.d.512"}


def dot_product(isa: str, dtype: DType) -> Any:
    """Return `add_dots(word, weights, total)`, which adds to each lane a dot product of two words.

    `word` is 32 bits of `dtype`, and `weights` has a word for each lane. With bytes, the weights
    count as int8. Integer sums are exact, in int32. bfloat16 needs `Traits.bfloat16_dot`, has sums
    in float32, and counts subnormal numbers as zero.
    """
    lanes, count = LANES[isa], 4 // dtype.itemsize
    in_register = _instruction(Traits(isa, 1, features()), dtype)

    @intrinsic
    def add_dots(_: Any, word: Any, weights: Any, total: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            word, weights, total = args
            if not in_register:
                return _lane_by_lane(dtype, builder, total, word, weights)
            spread = _from_a_lane if isa == "neon" else broadcast
            words = spread(builder, builder.bitcast(word, I32), lanes)
            a = builder.bitcast(words, ir.VectorType(word.type.element, count * lanes))
            parts = [
                in_register(
                    builder,
                    pick(builder, total, total, range(i, i + lanes)),
                    a,
                    pick(builder, weights, weights, range(count * i, count * (i + lanes))),
                )
                for i in range(0, total.type.count, lanes)
            ]
            return join(builder, parts)

        return total(word, weights, total), emit

    return add_dots


def _instruction(traits: Traits, dtype: DType) -> Any:
    """Return `emit(builder, total, a, b)` for one register, or None if there is no instruction."""
    if dtype == BFLOAT16:
        return functools.partial(_on_words, "llvm.x86.avx512bf16.dpbf16ps.512")
    if traits.vnni and dtype in (INT16, UINT8):
        name = "vpdpwssd" if dtype == INT16 else "vpdpbusd"
        return functools.partial(_on_words, f"llvm.x86.avx512.{name}.{32 * LANES[traits.isa]}")
    if dtype == INT16 and traits.isa in _PAIR_PRODUCTS:
        return functools.partial(_multiply_pairs, _PAIR_PRODUCTS[traits.isa])
    if dtype == traits.byte_dot:
        name = f"llvm.aarch64.neon.{'usdot' if dtype == UINT8 else 'sdot'}.v4i32.v16i8"
        # `sdot` can take one lane of its last operand, which saves the broadcast.
        order = slice(None, None, 1 if dtype == UINT8 else -1)
        return lambda builder, total, *x: call_llvm(builder, name, total.type, total, *x[order])
    return None


def _from_a_lane(builder: Any, word: Any, lanes: int) -> Any:
    """Broadcast a word that is already in a register, so that an instruction can index its lane.

    LLVM would broadcast it as it loads it, and that load needs an addition for its address.
    """
    vector = builder.insert_element(ir.VectorType(I32, lanes)(ir.Undefined), word, I32(0))
    held = builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=w,0", [vector], False)
    return pick(builder, held, held, [0] * lanes)


def _on_words(name: str, builder: Any, total: Any, a: Any, b: Any) -> Any:
    words = (builder.bitcast(x, ir.VectorType(I32, total.type.count)) for x in (a, b))
    return call_llvm(builder, name, total.type, total, *words)


def _multiply_pairs(name: str, builder: Any, total: Any, a: Any, b: Any) -> Any:
    total = builder.add(total, call_llvm(builder, name, total.type, a, b))
    # This empty asm stops LLVM from reassociating the adds, which would cost registers.
    kind = ir.FunctionType(total.type, [total.type])
    return builder.asm(kind, "", "=v,0", [total], side_effect=False)


def _lane_by_lane(dtype: DType, builder: Any, total: Any, word: Any, weights: Any) -> Any:
    count, widen = 4 // dtype.itemsize, builder.zext if dtype == UINT8 else builder.sext
    for first in range(count):
        x = pick(builder, word, word, [first] * total.type.count)
        y = pick(builder, weights, weights, range(first, weights.type.count, count))
        total = builder.add(total, builder.mul(widen(x, total.type), builder.sext(y, total.type)))
    return total
