"""This module cuts a program in two, and the batch of the first part into pieces.

That is only right if no step of that part mixes images, so each of its operators must say that it
keeps the first axis apart.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

from opkernels.net.execution.arena import ALIGNMENT, buffer_owners
from opkernels.net.program import Place, Program, Step, Tensor

MIN_PIECE_BYTES = 8 << 20  # Launching a smaller piece takes longer than the overlap saves.


def divided(
    program: Program, times: Mapping[Tensor, float], enough: float
) -> tuple[Program, Program | None]:
    """Return the head of a program, which can run in pieces, and any rest.

    A joint is a tensor that is all that the later steps need. `times` has the estimated time of the
    step that writes each tensor. The head ends at the first joint that takes `enough` time to
    reach. If there is none, the head is as long as it can be.
    """
    steps = program.steps
    apart = next((i for i, step in enumerate(steps) if not _is_apart(step)), len(steps))
    elapsed = list(itertools.accumulate(times.get(step.outputs[0], 0) for step in steps))
    ends = [end for end in _joints(program) if end <= apart]
    end = next((end for end in ends if elapsed[end - 1] >= enough), None)
    if end is None and ends and _batch(program) < 2:
        end = ends[-1]
    if end is None:
        return program, None
    return (
        dataclasses.replace(program, steps=steps[:end], outputs={}),
        dataclasses.replace(program, steps=steps[end:], inputs={}, joint=steps[end - 1].output),
    )


def _joints(program: Program) -> Iterator[int]:
    """Yield the number of steps up to each joint that can be cut into aligned, dense pieces."""
    views = {*program.places, *(place.whole for place in program.places.values())}
    owners = buffer_owners(program, program.steps)  # A view keeps its whole buffer in use.
    last_use = {owners[x]: i for i, step in enumerate(program.steps) for x in step.inputs}
    last_use |= dict.fromkeys(program.outputs.values(), len(program.steps))
    needed_until = max((last_use.get(x, 0) for x in program.inputs.values()), default=0)
    for i, (_, param, _, (y, *others)) in enumerate(program.steps[:-1]):
        is_aligned = math.prod(y.shape[1:]) * y.dtype.itemsize % ALIGNMENT == 0
        if needed_until <= i and param and not others and y not in views and is_aligned:
            yield i + 1
        needed_until = max(needed_until, *(last_use.get(owners[each], 0) for each in (y, *others)))


def sizes_of(program: Program, has_rest: bool = False) -> tuple[int, ...]:
    """Return the images in each piece, or nothing if the batch must run whole.

    The first pieces are small, since the device is idle until one has arrived.
    """
    size = sum(x.spec.nbytes for x in program.inputs.values())
    if (batch := _batch(program)) < 2:
        return ()
    if size < 4 * MIN_PIECE_BYTES or batch < 4:
        return batch // 2, batch - batch // 2
    if has_rest and (eighth := batch // 8):  # The first layers are efficient on a few images.
        return eighth, eighth, 2 * eighth, 2 * eighth, batch - 6 * eighth
    return batch // 4, batch // 4, batch - batch // 4 * 2


def resized(program: Program, images: int) -> Program:
    """Return the program for one of the pieces of `sizes_of`."""
    batch, new = _batch(program), dict[Tensor, Tensor]()

    def of(x: Tensor) -> Tensor:
        if x.value is not None:
            return x
        return new.setdefault(x, Tensor((x.shape[0] // batch * images, *x.shape[1:]), x.dtype))

    return dataclasses.replace(
        program,
        inputs={name: of(x) for name, x in program.inputs.items()},
        outputs={name: of(y) for name, y in program.outputs.items()},
        steps=tuple(
            step._replace(inputs=tuple(map(of, step.inputs)), outputs=tuple(map(of, step.outputs)))
            for step in program.steps
        ),
        places={of(x): Place(of(whole), at) for x, (whole, at) in program.places.items()},
    )


def _batch(program: Program) -> int:
    """Return how many independent images the first axis of every tensor has, or 1 if in doubt."""
    ends = *program.inputs.values(), *program.outputs.values()
    tensors = [*ends, *(y for step in program.steps for y in step.outputs)]
    if not all(map(_has_images, ends)) or not all(map(_is_apart, program.steps)):
        return 1
    return math.gcd(*(x.shape[0] for x in tensors))


def _has_images(x: Tensor) -> bool:
    return x.rank > 1 and not x.is_empty


def _is_apart(step: Step) -> bool:
    """Return whether each index of the result's first axis needs only that index of the inputs."""
    p, y = step.param, step.outputs[0]
    variables = [x for x in step.inputs if x.value is None]
    if not variables or not all(map(_has_images, (*variables, *step.outputs))):
        return False
    if p is None:
        return True
    if any((x.rank, x.shape[0]) != (y.rank, y.shape[0]) for x in variables):
        return False
    if any(x.rank >= y.rank and x.shape[0] > 1 for x in step.inputs if x.value is not None):
        return False
    return p._keeps_images_apart(y.rank)
