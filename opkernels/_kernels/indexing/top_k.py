"""Top-k returns the indices of the best `k` elements of each line, best first. It is stable.

An array is viewed as (outer, size, inner), and a line runs along the middle axis. Kernels compare
keys: signed integers that are made from an element's bits, and of which the least is the best.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core import layouts
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import INT64
from opkernels._core.integers import axis_of, ceil_div, round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.param import BaseParam
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.indexing import family
from opkernels._kernels.indexing.family import ANY, GROUP, Indexing
from opkernels._runtime.operator import Input

MAX_SIZE = 2**31 - 1
STAGES = ("heap", "bitonic", "tree", "merge")
TILE, FAN_IN = 2048, 8  # elements that a block sorts, and runs that are merged at once
STRIP = 256  # neighbouring lines whose best elements a CPU finds together
DIGITS = 256  # of a CPU's radix sort


class Keys(NamedTuple):
    """A float's key is its magnitude's bits with its sign, and an integer's is its value.

    Either is then XORed with `flip`.
    """

    flip: Index
    infinity: Index  # the bits of a float's infinity, or 0 for an integer
    nan: Index  # the key of a NaN
    first_nan: Index  # the key of a NaN that starts its line
    bound: Index  # Elements with a greater key are left out.
    backwards: Index  # whether the last of equal elements is the best


@dataclass(frozen=True)
class Problem(family.Problem):
    axis: int
    largest: bool
    scan: str | None
    above: float | None

    @property
    def box(self) -> tuple[int, int, int]:
        shape, axis = self.operands[0].shape, self.axis
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    @property
    def k(self) -> int:
        return self.result.shape[self.axis]

    @property
    @np.errstate(over="ignore")
    def keys(self) -> Keys:
        dtype, bits = self.dtype, f"i{self.dtype.itemsize}"
        worst = int(np.iinfo(np.int64 if dtype.itemsize == 8 else np.int32).max)
        flip = -self.largest ^ (int(np.iinfo(bits).min) if dtype.kind == "u" else 0)
        infinity = int(np.array(np.inf, dtype.numpy).view(bits)) if dtype.is_float else 0
        if self.scan:
            return Keys(flip, infinity, worst, ~worst, worst, self.scan == "last")
        if self.above is None:
            return Keys(flip, infinity, worst ^ flip, worst ^ flip, worst, False)
        nearest = np.array(self.above).astype(dtype.numpy)
        key = int(abs(nearest).view(bits)) * (-1 if nearest < 0 else 1)
        least = infinity + 1 if math.isnan(self.above) else key + (float(nearest) <= self.above)
        return Keys(flip, infinity, worst, worst, ~least, False)

    def reference(self, *arrays: Any) -> np.ndarray:
        x = np.moveaxis(arrays[0], self.axis, -1)
        x = x.astype(np.float64) if self.dtype.is_float else x
        places, is_nan = np.broadcast_to(np.arange(x.shape[-1]), x.shape), x != x
        values = (-x if self.dtype.is_float else ~x) if self.largest else x
        if self.scan:
            tier = is_nan * np.where(places == 0, -1, 1)
        elif self.above is None:
            tier = is_nan * (-1 if self.largest else 1)
        else:
            tier = ~(x > self.above)
        ties = -places if self.scan == "last" else places
        order = np.lexsort((ties, values, tier))[..., : self.k]
        if self.above is not None:
            order = np.where(np.take_along_axis(tier, order, -1), -1, order)
        return np.moveaxis(order, -1, self.axis)


class Param(BaseParam):
    """NaN is greater than any number. `k` is by default the whole line.

    scan: "first" or "last" makes this an argmax or argmin that takes that one of equal elements.
        As in a scan by comparisons, a NaN is then the best only if it starts its line.
    above: for the largest floats, leaves out all that are not greater. The result is padded by -1.
    """

    k: int | None
    axis: int
    largest: bool
    scan: str | None
    above: float | None

    def __init__(
        self,
        k: int | None = None,
        axis: int = -1,
        largest: bool = True,
        scan: str | None = None,
        above: float | None = None,
    ) -> None:
        self._freeze(k=k, axis=axis, largest=largest, scan=scan, above=above)

    def _problem(self, src: TensorSpec) -> Problem:
        axis = axis_of(self.axis, len(src.shape))
        k = src.shape[axis] if self.k is None else self.k
        if not 0 <= k <= src.shape[axis]:
            raise ValueError(f"it asks for {k} of {src.shape[axis]} values")
        if src.shape[axis] > MAX_SIZE:
            raise ValueError(f"its axis may have at most {MAX_SIZE:,} values")
        result = TensorSpec((*src.shape[:axis], k, *src.shape[axis + 1 :]), INT64)
        return Problem((src,), result, axis, self.largest, self.scan, self.above)


class CpuArguments(NamedTuple):
    keys: Keys
    outer: int
    size: int
    inner: int
    k: int
    units: int  # lines, or strips of lines
    block: int  # units per task
    capacity: int  # the most candidates that are kept at once
    share: int  # words of workspace for each thread


class Arguments(NamedTuple):
    """A stage writes `runs` sorted runs for each line. Each has the best of `span` elements."""

    dst: Annotated[Array, CType.pointer("Index")]
    workspace: Annotated[Array, CType.pointer("Entry")]
    src: Annotated[Array, CType.pointer("const Bits")]
    keys: Keys
    lines: Index
    size: Index
    inner: Index
    k: Index
    span: Index
    runs: Index
    read_at: Index  # in entries of the workspace
    write_at: Index
    stage: int
    lanes: int  # threads that share a run, in the stage "tree"


class _Lines(Indexing):
    def prepare(self, p: Problem, param: Any, device: Cpu) -> Launch:
        (outer, size, inner), k = p.box, p.k
        if k == 1:
            units, work, capacity = outer * ceil_div(inner, STRIP), size * min(inner, STRIP), STRIP
        else:
            units, work = outer * inner, 8 * size
            capacity = round_up(min(2 * k + 16, size) + 16, 16)
        block, share = ceil_div(1 << 14, work), 4 * capacity + DIGITS + 16
        arguments = CpuArguments(p.keys, *p.box, k, units, block, capacity, share)
        # Both are built at once, because `k` may follow a count that changes with each call.
        best, select = (self.function(name, p.dtype.itemsize) for name in ("best", "select"))
        parallel = Parallel(
            best if k == 1 else select, arguments, ceil_div(units, block), device.traits.threads,
            loads=units * work,
        )  # fmt: skip
        return family.on_cpu(parallel, 8 * share * parallel.threads)


class _Runs(Indexing):
    """The first stage is the kernel's variant. Merges follow until each line has one run."""

    @property
    def tile(self) -> tuple[int]:
        return (TILE,)

    def refusal(self, p: Problem, traits: Any) -> str | None:
        return "it finds only the best element" if self.variant == "tree" and p.k > 1 else None

    def cost(self, p: Problem, traits: Any) -> float:
        _, size, inner = p.box
        if getattr(traits, "is_cpu", False) or size <= 16 or (p.k == 1 and inner > 1):
            return self.variant != "heap"
        return self.variant != ("tree" if p.k == 1 else "bitonic")

    def sources(self, p: Problem) -> tuple[Source, ...]:
        bits, key = self.integer(p.dtype.itemsize), self.integer(max(p.dtype.itemsize, 4))
        if self.device == "cuda":
            return (self.source(BITS=bits, KEY=key),) * 2
        stages = self.variant, "merge"
        return tuple(self.source(BITS=bits, KEY=key, STAGE=stage.upper()) for stage in stages)

    def prepare(self, p: Problem, param: Any, device: Accelerator) -> Launch:
        (outer, size, inner), k, keys, (first, merge) = p.box, p.k, p.keys, self.sources(p)
        lines, whole = outer * inner, 1 << (size - 1).bit_length()
        small = device.group_size(merge, 8 if device.is_cpu else GROUP)
        group = small if self.variant == "heap" else device.group_size(first, GROUP)
        span = {
            "heap": max(FAN_IN * k, 1 << 15 if device.is_cpu else 256),
            "bitonic": min(whole, TILE),
            "tree": 4 * TILE,
        }[self.variant]
        lanes = min(max(whole // 8, 1), group)
        spans = [span]
        while spans[-1] < size:
            spans.append(spans[-1] * FAN_IN)
        entries = [lines * ceil_div(size, span) * min(k, span) for span in spans]
        # The stages write the workspace's two halves in turn.
        half, binders = max(entries[::2]), []
        for i, span in enumerate(spans):
            runs, stage = ceil_div(size, span), "merge" if i else self.variant
            arguments = Arguments(
                PER_CALL, PER_CALL, PER_CALL, keys, lines, size, inner, k, span, runs,
                (1 - i % 2) * half, i % 2 * half, STAGES.index(stage), lanes,
            )  # fmt: skip
            if i:
                binders.append(device.binder(merge, entries[i - 1], small, arguments))
            else:
                threads = {"heap": 1, "bitonic": group, "tree": lanes}[stage]
                binders.append(device.binder(first, lines * runs * threads, group, arguments))
        return Launch(
            lambda src, dst, scratch: in_sequence(*(bind(dst, scratch, src) for bind in binders)),
            2 * max(p.dtype.itemsize, 4) * (half + max(entries[1::2], default=0)),
        )


OPERATOR = family.operator(
    Param,
    [
        _Lines("top_k", "cpu", "lines"),
        *(_Runs("top_k", device, stage) for device in SUFFIXES for stage in STAGES[:-1]),
    ],
    [Input("src", ANY)],
    layouts.along_axis,
)
