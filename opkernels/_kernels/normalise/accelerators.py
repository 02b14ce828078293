"""Launch kernels_cuda/ops/normalise.cu and kernels_cl/ops/normalise.cl."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from opkernels._core.device import Accelerator
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.normalise.problem import Normalise, Problem
from opkernels._kernels.teams import GROUP, team_size

HELD = 16  # A CUDA thread keeps at most this many elements of a line in its registers.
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
    team: int
    stride: int  # between a team's threads


@dataclass(frozen=True, repr=False)
class Lines(Normalise):
    """For softmax, a line goes to one thread or, if `shared`, to a team of them.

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
        if self.device == "cuda":
            return not self.shared
        long = size > 64 and (inner == 1 or outer * inner < 8 * size)
        return self.shared != (long and not traits.is_cpu)

    def sources(self, problem: Problem) -> tuple[Source]:
        p, each = problem, ceil_div(problem.box[1], self._team(problem)[0])
        holds = self.device == "cuda" and p.mode != "lrn"
        return (
            Source.of(
                f"ops/normalise{SUFFIXES[self.device]}", MODE=p.mode.upper(),
                SRC=p.operand.dtype, DST=p.dst.dtype, GROUP=GROUP if self.shared else 1,
                WIDTH=(4 if each <= 4 else HELD) if holds else LRN_RUN, LONG=holds and each > HELD,
            ),
        )  # fmt: skip

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, (source,), (outer, size, inner) = problem, self.sources(problem), problem.box
        items = math.prod((outer, ceil_div(size, LRN_RUN) if p.mode == "lrn" else 1, inner))
        group = device.group_size(source, GROUP) if self.shared or not device.is_cpu else 8
        team, stride = self._team(p, group)
        arguments = Arguments(
            PER_CALL, PER_CALL, items, size, inner, *p.reach, p.bias, p.gain, p.power, team, stride
        )
        bind = device.binder(source, round_up(items, stride) * team, group, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))

    def _team(self, p: Problem, group: int = GROUP) -> tuple[int, int]:
        """Return the size of a team, and the distance between its threads."""
        outer, size, inner = p.box
        if not self.shared or self.device == "opencl":
            return group if self.shared else 1, 1
        # Neighbouring threads read neighbouring lines, unless there are too few to fill the GPU.
        stride = team_size(inner, 16) if outer * inner > 1024 else 1
        coalesced = team_size(ceil_div(size, 4), 32) if inner == 1 else 1
        return team_size(max(ceil_div(size, HELD), coalesced), group // stride), stride


KERNELS = tuple(Lines(device, shared) for device in SUFFIXES for shared in (False, True))
