"""This pass makes producers write directly into a concatenation along the last axis."""

import dataclasses
import itertools

from opkernels import concat, transpose
from opkernels.net.program import ConcatPart, Program, Step, Tensor


def write_into_concats(program: Program, alignment: int) -> Program:
    """Remove the concatenations whose inputs can be written in place, using a pixel stride.

    `alignment` is the device's, in bytes. An input that cannot be written in place is copied.
    """
    uses, producers = program.uses(), program.producers()
    places: dict[Tensor, ConcatPart] = {}
    steps: list[Step] = []

    def can_write_in_place(x: Tensor) -> bool:
        step = producers.get(x)
        if not (step and step.param and uses[x] == 1):
            return False
        return bool(step.problem().takes_pixel_stride and not step.extras)

    # Going backwards lets a nested concatenation know its place in the outer one.
    for step in reversed(program.steps):
        y, rank = step.outputs[0], len(step.outputs[0].shape)
        if isinstance(step.param, concat.Param) and step.param.axis % rank == rank - 1:
            whole, start = places.get(y, ConcatPart(y, 0))
            starts = list(
                itertools.accumulate((x.shape[-1] for x in step.inputs[:-1]), initial=start)
            )
            aligned = all(n * y.dtype.itemsize % alignment == 0 for n in (*starts, whole.shape[-1]))
            if aligned and any(map(can_write_in_place, step.inputs)):
                for x, at in zip(step.inputs, starts, strict=True):
                    part = x if can_write_in_place(x) else Tensor(x.shape, x.dtype)
                    places[part] = ConcatPart(whole, at)
                    if part is not x:
                        steps.append(
                            Step(step.layer, transpose.Param(list(range(rank))), (x,), (part,))
                        )
                continue
        steps.append(step)
    return dataclasses.replace(program, steps=tuple(reversed(steps)), places=places)
