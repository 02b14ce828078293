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

GROUP = 256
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
    """For softmax, a line goes to one thread or, if `shared`, to a whole work-group.

    For LRN, each thread handles a short run of a line.
    """

    device: str
    shared: bool

    @property
    def name(self) -> str:
        return "normalise_shared_lines" if self.shared else "normalise_lines"

    @property
    def tile(self) -> tuple[int]:
        return (GROUP if self.shared else LRN_RUN,)

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return "it supports only softmax" if self.shared and problem.mode == "lrn" else None

    def cost(self, problem: Problem, traits: Any) -> float:
        outer, size, inner = problem.box
        long = size > 64 and (inner == 1 or outer * inner < 8 * size)
        return self.shared != (long and not getattr(traits, "is_cpu", False))

    def sources(self, problem: Problem) -> tuple[Source]:
        return (
            Source.of(
                f"ops/normalise{SUFFIXES[self.device]}", MODE=problem.mode.upper(),
                SRC=problem.operand.dtype, DST=problem.operand.dtype, SHARED=self.shared,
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
        bind = device.binder(source, items * (group if self.shared else 1), group, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


KERNELS = tuple(Lines(device, shared) for device in SUFFIXES for shared in (False, True))
