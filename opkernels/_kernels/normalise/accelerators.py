"""Launch kernels_cuda/ops/normalise.cu and kernels_cl/ops/normalise.cl."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from opkernels._core.device import Accelerator
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.normalise.problem import Normalise, Problem

GROUP, WARP = 256, 32
MAX_WARP_LINE = 1024  # A longer line is worth a whole block.
LRN_RUN = 8  # elements of a line per thread


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    items: Index
    size: Index
    inner: Index
    before: Index
    after: Index
    bias: float
    gain: float
    power: float


@dataclass(frozen=True, repr=False)
class Lines(Normalise):
    """For softmax, a line goes to `threads` threads: one, a warp or a whole work-group.

    For LRN, each thread handles a short run of a line.
    """

    device: str
    threads: int

    @property
    def name(self) -> str:
        return "normalise_" + {1: "lines", WARP: "warp_lines", GROUP: "shared_lines"}[self.threads]

    @property
    def shared(self) -> bool:
        return self.threads > 1

    @property
    def tile(self) -> tuple[int]:
        return (self.threads if self.shared else LRN_RUN,)

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return "it supports only softmax" if self.shared and problem.mode == "lrn" else None

    def cost(self, problem: Problem, traits: Any) -> float:
        outer, size, inner = problem.box
        long = size > 64 and (inner == 1 or outer * inner < 8 * size)
        if self.threads == WARP:  # It spares many short lines the barriers of a block.
            return -1 if inner == 1 and WARP // 2 < size <= min(MAX_WARP_LINE, outer) else 2
        return self.shared != (long and not getattr(traits, "is_cpu", False))

    def sources(self, problem: Problem) -> tuple[Source]:
        return (
            Source.of(
                f"ops/normalise{SUFFIXES[self.device]}", MODE=problem.mode.upper(),
                SRC=problem.operand.dtype, DST=problem.dst.dtype, THREADS=self.threads,
                GROUP=GROUP, WIDTH=LRN_RUN,
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, (source,), (outer, size, inner) = problem, self.sources(problem), problem.box
        items = math.prod((outer, ceil_div(size, LRN_RUN) if p.mode == "lrn" else 1, inner))
        arguments = Arguments(
            PER_CALL, PER_CALL, items, size, inner, *p.reach, p.bias, p.gain, p.power
        )
        group = device.group_size(source, GROUP) if self.shared or not device.is_cpu else 8
        bind = device.binder(source, items * min(self.threads, group), group, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


KERNELS = (*(Lines(device, n) for device in SUFFIXES for n in (1, GROUP)), Lines("cuda", WARP))
