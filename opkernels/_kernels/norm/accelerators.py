"""Launch layer_norm and group_norm, in kernels_cuda/ops/ and kernels_cl/ops/."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends import scalar_code
from opkernels._core import activations
from opkernels._core.device import Accelerator
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.norm.problem import STAGES, GroupProblem, LayerProblem, Norm
from opkernels._kernels.teams import FULL_GPU, SCHEDULES, Scheduled, team_size

MAX_RUNS = 4  # A CUDA thread keeps at most this many runs of a row in its registers.
MIN_CHUNK, MAX_CHUNK = 8, 128  # pixels whose moments one thread finds


class LayerArguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    vectors: Annotated[Array, CType.pointer("const float")]
    rows: Index
    columns: Index
    team: int
    weight: float
    epsilon: float


class GroupArguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("void")]
    src: Annotated[Array, CType.pointer("const Src")]
    last: Annotated[Array, CType.pointer("const float")]  # the previous stage's result
    vectors: Annotated[Array, CType.pointer("const float")]
    images: Index
    pixels: Index
    columns: Index
    groups: Index
    chunks: Index
    chunk: int  # pixels for each thread
    team: int
    activation: int
    epsilon: float


class _Scheduled(Scheduled, Norm):
    def _source(self, p: Any, **defines: object) -> Source:
        return self.build(SRC=p.source.dtype, DST=p.result_dtype, WIDTH=self._width(p), **defines)

    def _width(self, p: Any) -> int:
        return self.run_width(p.source.dtype, p.columns)


class Rows(_Scheduled):
    family = "layer_norm"

    def sources(self, problem: LayerProblem) -> tuple[Source]:
        runs = ceil_div(problem.columns, self._width(problem))
        each = ceil_div(runs, team_size(ceil_div(runs, MAX_RUNS)))
        held = {"RUNS": min(max(each, 1), MAX_RUNS), "LONG": each > MAX_RUNS}
        cuda = held if self.device == "cuda" else {}
        return (self._source(problem, MODE=problem.kind.upper(), **cuda),)

    def prepare(self, problem: LayerProblem, param: Any, device: Accelerator) -> Launch:
        p, (source,) = problem, self.sources(problem)
        group, most = self.group_and_team(source, device)
        team = team_size(ceil_div(p.columns, self._width(p) * MAX_RUNS), most)
        arguments = LayerArguments(
            PER_CALL, PER_CALL, _vectors(p, device), p.rows, p.columns, team, p.weight, p.epsilon
        )
        bind = device.binder(source, p.rows * team, _block(group, team), arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


class Groups(_Scheduled):
    family = "group_norm"

    def sources(self, problem: GroupProblem) -> tuple[Source, ...]:
        applied = scalar_code.activation_defines(
            self.device, activations.build_of(problem.activation)
        )
        return tuple(
            self._source(problem, MODE=stage.upper(), **(applied if stage == "apply" else {}))
            for stage in STAGES
        )

    def prepare(self, problem: GroupProblem, param: Any, device: Accelerator) -> Launch:
        p, vectors, binds = problem, _vectors(problem, device), []
        runs = ceil_div(p.columns, self._width(p))
        # Every chunk costs the next stage time, so a quarter of a GPU's threads is enough.
        chunk = max(team_size(4 * p.rows * runs // FULL_GPU, MAX_CHUNK), MIN_CHUNK)
        for stage, source in zip(STAGES, self.sources(p), strict=True):
            group, most = self.group_and_team(source, device)
            each = 4 if stage == "apply" else chunk
            chunks = ceil_div(p.pixels, each)
            team = team_size(ceil_div(chunks * p.columns // p.groups, 2), most)
            arguments = GroupArguments(
                PER_CALL, PER_CALL, PER_CALL, vectors, p.images, p.pixels, p.columns, p.groups,
                chunks, each, team, activations.selector(p.activation), p.epsilon,
            )  # fmt: skip
            items = p.images * (p.groups * team if stage == "factors" else chunks * runs)
            if stage == "factors":
                group = _block(group, team)
            binds.append(device.binder(source, items, group, arguments))
        return p.in_stages(device, chunk, binds)


def _block(group: int, team: int) -> int:
    """Return a small block, which spreads a few teams over more of the GPU's processors."""
    return min(group, max(team, 64))


def _vectors(p: Any, device: Accelerator) -> Any:
    """Upload the vectors, with room after them for a partial run to be loaded whole."""
    return device.constant(np.concatenate([p.constants(), np.zeros(16, np.float32)]))


KERNELS = tuple(kernel(*schedule) for kernel in (Rows, Groups) for schedule in SCHEDULES)
