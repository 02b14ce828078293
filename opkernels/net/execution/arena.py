"""Where each tensor of a program lies in one block of memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opkernels._core.integers import round_up
from opkernels.net.program import Program, Step, Tensor

ALIGNMENT = 256  # bytes


class Slot(NamedTuple):
    offset: int  # bytes
    pixel_stride: int | None  # A part of a concatenation has the whole one's.


class Life(NamedTuple):
    """Of a buffer, from one step to another, both included."""

    first: int
    last: int
    size: int

    def meets(self, other: "Life") -> bool:
        return self.first <= other.last and other.first <= self.last


class Arena(NamedTuple):
    """Inputs and outputs have slots too, for callers whose arrays a kernel cannot take."""

    slots: dict[Tensor, Slot]
    size: int
    live: int  # the bytes of the largest set of buffers that are needed at once


def planned(program: Program, steps: Sequence[Step]) -> Arena:
    """For the program's steps in this order. Constants get no slot."""
    owners = {tensor: place.whole for tensor, place in program.places.items()}
    lives: dict[Tensor, Life] = {}

    def touch(tensor: Tensor, time: int) -> None:
        if (owner := owners.setdefault(tensor, tensor)).value is None:
            first = lives[owner].first if owner in lives else time
            lives[owner] = Life(first, time, round_up(owner.spec.nbytes, ALIGNMENT))

    for tensor in program.inputs.values():
        touch(tensor, 0)
    for time, step in enumerate(steps):
        if step.param is None:
            owners[step.output] = owners.get(step.inputs[0], step.inputs[0])
        for tensor in (*step.inputs, *step.outputs):
            touch(tensor, time)
    for tensor in program.outputs.values():
        touch(tensor, len(steps))

    offsets = min((_first_fit(lives, order) for order in _ORDERS), key=lambda o: _end(lives, o))
    slots = {}
    for tensor, owner in owners.items():
        if place := program.places.get(tensor):
            offset = offsets[owner] + place.offset * tensor.dtype.itemsize
            slots[tensor] = Slot(offset, owner.shape[-1] if owner.shape != tensor.shape else None)
        elif owner in offsets:
            slots[tensor] = Slot(offsets[owner], None)
    moments = {life.first for life in lives.values()}
    live = max(sum(x.size for x in lives.values() if x.first <= t <= x.last) for t in moments)
    return Arena(slots, _end(lives, offsets), live)


# No one order packs every network well.
_ORDERS = (
    lambda life: -life.size,
    lambda life: -life.size * (life.last - life.first + 1),
    lambda life: (life.first - life.last, -life.size),
)


def _first_fit(lives: dict[Tensor, Life], order: Callable[[Life], Any]) -> dict[Tensor, int]:
    """Each buffer takes the lowest room that is free all its life."""
    offsets: dict[Tensor, int] = {}
    for tensor, life in sorted(lives.items(), key=lambda item: order(item[1])):
        at = 0
        for start, size in sorted(
            (o, lives[t].size) for t, o in offsets.items() if lives[t].meets(life)
        ):
            if at + life.size <= start:
                break
            at = max(at, start + size)
        offsets[tensor] = at
    return offsets


def _end(lives: dict[Tensor, Life], offsets: dict[Tensor, int]) -> int:
    return max(offset + lives[tensor].size for tensor, offset in offsets.items())
