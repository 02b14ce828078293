"""This module splits a filter's passes into launches, and chooses a device kernel for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opkernels._core.device import Accelerator
from opkernels._core.kernel import Launch
from opkernels._core.pipeline import chain
from opkernels._core.sources import Source
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.filter.gpu import steps
from opkernels._kernels.filter.param import Param
from opkernels._kernels.filter.problem import Filter, Pass, Problem

MAX_PLAIN_BOX = 15  # A longer box has kernels of its own.


@dataclass(frozen=True, repr=False)
class Passes(Filter):
    """This kernel runs the passes along y and x together, and each other pass on its own."""

    device: str
    name, tile = "filter_passes", (16, 64)

    def cost(self, problem: Problem, traits: Any) -> float:
        taps = sum(len(problem.terms(each).weights) for each in problem.passes)
        slowness = 1 if len(problem.passes) > 1 or steps.best_tile(problem, traits) else 8
        return problem.outputs_count * taps * problem.accumulator.itemsize * slowness

    def sources(self, problem: Problem) -> Iterator[Source]:
        return (_step(self.device, p, None).source for p in _parts(problem, None))

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        parts = _parts(problem, device.traits)
        launches = [_step(device.kind, p, device.traits).prepare(device) for p in parts]
        return chain(launches, [p.result for p in parts[:-1]], device) if parts[1:] else launches[0]


def _step(kind: str, p: Problem, traits: Any) -> steps.Step:
    if _is_long_box(p.passes[0]):
        return steps.row_box(kind, p) or steps.box(kind, p)
    return steps.strips(kind, p) or steps.tiles(kind, p, traits) or steps.direct(kind, p)


def _parts(p: Problem, traits: Any) -> list[Problem]:
    """Split a problem into those that take one launch each."""
    if len(p.passes) == 1:
        return [p]
    parts: list[Problem] = []
    spec = TensorSpec((p.outer, *p.sizes, p.inner), p.source.dtype)
    between = p.result.dtype if p.rounds_between else p.accumulator
    remaining = [each._replace(axes=(each.axes[0] + 1,)) for each in p.passes]
    while remaining:
        together = _fits_one_tile(Param(remaining, p.settings)._problem(spec), traits)
        own, remaining = (remaining, []) if together else (remaining[:1], remaining[1:])
        settings = p.settings._replace(dtype=between, delta=0.0) if remaining else p.settings
        parts.append(
            Param(own, settings._replace(peak=math.inf) if parts else settings)._problem(spec)
        )
        spec = parts[-1].result
    return parts


def _fits_one_tile(p: Problem, traits: Any) -> bool:
    in_plane = [each.axes for each in p.passes] == [(1,), (2,)]
    return in_plane and not any(map(_is_long_box, p.passes)) and bool(steps.best_tile(p, traits))


def _is_long_box(each: Pass) -> bool:
    return each.is_box and len(each.axes) == 1 and each.taps[0] > MAX_PLAIN_BOX
