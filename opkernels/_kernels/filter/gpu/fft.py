"""Launch filter_fft, which multiplies the spectra of the overlapping tiles of ../spectra.py.

Each stage is one launch and one pass over the tiles, and runs a sweep of four levels of the tree.
"gather" fills the tiles before the first sweep, and "forward" runs those that follow. "multiply"
goes down to the leaves and back. "inverse" and then "scatter" undo the rest, and store the result.
The weights go down the same way, by "weights", "forward" and "spectrum".
"""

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
SHARED_BYTES = 32 << 10


@dataclass(frozen=True, repr=False)
class Fft(spectra.Spectral):
    device: str
    name, least_cost = "filter_fft", 2e9

    @property
    def level_cost(self) -> float:  # type: ignore[override]
        return 1 if self.device == "cuda" else 2

    def sources(self, problem: Problem) -> Iterator[Source]:
        p, guarded = problem, spectra.is_guarded(problem)
        defines = {"GUARDED": guarded, "THREADS": self._threads(p)}
        yield steps.source(self.device, "fft", p, spectra.precision(p), **defines)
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
        threads, levels = self._threads(p), tiling.levels - 1
        upper = range(0, max(levels - self._lowest_levels(p), 1), SWEEP_LEVELS)
        done = SWEEP_LEVELS * len(upper)
        skipped = (done - levels) % SWEEP_LEVELS

        def binder(stage: str, level: int = 0, skipped: int = 0, **fields: Any) -> Any:
            arguments = shared._replace(
                stage=STAGES.index(stage), level=level, skipped=skipped, **fields
            )
            items = arguments.tile_count * tiling.size >> SWEEP_LEVELS + 1
            return device.binder(source, items, threads, arguments)

        forward, lowest = [("forward", level) for level in upper[1:]], (done - skipped, skipped)
        of_weights: list[Any] = [("weights",), *forward, ("spectrum", *lowest)]
        binders = [binder(*stage) for stage in of_weights]
        stages: list[Any] = [("clear",)] * spectra.is_guarded(p) + [
            ("gather",), *forward, ("multiply", *lowest),
            *(("inverse", level) for level in reversed(upper[1:])), ("scatter",),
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

    def _threads(self, p: Problem) -> int:
        """Return the size of a block. On CUDA, its points must fit in shared memory."""
        each = 2 * spectra.precision(p).itemsize << SWEEP_LEVELS
        return SHARED_BYTES // each if self.device == "cuda" else GROUP

    def _lowest_levels(self, p: Problem) -> int:
        """Return the most levels that "multiply" can run: on CUDA, whole sweeps within a block."""
        shared = self._threads(p).bit_length() - 1 if self.device == "cuda" else 0
        return SWEEP_LEVELS * (1 + shared // SWEEP_LEVELS)
