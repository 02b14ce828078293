"""Strided moves on CUDA and OpenCL: the launcher of strided.cu and strided.cl."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core.device import Array
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, each_source, in_turn, register
from opkernels._core.sources import SUFFIXES, Source
from opkernels._kernels.strided.problem import (
    INTEGERS,
    MAX_CHAIN_LENGTH,
    MOST_AXES,
    MOST_SOURCES,
    Copy,
    Problem,
    Strided,
)

GROUP, WALKS = 256, 1 + MOST_SOURCES
_WORD = np.dtype(np.float32)


@dataclass(frozen=True, repr=False)
class Runs(Strided):
    device: str
    name, tile = "strided_runs", (8, 8)

    def sources(self, problem: Problem, on_cpu: bool = False) -> tuple[Source]:
        src, dst = (np.dtype(name).itemsize for name in problem.moved_dtypes)
        sizes = {"SRC_BYTES": src, "DST_BYTES": dst, "WIDTH": 16 if on_cpu else 16 // dst}
        limits = {"AXES": MOST_AXES, "WALKS": WALKS, "LINKS": MAX_CHAIN_LENGTH}
        return (Source.of(f"ops/strided{SUFFIXES[self.device]}", **sizes, **limits),)

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        (source,) = self.sources(problem, device.is_cpu)
        moves = []
        for move in problem.launches():
            items, settings = _settings(move, source.constant("WIDTH"))
            moves.append((move, device.binder(source, items, GROUP, (), settings)))
        whole = problem.result.dtype.name in INTEGERS

        def bind(src: Array, dst: Array, workspace: None) -> Callable[[], None]:
            arrays = [dst, *each_source(src)]
            if whole:
                arrays = [device.view(a, 0, (1,), _WORD, (4,)) if a.size else a for a in arrays]
            return in_turn(*(
                binder(arrays[0], *_filled([arrays[1 + w.source] for w in move.views[1:]]))
                for move, binder in moves
            ))  # fmt: skip

        return Launch(bind)


def _filled(values: Sequence[Any], count: int = MOST_SOURCES, filler: Any = None) -> list[Any]:
    return [*values, *[filler] * (count - len(values))]


def _settings(move: Copy, width: int) -> tuple[int, bytes]:
    """The number of items, and the bytes of `struct Copy`."""
    *outer, columns = move.sizes
    # An axis is its size, its step through the columns, and its step along each walk.
    steps = list(zip(*(walk.steps for walk in move.views), strict=True))
    axes = [(size, 0, *step) for size, step in zip(outer, steps, strict=False)][::-1]
    runs = (ceil_div(columns, width), width, *(width * step for step in steps[-1]))
    # In a transposition, neighbouring items read neighbours.
    first = [] if move.crossing is None else [axes.pop(-1 - move.crossing)]
    axes = [*first, runs, *axes]
    items = math.prod(axis[0] for axis in axes)
    table = np.zeros((MOST_AXES + 3, 2 + WALKS), np.int64)
    table[: len(axes), : len(runs)] = axes
    for i, w in enumerate(move.views):
        aligned = w.steps[-1] == 1 and math.gcd(width, columns, w.start, *w.steps[:-1]) == width
        table[MOST_AXES:, 2 + i] = w.start, w.steps[-1], aligned
    counts = np.array([items, columns, len(axes), len(move.views), len(move.chain)], np.int64)
    functions, taken, values = (_filled(part, MAX_CHAIN_LENGTH, 0) for part in move.links())
    with np.errstate(over="ignore"):
        links = np.array([functions, taken], np.int32), np.array(values, np.float32)
    parts = counts, table[:MOST_AXES], table[MOST_AXES:, 2:], *links
    return items, b"".join(part.tobytes() for part in parts)


KERNELS = register(*map(Runs, SUFFIXES))
