"""This module spreads a network's independent branches over streams, so that they run side by side.

A small layer leaves most of a GPU idle, and a detector's heads do not depend on each other.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkernels._core.device import Turn
from opkernels.net.program import Step, Tensor


class Branches(NamedTuple):
    turns: list[Turn]  # one for each step
    # For each step, this is the last step that may run before it has ended.
    overlaps: list[int]


def plan_branches(steps: Sequence[Step], owners: Mapping[Tensor, Tensor], streams: int) -> Branches:
    """Give each step a stream. `owners` gives the tensor whose buffer holds each tensor."""
    needs = _dependencies(steps, owners)
    members: list[list[int]] = [[] for _ in range(streams)]
    # A step's clock holds, for each stream, the latest of its steps that has ended when it ends.
    clocks: list[list[int]] = []
    turns: list[Turn] = []
    for i, needed in enumerate(needs):
        tails = [steps_of[-1] if steps_of else -1 for steps_of in members]
        known = [max((clocks[j][s] for j in needed), default=-1) for s in range(streams)]
        continued = [s for s, tail in enumerate(tails) if tail in needed]
        idle = [s for s, tail in enumerate(tails) if tail <= known[s]]
        latest = turns[max(needed)].stream if needed else 0
        stream = (continued or idle or [latest])[0]
        own = clocks[tails[stream]] if members[stream] else [-1] * streams
        waits = (j for j in needed if own[turns[j].stream] < j == known[turns[j].stream])
        turns.append(Turn(stream, tuple(sorted(waits))))
        clocks.append([i if s == stream else max(own[s], known[s]) for s in range(streams)])
        members[stream].append(i)

    def last_overlapping(i: int) -> int:
        last, stream = i, turns[i].stream
        for others in members:
            if unaware := bisect.bisect_left(others, i, key=lambda j: clocks[j][stream]):
                last = max(last, others[unaware - 1])
        return last

    return Branches(turns, list(map(last_overlapping, range(len(steps)))))


def _dependencies(steps: Sequence[Step], owners: Mapping[Tensor, Tensor]) -> list[set[int]]:
    """Return the steps that each must follow: the writers so far of the buffers that it reads."""
    writers: dict[Tensor, list[int]] = {}
    needs = []
    for i, step in enumerate(steps):
        read = {owners[x] for x in step.inputs}
        needs.append({j for owner in read for j in writers.get(owner, ())})
        for owner in {owners[y] for y in step.outputs}:
            # A step that read the buffer follows its earlier writers, and so stands for them.
            writers[owner] = [i] if owner in read else [*writers.get(owner, ()), i]
    return needs
