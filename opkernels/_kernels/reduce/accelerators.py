"""Launch kernels_cuda/ops/reduce.cu and kernels_cl/ops/reduce.cl."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from opkernels._core.device import Accelerator
from opkernels._core.dtypes import BOOL, UINT8, DType
from opkernels._core.integers import ceil_div
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.reduce.problem import FUNCTIONS, Problem, identity
from opkernels._kernels.reduce.stages import Box, Stage, Staged, needs_prescale
from opkernels._kernels.teams import FULL_GPU, GROUP, SCHEDULES, Scheduled, team_size

BATCH = 8  # A thread has this many loads in flight, and combines them before it goes on.
MAX_LOADS = 16 * BATCH  # by one thread. This bounds the rounding error.
SCAN_CHUNK = 32


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    carries: Annotated[Array, CType.pointer("const Value")]
    outer: Index
    length: Index  # elements for each outer index
    inner: Index
    parts: Index
    span: Index  # elements in a part
    divisor: Index
    identity: Index  # only for integers
    team: int
    stride: int  # between a team's threads
    before: int
    after: int
    exclusive: bool
    reverse: bool


class Runs(Scheduled, Staged):
    def split(self, box: Box, dtype: DType, scanning: bool) -> tuple[int, int]:
        width = self._width(box, dtype)
        unit = width if box.inner == 1 else 1  # positions along the axis in one load
        if scanning or not self.teams:
            return SCAN_CHUNK if scanning else MAX_LOADS * unit, 1
        loads, runs = ceil_div(box.size, unit), ceil_div(box.inner, width)
        lines = box.outer * runs
        # A warp should read neighbouring runs, or at least four of them together.
        wanted = max(2 * FULL_GPU // lines, 32 // runs)
        team = team_size(min(ceil_div(loads, 4), wanted), GROUP // team_size(runs, 4))
        # A second launch takes about as long as two batches.
        each = max(min(2 * loads * lines // FULL_GPU, MAX_LOADS), 2 * BATCH)
        return (each if loads <= each * team else each // 2) * team * unit, team

    def sources(self, problem: Problem) -> list[Source]:
        return list(map(self._source, self.stages(problem)))

    def binder(
        self, stage: Stage, count: int, device: Accelerator
    ) -> Callable[..., Callable[[], None]]:
        source, (outer, size, inner), kind = self._source(stage), stage.box, stage.kind
        group, most = self.group_and_team(source, device)
        runs, team = ceil_div(inner, source.constant("WIDTH")), min(stage.team, most)
        stride = team_size(runs, most // team)
        arguments = Arguments(
            PER_CALL, PER_CALL, PER_CALL, outer, size * inner, inner, stage.parts,
            stage.chunk * inner, count, 0 if stage.src.is_float else identity(kind[0], stage.src),
            team, stride, FUNCTIONS.index(kind.before), FUNCTIONS.index(kind.after),
            *(stage.scan or (False, False)),
        )  # fmt: skip
        items = ceil_div(outer * stage.parts * runs, stride) * stride * team
        return device.binder(source, items, group, arguments)

    def _source(self, stage: Stage) -> Source:
        src, dst = (UINT8 if dtype == BOOL else dtype for dtype in (stage.src, stage.dst))
        # A scan's lanes must be separate lines.
        scalar = stage.scan and stage.box.inner == 1 and self.device == "cuda"
        return self.build(
            MODE=stage.kind.combine.upper(), SRC=src, DST=dst, WHOLE=not src.is_float,
            WIDTH=1 if scalar else self._width(stage.box, src), SCAN=bool(stage.scan),
            PRESCALES=needs_prescale(stage.kind, src),
        )  # fmt: skip

    def _width(self, box: Box, dtype: DType) -> int:
        return self.run_width(dtype, box.size if box.inner == 1 else box.inner)


KERNELS = tuple(Runs(*schedule) for schedule in SCHEDULES)
