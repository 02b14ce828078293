"""This module uses liveness to place a program's tensors in one block of memory, the arena."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opkernels._core.integers import round_up
from opkernels.net.program import Program, Step, Tensor

ALIGNMENT = 256  # bytes
FEW_NEIGHBOURS = 32  # Up to this mean number of buffers live beside each, plain lists are fastest.


class Slot(NamedTuple):
    offset: int  # bytes
    pixel_stride: int | None  # for a tensor that has a place in a wider one


class LiveRange(NamedTuple):
    """A buffer of `size` bytes is live from step `first` to step `last`, inclusive."""

    first: int
    last: int
    size: int


class Arena(NamedTuple):
    """An arena gives each tensor a slot.

    Inputs and outputs have slots too, for when a kernel cannot use the caller's arrays directly.
    """

    slots: dict[Tensor, Slot]
    size: int
    live: int  # peak bytes that are live at once


def buffer_owners(program: Program, steps: Sequence[Step]) -> dict[Tensor, Tensor]:
    """Return the tensor whose buffer holds each tensor. Views and reshapes have none."""
    owners = {x: x for x in program.inputs.values()}

    def owner_of(tensor: Tensor) -> Tensor:
        if tensor not in owners:
            place = program.places.get(tensor)
            owners[tensor] = owner_of(place.whole) if place else tensor
        return owners[tensor]

    for step in steps:
        if step.param is None:
            owners[step.output] = owner_of(step.inputs[0])
        for tensor in (*step.inputs, *step.outputs):
            owner_of(tensor)
    return owners


def plan_arena(
    program: Program,
    steps: Sequence[Step],
    owners: Mapping[Tensor, Tensor],
    overlaps: Sequence[int],
) -> Arena:
    """Plan the arena for starting `steps` in the given order. Constants get no slot.

    `overlaps` gives, for each step, the last step that may run before it has ended.
    """
    ranges: dict[Tensor, LiveRange] = {}

    def touch(tensor: Tensor, first: int, last: int) -> None:
        if span := ranges.get(owner := owners[tensor]):
            ranges[owner] = LiveRange(span.first, max(span.last, last), span.size)
        elif owner.value is None:
            ranges[owner] = LiveRange(first, last, round_up(owner.spec.nbytes, ALIGNMENT))

    for tensor in [program.joint] if program.joint else program.inputs.values():
        touch(tensor, 0, 0)
    for time, step in enumerate(steps):
        for tensor in (*step.inputs, *step.outputs):
            touch(tensor, time, overlaps[time])
    for tensor in program.outputs.values():
        touch(tensor, len(steps), len(steps))

    changes = [0] * (len(steps) + 2)
    for span in ranges.values():
        changes[span.first] += span.size
        changes[span.last + 1] -= span.size
    offsets = _packed(ranges, live := max(itertools.accumulate(changes)))
    slots = {}
    for tensor, owner in owners.items():
        if owner in offsets:
            start = program.places[tensor].offset if tensor in program.places else 0
            offset = offsets[owner] + start * tensor.dtype.itemsize
            slots[tensor] = Slot(offset, program.pixel_stride(tensor))
    return Arena(slots, _end(ranges, offsets), live)


# No single order packs every network well, so each is tried and the smallest arena is kept.
_ORDERS = (
    lambda span: -span.size,
    lambda span: -span.size * (span.last - span.first + 1),
    lambda span: (span.first - span.last, -span.size),
)


def _packed(ranges: dict[Tensor, LiveRange], live: int) -> dict[Tensor, int]:
    """Return the offsets of the smallest arena. None can be smaller than `live`."""
    tried, neighbours = [], _neighbours(ranges)
    for order in _ORDERS:
        queue = sorted(ranges.items(), key=lambda item: order(item[1]))
        offsets = _first_fit(queue, neighbours) if neighbours else _first_fit_by_trees(queue)
        if (end := _end(ranges, offsets)) == live:
            return offsets
        tried.append((end, offsets))
    return min(tried, key=lambda item: item[0])[1]


def _neighbours(ranges: dict[Tensor, LiveRange]) -> dict[Tensor, list[Tensor]] | None:
    """Return the buffers that are live beside each, or None if there are too many to list."""
    found: dict[Tensor, list[Tensor]] = {}
    live, room = list[Tensor](), FEW_NEIGHBOURS * len(ranges) // 2
    for tensor, span in sorted(ranges.items(), key=lambda item: item[1]):
        live = [other for other in live if ranges[other].last >= span.first]
        if (room := room - len(live)) < 0:
            return None
        for other in live:
            found[other].append(tensor)
        found[tensor], live = live, [*live, tensor]
    return found


def _first_fit(
    queue: Sequence[tuple[Tensor, LiveRange]], neighbours: dict[Tensor, list[Tensor]]
) -> dict[Tensor, int]:
    """Give each buffer in turn the lowest offset that is free throughout its live range."""
    taken: dict[Tensor, tuple[int, int]] = {}
    for tensor, (_, _, size) in queue:
        at = 0
        for start, end in sorted([taken[x] for x in neighbours[tensor] if x in taken]):
            if start >= at + size:
                break
            at = end if end > at else at
        taken[tensor] = at, at + size
    return {tensor: start for tensor, (start, _) in taken.items()}


def _first_fit_by_trees(queue: Sequence[tuple[Tensor, LiveRange]]) -> dict[Tensor, int]:
    """Do as `_first_fit` does, for a wide graph.

    Two ranges overlap if either holds the other's first step. Two segment trees over the steps
    answer those two questions, so the time does not grow with the square of the buffers.
    """
    leaves = 1 << max(span.last for _, span in queue).bit_length()
    starting: dict[int, _Occupied] = collections.defaultdict(_Occupied)
    covering: dict[int, _Occupied] = collections.defaultdict(_Occupied)
    offsets: dict[Tensor, int] = {}
    for tensor, span in queue:
        path = [leaves + span.first >> level for level in range(leaves.bit_length())]
        cover = list(_nodes_covering(leaves + span.first, leaves + span.last + 1))
        others = list(filter(None, (*map(starting.get, cover), *map(covering.get, path))))
        before, at = -1, 0
        while before != at:
            before = at
            for occupied in others:
                at = occupied.next_gap(at, span.size)
        offsets[tensor] = at
        for occupied in (*map(starting.__getitem__, path), *map(covering.__getitem__, cover)):
            occupied.add(at, at + span.size)
    return offsets


def _nodes_covering(first: int, end: int) -> Iterator[int]:
    """Yield the fewest nodes of a segment tree that cover these leaves. Node 1 is the root."""
    while first < end:
        yield from [first] * (first % 2) + [end - 1] * (end % 2)
        first, end = (first + 1) // 2, end // 2


class _Occupied(list[int]):
    """This is a set of addresses, as the sorted starts and ends of its intervals."""

    def add(self, start: int, end: int) -> None:
        if start < end:
            i, j = bisect.bisect_left(self, start), bisect.bisect_right(self, end)
            self[i:j] = [start] * (1 - i % 2) + [end] * (1 - j % 2)

    def next_gap(self, at: int, size: int) -> int:
        """Return the first address from `at` on where `size` bytes are free."""
        i = bisect.bisect_right(self, at)
        while size and i < len(self) and (i % 2 or self[i] < at + size):
            at, i = self[i | 1], (i | 1) + 1
        return at


def _end(ranges: dict[Tensor, LiveRange], offsets: dict[Tensor, int]) -> int:
    return max(offset + ranges[tensor].size for tensor, offset in offsets.items())
