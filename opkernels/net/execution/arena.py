"""This module uses liveness to place a program's tensors in one block of memory, the arena."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opkernels._core.integers import round_up
from opkernels.net.program import Program, Step, Tensor

ALIGNMENT = 256  # bytes


class Slot(NamedTuple):
    offset: int  # bytes
    pixel_stride: int | None  # for a part of a concatenation, the whole output's pixel stride


class LiveRange(NamedTuple):
    """A buffer of `size` bytes is live from step `first` to step `last`, inclusive."""

    first: int
    last: int
    size: int

    def overlaps(self, other: "LiveRange") -> bool:
        return self.first <= other.last and other.first <= self.last


class Arena(NamedTuple):
    """An arena gives each tensor a slot.

    Inputs and outputs have slots too, for when a kernel cannot use the caller's arrays directly.
    """

    slots: dict[Tensor, Slot]
    size: int
    live: int  # peak bytes that are live at once


def plan_arena(program: Program, steps: Sequence[Step]) -> Arena:
    """Plan the arena for running `steps` in the given order. Constants get no slot."""
    owners = {tensor: place.whole for tensor, place in program.places.items()}
    ranges: dict[Tensor, LiveRange] = {}

    def touch(tensor: Tensor, time: int) -> None:
        if (owner := owners.setdefault(tensor, tensor)).value is None:
            first = ranges[owner].first if owner in ranges else time
            ranges[owner] = LiveRange(first, time, round_up(owner.spec.nbytes, ALIGNMENT))

    for tensor in program.inputs.values():
        touch(tensor, 0)
    for time, step in enumerate(steps):
        if step.param is None:
            owners[step.output] = owners.get(step.inputs[0], step.inputs[0])
        for tensor in (*step.inputs, *step.outputs):
            touch(tensor, time)
    for tensor in program.outputs.values():
        touch(tensor, len(steps))

    offsets = min((_first_fit(ranges, order) for order in _ORDERS), key=lambda o: _end(ranges, o))
    slots = {}
    for tensor, owner in owners.items():
        if place := program.places.get(tensor):
            offset = offsets[owner] + place.offset * tensor.dtype.itemsize
            slots[tensor] = Slot(offset, owner.shape[-1] if owner.shape != tensor.shape else None)
        elif owner in offsets:
            slots[tensor] = Slot(offsets[owner], None)
    moments = {span.first for span in ranges.values()}
    live = max(sum(x.size for x in ranges.values() if x.first <= t <= x.last) for t in moments)
    return Arena(slots, _end(ranges, offsets), live)


# No single order packs every network well, so each is tried and the smallest arena is kept.
_ORDERS = (
    lambda span: -span.size,
    lambda span: -span.size * (span.last - span.first + 1),
    lambda span: (span.first - span.last, -span.size),
)


def _first_fit(
    ranges: dict[Tensor, LiveRange], order: Callable[[LiveRange], Any]
) -> dict[Tensor, int]:
    """Give each buffer, in `order`, the lowest offset that is free throughout its live range."""
    offsets: dict[Tensor, int] = {}
    for tensor, span in sorted(ranges.items(), key=lambda item: order(item[1])):
        at = 0
        for start, size in sorted(
            (o, ranges[t].size) for t, o in offsets.items() if ranges[t].overlaps(span)
        ):
            if at + span.size <= start:
                break
            at = max(at, start + size)
        offsets[tensor] = at
    return offsets


def _end(ranges: dict[Tensor, LiveRange], offsets: dict[Tensor, int]) -> int:
    return max(offset + ranges[tensor].size for tensor, offset in offsets.items())
