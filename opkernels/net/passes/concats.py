"""Has the inputs of a concatenation along the last axis written straight into its output."""

import dataclasses
import itertools

from opkernels import concat, transpose
from opkernels.net.program import Place, Program, Step, Tensor


def write_into_concats(program: Program, alignment: int) -> Program:
    """`alignment` is the device's, in bytes. An input that cannot be so written is copied there."""
    uses, made = program.uses(), program.producers()
    places: dict[Tensor, Place] = {}
    steps: list[Step] = []

    def is_free(x: Tensor) -> bool:
        step = made.get(x)
        if not (step and step.param and uses[x] == 1):
            return False
        return bool(step.problem().takes_pixel_stride and not step.extras)

    for step in reversed(program.steps):  # so that an inner one knows its place in an outer one
        y, rank = step.outputs[0], len(step.outputs[0].shape)
        if isinstance(step.param, concat.Param) and step.param.axis % rank == rank - 1:
            whole, start = places.get(y, Place(y, 0))
            starts = list(
                itertools.accumulate((x.shape[-1] for x in step.inputs[:-1]), initial=start)
            )
            aligned = all(n * y.dtype.itemsize % alignment == 0 for n in (*starts, whole.shape[-1]))
            if aligned and any(map(is_free, step.inputs)):
                for x, at in zip(step.inputs, starts, strict=True):
                    part = x if is_free(x) else Tensor(x.shape, x.dtype)
                    places[part] = Place(whole, at)
                    if part is not x:
                        steps.append(
                            Step(step.layer, transpose.Param(list(range(rank))), (x,), (part,))
                        )
                continue
        steps.append(step)
    return dataclasses.replace(program, steps=tuple(reversed(steps)), places=places)
