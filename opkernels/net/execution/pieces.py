"""This module cuts a large batch of host arrays into pieces, which run while the next is copied.

That is only right if no step mixes images. So a program is cut only if each of its operators says
that it keeps the first axis apart.
"""

import dataclasses
import math

from opkernels.net.program import Place, Program, Step, Tensor

MIN_PIECE_BYTES = 8 << 20  # Launching a smaller piece takes longer than the overlap saves.


def sizes_of(program: Program) -> tuple[int, ...]:
    """Return the images in each piece, or nothing if the batch should or must run whole.

    The first pieces are small, since the device is idle until one has arrived.
    """
    size = sum(x.spec.nbytes for x in program.inputs.values())
    if size < 2 * MIN_PIECE_BYTES or (batch := _batch(program)) < 2:
        return ()
    if size < 4 * MIN_PIECE_BYTES or batch < 4:
        return batch // 2, batch - batch // 2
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
    if any(x.rank < 2 or x.is_empty for x in tensors) or not all(map(_is_apart, program.steps)):
        return 1
    return math.gcd(*(x.shape[0] for x in tensors))


def _is_apart(step: Step) -> bool:
    """Return whether each index of the result's first axis needs only that index of the inputs."""
    p, y = step.param, step.outputs[0]
    variables = [x for x in step.inputs if x.value is None]
    if p is None or not variables:
        return bool(variables)
    if any((x.rank, x.shape[0]) != (y.rank, y.shape[0]) for x in variables):
        return False
    if any(x.rank >= y.rank and x.shape[0] > 1 for x in step.inputs if x.value is not None):
        return False
    return p._keeps_images_apart(y.rank)
