"""This module generates the SIMD code that warps one register of pixels.

A step has two stages. The first locates its pixels, and notes their offsets and fractions in a slot
of memory. The second loads the samples with scalar loads, since gathers are often slower.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu.expression_code import Code
from opkernels._backends.cpu.jit import I32, I64
from opkernels._backends.cpu.shuffles import transposed_pieces
from opkernels._backends.cpu.simd import broadcast, call_llvm, join, pick
from opkernels._backends.cpu.target import LANES
from opkernels._core.expressions import Value, in_order
from opkernels._core.integers import ceil_div
from opkernels._kernels.warp.problem import Build
from opkernels._kernels.warp.traced import traced

FAR, NEAR, INSIDE = range(3)  # A step has no pixel near the source, or some, or all inside it.
_LOADS = "fetch", "word"


class Scene(NamedTuple):
    """This is what all the steps of a task share."""

    planes: Any
    pitches: Any
    size: Any
    matrix: Any
    levels: Any


class Stages:
    """These make kernel helpers that take a `Scene` as a plain tuple, a slot, and the points."""

    def __init__(self, build: Build, isa: str) -> None:
        self._formula, self._isa, self._lanes = traced(build), isa, LANES[isa]
        self._loads = {_origin(x): x for x in in_order(self._formula.inside) if x.op in _LOADS}
        self.slot_words = (len(self._loads) + len(self._formula.fractions)) * self._lanes

    def tester(self) -> Any:
        """Return `is_deep(scene, point)`, which says whether all lanes are deep inside."""

        @intrinsic
        def is_deep(_: Any, scene: Any, point: Any) -> Any:
            return types.boolean(scene, point), lambda _, b, __, args: _Step(
                b, self._isa, *args
            ).lanes_that(self._formula.is_deep_inside, "and")

        return is_deep

    def locator(self, tests: bool) -> Any:
        """Return `locate(scene, slot, point)`, which gives the step's case, or assumes INSIDE.

        The slot starts with the offsets in the first plane, which are valid only if it is INSIDE.
        """

        @intrinsic
        def locate(_: Any, scene: Any, slot: Any, point: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                step, f = _Step(b, self._isa, args[0], args[2]), self._formula
                values = [*map(step.offsets, self._loads.values()), *map(step.value, f.fractions)]
                for i, x in enumerate(values):
                    b.store(x, b.gep(b.bitcast(args[1], x.type.as_pointer()), [I64(i)]))
                case = cgutils.alloca_once_value(b, I64(INSIDE))
                if tests:
                    with b.if_then(b.not_(step.lanes_that(f.is_inside, "and")), likely=False):
                        b.store(b.zext(step.lanes_that(f.is_near, "or"), I64), case)
                return b.load(case)

            return types.int64(scene, slot, point), emit

        return locate

    def sampler(self, case: int) -> Any:
        """Return `sample(scene, slot, point, fills)`, which gives the channels in this case."""
        f = self._formula

        @intrinsic
        def sample(_: Any, scene: Any, slot: Any, point: Any, fills: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
                step = _Step(b, self._isa, args[0], args[2], args[3])
                if case == INSIDE:
                    parts = (
                        b.gep(args[1], [I64(i)]) for i in range(0, self.slot_words, self._lanes)
                    )
                    step.spilled = dict(zip(self._loads, parts, strict=False))
                    floats = ir.VectorType(ir.FloatType(), self._lanes).as_pointer()
                    for fraction, part in zip(f.fractions, parts, strict=True):
                        step.code.assume(fraction, [b.load(b.bitcast(part, floats))])
                results = {FAR: f.filled, NEAR: f.anywhere, INSIDE: f.inside}[case]
                return context.make_tuple(b, fills, list(map(step.value, results)))

            return fills(scene, slot, point, fills), emit

        return sample


def _origin(load: Value) -> tuple[int, ...]:
    """Return a key that loads share if their addresses differ by constants."""
    return load.setting[0], *map(id, load.operands)


class _Step:
    """This emits a formula's nodes for one register of pixels."""

    def __init__(self, builder: Any, isa: str, scene: Any, point: Any, fills: Any = None) -> None:
        self.b, self.fills = builder, fills
        self.code = Code(builder, isa, False, self._leaf)
        self.scene, self.point = Scene(*cgutils.unpack_tuple(builder, scene)), point
        self.spilled: dict[tuple[int, ...], Any] = {}  # where each origin's offsets lie in memory
        self._runs: dict[Any, list[Any]] = {}

    def value(self, value: Value) -> Any:
        return self.code.wide(value)[0]

    def lanes_that(self, test: Value, how: str) -> Any:
        name = f"llvm.vector.reduce.{how}.v{self.code.lanes}i1"
        return call_llvm(self.b, name, ir.IntType(1), self.value(test))

    def offsets(self, load: Value) -> Any:
        b, (rows, starts) = self.b, map(self.value, load.operands)
        pitch = b.trunc(b.extract_value(self.scene.pitches, load.setting[0]), I32)
        return b.add(b.mul(rows, broadcast(b, pitch, self.code.lanes)), starts)

    def _leaf(self, value: Value) -> Any:
        b, lanes, first = self.b, self.code.lanes, value.setting[0]
        if value.op == "word":
            k, key = value.setting[4], (_origin(value), value.setting[:3], value.setting[4] // 4)
            if key not in self._runs:
                self._runs[key] = self._run(value, k // 4 * 4)
            return self._runs[key][k % 4]
        if value.op == "fetch":
            samples = [b.load(address) for address in self._addresses(value)]
            vector = ir.VectorType(samples[0].type, lanes)(None)
            for lane, sample in enumerate(samples):
                vector = b.insert_element(vector, sample, I32(lane))
            return vector if value.dtype.kind == "f" else b.zext(vector, ir.VectorType(I32, lanes))
        if value.op == "fill":
            return b.extract_value(self.fills, first)
        if first in ("y", "x"):
            return b.extract_value(self.point, "yx".index(first))
        if value.op == "variable":
            side = b.extract_value(self.scene.size, ("height", "width").index(first))
            return broadcast(b, b.trunc(side, I32), lanes)
        table = self.scene.matrix if value.op == "matrix" else self.scene.levels
        number = b.load(b.gep(table, [I64(first + 4 * (value.op == "offset"))]))
        number.set_metadata("invariant.load", b.module.add_metadata([]))
        return broadcast(b, number, lanes)

    def _addresses(self, load: Value) -> list[Any]:
        b, (plane, down, across, *_) = self.b, load.setting
        if (origin := _origin(load)) not in self.spilled:
            offsets = self.offsets(load)
            b.store(offsets, spare := cgutils.alloca_once(b, offsets.type))
            # LLVM would turn the loads back into extracts, which are slower.
            kind = ir.FunctionType(I32.as_pointer(), [spare.type])
            self.spilled[origin] = b.asm(kind, "", "=r,0,~{memory}", [spare], True)
        start, pitch = (b.extract_value(each, plane) for each in self.scene[:2])
        base = b.gep(start, [b.add(b.mul(pitch, I64(down)), I64(across))])
        slots = (b.gep(self.spilled[origin], [I32(lane)]) for lane in range(self.code.lanes))
        return [b.gep(base, [b.sext(b.load(slot), I64)]) for slot in slots]

    def _run(self, load: Value, first: int) -> list[Any]:
        """Load up to four words from word `first` on, and return a register for each."""
        b, lanes, words = self.b, self.code.lanes, ceil_div(load.setting[3], 4) - first
        width = 4 if words > 2 else words
        kind, each = ir.VectorType(I32, width), 4 // width
        starts = (
            b.gep(b.bitcast(x, I32.as_pointer()), [I32(first)]) for x in self._addresses(load)
        )
        parts = [b.load(b.bitcast(start, kind.as_pointer()), align=1) for start in starts]
        pieces = range(0, lanes, 4)
        registers = [
            join(b, [parts[piece + i * each + j] for piece in pieces for j in range(each)])
            for i in range(width)
        ]
        if width != 2:
            return transposed_pieces(b, registers) if width == 4 else registers
        order = [i // 4 * 4 + i % 2 * 2 + i // 2 % 2 * lanes for i in range(lanes)]
        return [pick(b, registers[0], registers[1], (i + word for i in order)) for word in (0, 1)]
