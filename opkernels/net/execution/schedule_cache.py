"""This module keeps a model's latest schedules, within a limit on their number and their bytes."""

from collections.abc import Callable, Hashable

from opkernels._core import footprint
from opkernels.net.execution.schedule import Schedule

MAX_SCHEDULES = 16
# Beyond the largest schedule's own weights and tables, the others may hold this many bytes.
SPARE_BYTES = 64 << 20
MIN_SCHEDULES = 2  # These stay whatever their size, so that two shapes can alternate.


class ScheduleCache:
    """`on_eviction` gets each schedule that is dropped, so that nothing else keeps it alive."""

    def __init__(self, on_eviction: Callable[[Schedule], None]) -> None:
        self._entries: dict[Hashable, tuple[Schedule, dict[int, int]]] = {}
        self._on_eviction = on_eviction

    def fetch(self, key: Hashable, make: Callable[[], Schedule]) -> Schedule:
        if (entry := self._entries.get(key)) is None:
            schedule = make()
            entry = self._entries.setdefault(key, (schedule, footprint.blocks(schedule.tasks)))
            self._trim()
        return entry[0]

    def _trim(self) -> None:
        """Keep the newest schedules, and each older one that still fits."""
        shared: dict[int, int] = {}
        kept = largest = 0
        for key, (schedule, blocks) in reversed(self._entries.copy().items()):
            merged, largest_if_kept = shared | blocks, max(largest, sum(blocks.values()))
            fits = kept < MAX_SCHEDULES and sum(merged.values()) <= largest_if_kept + SPARE_BYTES
            if fits or kept < MIN_SCHEDULES:
                kept, shared, largest = kept + 1, merged, largest_if_kept
            elif self._entries.pop(key, None):
                self._on_eviction(schedule)
