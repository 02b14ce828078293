"""Launch filter_fft, which multiplies the spectra of overlapping tiles."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opkernels._core.device import Accelerator
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.pipeline import DST, SRC, Stage, pipeline
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.fft import roots
from opkernels._kernels.filter import spectra
from opkernels._kernels.filter.gpu import steps, structs
from opkernels._kernels.filter.gpu.steps import GROUP
from opkernels._kernels.filter.gpu.structs import STAGES, Arrays
from opkernels._kernels.filter.problem import Problem

SWEEP_LEVELS, BATCH_BYTES = 4, 24 << 20  # A batch of tiles should stay in the L2 cache.


@dataclass(frozen=True, repr=False)
class Fft(spectra.Spectral):
    device: str
    name, level_cost, least_cost = "filter_fft", 2, 2e9

    def sources(self, problem: Problem) -> Iterator[Source]:
        p, guarded = problem, spectra.is_guarded(problem)
        yield steps.source(self.device, "fft", p, spectra.precision(p), GUARDED=guarded)
        if guarded:
            yield steps.direct(self.device, p, repairs=True).source

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        p, tiling, dtype = problem, spectra.Tiling.of(problem), spectra.precision(problem)
        tiles, source = p.outer * math.prod(tiling.counts) * p.inner, next(self.sources(p))
        batch = ceil_div(
            tiles, ceil_div(tiles, max(BATCH_BYTES // (tiling.size * dtype.itemsize), 1))
        )
        twiddles = roots.factors(tiling.size // 2).view(float)
        weights, twiddles = (
            device.constant(a.astype(dtype)) for a in (spectra.flipped_weights(p), twiddles)
        )
        noise, margin = (structs.number(n, dtype) for n in (spectra.noise(p), spectra.MARGIN))
        depth, height, width = tiling.sides
        shared = structs.Spectra(
            PER_CALL, PER_CALL, PER_CALL, weights, twiddles, Arrays.of(p, dtype), noise, margin,
            p.has_whole_weights, tiling.levels, depth, height, width, batch,
        )  # fmt: skip
        last = tiling.levels - 1 - SWEEP_LEVELS
        *upper, lowest = (
            (min(i, last), max(i - last, 0)) for i in range(0, tiling.levels - 1, SWEEP_LEVELS)
        )

        def binder(stage: str, levels: tuple[int, int] = (0, 0), **fields: Any) -> Any:
            arguments = shared._replace(
                stage=STAGES.index(stage), level=levels[0], skipped=levels[1], **fields
            )
            return device.binder(
                source, arguments.tile_count * tiling.size >> SWEEP_LEVELS + 1, GROUP, arguments
            )

        binders = [binder("weights"), *(binder("forward", levels) for levels in (*upper, lowest))]
        stages: list[Any] = [("clear",)] * spectra.is_guarded(p) + [
            ("gather",), *(("forward", levels) for levels in upper), ("multiply", lowest),
            *(("inverse", levels) for levels in reversed(upper)), ("scatter",),
        ]  # fmt: skip
        for first, stage in itertools.product(range(0, tiles, batch), stages):
            binders.append(
                binder(*stage, first=first, tile_count=min(batch, tiles - first), slot=1)
            )
        scratch = TensorSpec(((1 + batch) * tiling.size + 2 * batch,), dtype)

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            numbers = device.part(workspace, 0, scratch)
            return in_sequence(*(each(dst, src, numbers) for each in binders))

        launches = [Launch(bind, scratch.nbytes)]
        if spectra.is_guarded(p):
            launches.append(steps.direct(self.device, p, repairs=True).prepare(device))
        return pipeline([Stage(launch, SRC, DST) for launch in launches], device)
