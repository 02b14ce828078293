"""This module traces a warp for the kernels, which choose among its three cases at run time.

The inputs are the variables `y`, `x`, `height` and `width`; the indexed `matrix`, `fill`, `gain`
and `offset`; and two kinds of load, whose operands are a row and a sample in it:

- `fetch`, set to (plane, rows further, samples further), gives one sample.
- `word`, set to those and then (bytes, k), gives 32-bit word k of a run of bytes that starts there.
"""

import functools
from typing import NamedTuple

from opkernels._core.expressions import FLOAT, INT, Number, Value, lifted, node, variable
from opkernels._kernels.pixels import pixel
from opkernels._kernels.warp import formula
from opkernels._kernels.warp.problem import MATRIX_WORDS, Build


class Traced(NamedTuple):
    is_inside: Value
    is_near: Value
    is_deep_inside: Value
    inside: list[Value]
    anywhere: list[Value]
    filled: list[Value]  # the result unless `is_near`
    fractions: list[Value]  # those of the places that `inside` uses


@functools.lru_cache(64)
def traced(build: Build) -> Traced:
    c, per_word = build.conversion, 4 // build.conversion.dtype.itemsize

    def indexed(name: str, count: int) -> list[Value]:
        return [node(name, (), FLOAT, setting=(i,)) for i in range(count)]

    given = formula.Inputs(
        [variable(name, FLOAT) for name in "yx"],
        indexed("matrix", MATRIX_WORDS),
        (variable("height", INT), variable("width", INT)),
        *(indexed(name, build.channels) for name in ("fill", "gain", "offset")),
    )
    places, wanted = formula.locate(build, given), dict[tuple[int, ...], set[int]]()

    def fetch(plane: int, row: Number, start: Number, offset: int) -> Value:
        (row, down), (start, across) = _less_constant(row), _less_constant(start)
        wanted.setdefault((plane, down, id(row), id(start)), set()).add(across + offset)
        return pixel.sample(c, "fetch", (row, start), (plane, down, across + offset))

    def from_words(plane: int, row: Number, start: Number, offset: int) -> Value:
        (row, down), (start, across) = _less_constant(row), _less_constant(start)
        first, last = _run_around(
            across + offset, wanted[plane, down, id(row), id(start)], per_word
        )
        k, part = divmod(across + offset - first, per_word)
        setting = plane, down, first, (last + 1 - first) * c.dtype.itemsize, k
        word, bits = node("word", (row, start), INT, setting=setting), 32 // per_word
        return word.view(FLOAT) if per_word == 1 else word >> part * bits & (1 << bits) - 1

    # The first trace finds which samples lie together. It is kept, so that its nodes are shared.
    _kept = formula.inside(build, given, places, fetch)
    cases = (
        formula.inside(build, given, places, from_words),
        formula.anywhere(build, given, places, fetch),
        formula.filled(build, given),
    )
    tests = (
        f(build, given, places)
        for f in (formula.is_inside, formula.is_near, formula.is_deep_inside)
    )
    inside, anywhere, filled = ([lifted(x, FLOAT) for x in case] for case in cases)
    fractions = [place.fraction for place in places if build.method != "nearest"]
    return Traced._make((*tests, inside, anywhere, filled, fractions))


def _less_constant(x: Value) -> tuple[Value, int]:
    """Split an integer into a constant and the rest."""
    if x.op not in ("add", "multiply") or x.operands[1].op != "constant":
        return x, 0
    (rest, inner), outer = _less_constant(x.operands[0]), x.operands[1].setting
    return (rest, inner + outer) if x.op == "add" else (rest * outer, inner * outer)


def _run_around(offset: int, offsets: set[int], gap: int) -> tuple[int, int]:
    """Return the ends of the run of `offsets`, no more than `gap` apart, that includes `offset`."""
    first = last = offset
    for other in sorted(offsets):
        last = other if last < other <= last + gap else last
    for other in sorted(offsets, reverse=True):
        first = other if first - gap <= other < first else first
    return first, last
