"""An executor runs schedules on the caller's arrays, with one arena per stream or queue."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from opkernels._backends.host import CPU, Host
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.dtypes import UINT8
from opkernels._core.forks import ForkSafeLock
from opkernels._core.tensor import Array, dense_strides
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move
from opkernels.net.execution.fast_paths import decline, fast_path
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


class _Arena:
    """This holds memory for the largest schedule so far, and the schedules bound to it."""

    def __init__(self) -> None:
        self.raw: Array = None
        self.bound: BoundedCache[BoundSchedule] = BoundedCache(MAX_SCHEDULES)
        self.constants = weakref.WeakKeyDictionary[Tensor, Array]()


class Executor:
    def __init__(self, device: Device, limit: int | None = None) -> None:
        self._slack = MAX_SLACK_BYTES if limit is None else 0
        self._memory = CPU if isinstance(device, Host) else device
        self._arenas: BoundedCache[_Arena] = BoundedCache(MAX_ARENAS)
        self._captured: set[BoundSchedule] = set()  # CUDA graphs point into these.
        self._streams: list[Callable[[], contextlib.AbstractContextManager[object]]] = []
        self.mutex = ForkSafeLock()
        self.fast_paths: BoundedCache[Callable[..., Any]] = BoundedCache(MAX_SCHEDULES)

    def bound(self, schedule: Schedule, like: Array = None) -> BoundSchedule:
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
            schedule, lambda: BoundSchedule(schedule, memory, arena.raw, arena.constants)
        )

    def forget(self, schedules: Sequence[Schedule]) -> None:
        """Drop all that keeps the schedules alive, once no queued kernel can read their weights."""
        with self.mutex.lock, self._memory.selected():
            if not self._memory.is_capturing():
                self._memory.synchronize()
            for arena in list(self._arenas.values()):
                for schedule in (each for s in schedules for each in (s, *(s.pieces or ()))):
                    arena.bound.pop(schedule, None)
            self.fast_paths.clear()

    def cache_fast_path(self, key: Hashable, schedule: Schedule) -> None:
        """Cache a fast path for later calls on the host with one NumPy array like this one."""
        if self._memory is CPU:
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
        if pieces := schedule.pieces_for(arrays.values()):
            results = {
                name: outs[name] if name in outs else _new_result(y, CPU, tensor, None)
                for name, y in program.outputs.items()
            }
            self._run_pieces(pieces, arrays, {n: interop.view(y, n) for n, y in results.items()})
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

    def _run_pieces(
        self, pieces: Sequence[Schedule], arrays: Mapping[str, Array], results: Mapping[str, Array]
    ) -> None:
        """Queue each piece of the host's arrays on its own stream, and then fetch their results."""
        memory, programs = self._memory, [piece.program for piece in pieces]
        sources = {n: _cut(x, [p.inputs[n] for p in programs]) for n, x in arrays.items()}
        targets = {n: _cut(y, [p.outputs[n] for p in programs]) for n, y in results.items()}
        with self.mutex.lock, memory.selected():
            self._streams += [memory.new_stream() for _ in pieces[len(self._streams) :]]
            queued = []
            for piece, on_stream in zip(pieces, self._streams, strict=False):
                with on_stream():
                    queued.append((bound := self.bound(piece), on_stream))
                    for name, x in piece.program.inputs.items():
                        memory.write(next(sources[name]), bound.arrays[x])
                    bound.run({})
            for bound, on_stream in queued:
                with on_stream():
                    for name, y in bound.schedule.program.outputs.items():
                        memory.read(bound.arrays[y], next(targets[name]))


def _cut(array: Array, parts: Sequence[Tensor]) -> Iterator[Array]:
    start = 0
    for part in parts:
        yield array[start : (start := start + part.shape[0])]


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
