"""This module keeps a model's schedules, within a limit on their number and their bytes."""

import random
from collections.abc import Callable, Hashable

from opkernels._core.forks import ForkSafeLock
from opkernels._core.param import LARGE_PLANS_KEPT
from opkernels.net.execution.schedule import Schedule

MAX_SCHEDULES = 144
MIN_SCHEDULES = 2  # These stay whatever their size, so that two shapes can alternate.
# Beyond the largest schedule, the others may hold a few times its bytes, within these bounds.
LEAST_SPARE_BYTES, SPARE_BYTES = 40 << 20, 256 << 20
KEPT_SHARE = 7 / 8  # A full cache is trimmed to this share of its limits, so that trimming is rare.
LAUNCH_BYTES = 5000  # This is typical of the objects and small tables that a launch holds.


class ScheduleCache:
    """`on_eviction` gets the schedules that are dropped, so that nothing else keeps them alive."""

    def __init__(self, on_eviction: Callable[[list[Schedule]], None]) -> None:
        self._entries: dict[Hashable, tuple[Schedule, dict[int, int]]] = {}
        self._usage, self._on_eviction = _Usage(), on_eviction
        self._mutex, self._random = ForkSafeLock(), random.Random(0)

    def fetch(self, key: Hashable, make: Callable[[], Schedule]) -> Schedule:
        if (entry := self._entries.get(key)) is None:
            made = (schedule := make()), _blocks(schedule)
            with self._mutex.lock:
                entry = self._entries.setdefault(key, made)
                fits = entry is not made or self._usage.admits(made[1], 1)
                dropped = [] if fits else self._trim()
            if dropped:
                self._on_eviction(dropped)
        return entry[0]

    def clear(self) -> None:
        with self._mutex.lock:
            entries, self._entries, self._usage = self._entries, {}, _Usage()
        if entries:
            self._on_eviction([schedule for schedule, _ in entries.values()])

    def _trim(self) -> list[Schedule]:
        """Keep the newest schedules, and each other one that still fits. Return the rest.

        The others come in a random order. If the oldest went first, a cycle of too many shapes
        would miss every time.
        """
        keys, self._usage, dropped = list(self._entries)[::-1], _Usage(), []
        older = keys[MIN_SCHEDULES:]
        for key in keys[:MIN_SCHEDULES] + self._random.sample(older, len(older)):
            if not self._usage.admits(self._entries[key][1], KEPT_SHARE):
                dropped.append(self._entries.pop(key)[0])
        return dropped


class _Usage:
    """This tallies the bytes of some schedules. What they share counts once."""

    def __init__(self) -> None:
        self._blocks: set[int] = set()
        self._count = self._bytes = self._largest = 0

    def admits(self, blocks: dict[int, int], share: float) -> bool:
        """Add a schedule if the total stays within this share of the limits, and say if it did."""
        new, largest = blocks.keys() - self._blocks, max(self._largest, sum(blocks.values()))
        size = self._bytes + sum(map(blocks.__getitem__, new))
        spare = min(max((LARGE_PLANS_KEPT - 1) * largest, LEAST_SPARE_BYTES), SPARE_BYTES)
        fits = self._count < share * MAX_SCHEDULES and size <= largest + share * spare
        if not fits and self._count >= MIN_SCHEDULES:
            return False
        self._blocks |= new
        self._count, self._bytes, self._largest = self._count + 1, size, largest
        return True


def _blocks(schedule: Schedule) -> dict[int, int]:
    """Return the bytes of what a schedule keeps alive, by the `id` of their holders."""
    blocks = {}
    for task, prepared in zip(schedule.tasks, schedule.prepared, strict=True):
        blocks[id(prepared)] = LAUNCH_BYTES + task.problem.table_bytes
        for packed in prepared.weights:
            blocks |= packed.blocks
        for x in task.step.inputs:
            if x.value is not None:
                blocks[id(x)] = x.value.nbytes + x.spec.nbytes  # on the host and on the device
    return blocks
