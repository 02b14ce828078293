"""An executor runs schedules on the caller's arrays, with one arena per stream or queue."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, Protocol, TypeVar

from opkernels._backends.host import CPU, Host
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.dtypes import UINT8
from opkernels._core.forks import ForkSafeLock
from opkernels._core.garbage import collection_paused
from opkernels._core.tensor import Array, dense_strides
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move
from opkernels.net.execution import overlap
from opkernels.net.execution.fast_paths import decline, fast_path, overlapped_fast_path
from opkernels.net.execution.schedule import BoundSchedule, Schedule
from opkernels.net.execution.schedule_cache import MAX_SCHEDULES
from opkernels.net.program import Tensor

MAX_ARENAS = 8
# An arena that must grow takes half as much again, up to this many bytes, since shapes that grow
# would otherwise each pay for fresh memory and for binding the other schedules again.
MAX_SLACK_BYTES = 32 << 20
# Above this arena size, a call that must wait anyway may wait after each step.
# See `BoundSchedule.run`.
STEPWISE_ARENA_BYTES = 1 << 26


Bound = TypeVar("Bound", covariant=True)


class _Bindable(Hashable, Protocol[Bound]):
    size: int

    def bind(self, memory: Device, raw: Array, constants: MutableMapping[Tensor, Any]) -> Bound: ...


class _Arena:
    """This holds memory for the largest schedule so far, and the schedules bound to it."""

    def __init__(self) -> None:
        self.raw: Array = None
        self.bound: BoundedCache[Any] = BoundedCache(MAX_SCHEDULES)
        self.constants = weakref.WeakKeyDictionary[Tensor, Array]()


class Executor:
    def __init__(self, device: Device, limit: int | None = None) -> None:
        self._slack = MAX_SLACK_BYTES if limit is None else 0
        self._memory = CPU if isinstance(device, Host) else device
        self._arenas: BoundedCache[_Arena] = BoundedCache(MAX_ARENAS)
        self._captured: set[BoundSchedule] = set()  # CUDA graphs point into these.
        self._overlaps = weakref.WeakKeyDictionary[Schedule, overlap.Overlap | None]()
        self.mutex = ForkSafeLock()
        self.fast_paths: BoundedCache[Callable[..., Any]] = BoundedCache(MAX_SCHEDULES)

    @functools.cached_property
    def _own_stream(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return self._memory.new_stream()

    def bound(self, schedule: _Bindable[Bound], like: Array = None) -> Bound:
        """Return the schedule bound to the stream's arena, which grows if it is too small.

        The caller must have selected the device, and must hold `mutex.lock` while using the arena.
        """
        memory = self._memory
        arena = self._arenas.fetch(memory.stream(like), _Arena)
        if arena.raw is None or arena.raw.size < schedule.size:
            size = schedule.size + (arena.raw is not None) * min(schedule.size // 2, self._slack)
            arena.bound.clear()
            self.fast_paths.clear()
            arena.raw = None  # Release the smaller arena first, so that both are never held.
            arena.raw = memory.empty((max(size, 1 << 15),), UINT8.numpy, like)
        return arena.bound.fetch(
            schedule, lambda: schedule.bind(memory, arena.raw, arena.constants)
        )

    def overlap_for(self, schedule: Schedule, arrays: Iterable[Array]) -> overlap.Overlap | None:
        """Return how these inputs run in pieces, or None if they run whole."""
        homes = (discovery.home(x, "an input") for x in arrays)
        if not schedule.has_streams or any(home is not CPU for home in homes):
            return None
        if schedule not in self._overlaps:
            with self._memory.selected(), collection_paused():
                self._overlaps.setdefault(schedule, overlap.planned(schedule))
        return self._overlaps[schedule]

    def forget(self, schedules: Sequence[Schedule]) -> None:
        """Drop all that keeps the schedules alive, once no queued kernel can read their weights."""
        with self.mutex.lock, self._memory.selected():
            if not self._memory.is_capturing():
                self._memory.synchronize()
            for arena in list(self._arenas.values()):
                for schedule in (*schedules, *map(self._overlaps.get, schedules)):
                    arena.bound.pop(schedule, None)
            self.fast_paths.clear()

    def cache_fast_path(self, key: Hashable, schedule: Schedule) -> None:
        """Cache a fast path for later calls with one NumPy array like this one."""
        if in_pieces := self._overlaps.get(schedule):
            with self.mutex.lock, self._memory.selected(), self._own_stream():
                bound = self.bound(in_pieces)
                self.fast_paths[key] = overlapped_fast_path(bound, schedule.program, self.mutex)
        elif self._memory is CPU:
            with self.mutex.lock:
                if key not in self.fast_paths:  # A shape may never come again, so wait and see.
                    self.fast_paths.fetch(key, lambda: decline)
                elif self.fast_paths[key] is decline:
                    self.fast_paths[key] = fast_path(self.bound(schedule), self.mutex)

    def run(
        self,
        schedule: Schedule,
        arrays: Mapping[str, Array],
        tensor: Array,
        outs: Mapping[str, Array] | None = None,
    ) -> dict[str, Array]:
        """Run the schedule, and return its results on the device that holds the first array.

        `outs` has checked arrays for any of the results. `tensor` is None or another library's
        array, in which case the other results are of the same kind.
        """
        memory, program, outs = self._memory, schedule.program, outs or {}
        if in_pieces := self.overlap_for(schedule, arrays.values()):
            results = {
                name: outs[name] if name in outs else _new_result(y, CPU, tensor, None)
                for name, y in program.outputs.items()
            }
            views = {name: interop.view(y, name) for name, y in results.items()}
            # The arena of a stream of our own is idle, since every such call waits for its results.
            with self.mutex.lock, memory.selected(), self._own_stream():
                self.bound(in_pieces).run(arrays, views)
            return _exported(results, program.outputs, outs, tensor)
        first = next(iter(arrays.values()), None)
        home = CPU if first is None else discovery.home(first, "an input")
        like = first if home is memory else None
        results, given = dict(outs), {}
        with self.mutex.lock, memory.selected():
            bound = self.bound(schedule, like)
            if memory.is_capturing():
                self._captured.add(bound)
            for name, array in arrays.items():
                x, array_home = program.inputs[name], discovery.home(array, name)
                if array_home is not memory or not memory.same_context(array, bound.arrays[x]):
                    memory.write(move(array, array_home, CPU), bound.arrays[x])
                elif memory.can_use_directly(array, x.spec):
                    given[x] = array
                else:
                    memory.copy(array, bound.arrays[x])
            late = {}  # These results are copied to their arrays after the pass.
            for name, y in program.outputs.items():
                if name not in outs and (tensor is not None or home is memory):
                    results[name] = _new_result(y, memory, tensor, like)
                if home is not memory:
                    late[name] = bound.arrays[y]
                    continue
                given[y] = view = interop.view(results[name], name)
                # A launch on another queue might still be reading the arena during the next pass.
                if name in outs and not (
                    memory.can_use_directly(view, y.spec)
                    and memory.stream(view) == memory.stream(like)
                ):
                    given[y] = late[name] = memory.empty(y.shape, y.dtype.numpy, like)
            bound.run(given, stepwise=home is not memory and schedule.size > STEPWISE_ARENA_BYTES)
            memory.submit(like)
            for name, array in late.items():
                result = move(array, memory, home, first)
                if results.setdefault(name, result) is not result:
                    with home.selected():
                        home.copy(result, interop.view(results[name], name))
        return _exported(results, program.outputs, outs, tensor)


def _new_result(y: Tensor, home: Device, tensor: Array, like: Array) -> Array:
    if tensor is None:
        return home.result(y.shape, y.dtype.numpy, like)
    return interop.empty(y.shape, dense_strides(y.shape), y.dtype, tensor)


def _exported(
    results: Mapping[str, Array], names: Iterable[str], outs: Mapping[str, Array], tensor: Array
) -> dict[str, Array]:
    return {
        name: outs[name] if name in outs else interop.export_like(results[name], tensor)
        for name in names
    }
