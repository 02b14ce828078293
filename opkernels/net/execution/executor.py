"""Runs schedules on the caller's arrays, in one arena for each stream or queue."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from opkernels._backends.host import CPU, Host
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.dtypes import UINT8
from opkernels._core.forks import ForkSafeLock
from opkernels._core.tensor import Array, dense_strides
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move
from opkernels.net.execution.schedule import Bound, Schedule

STREAMS_KEPT, BOUND_KEPT = 8, 16
LONG = 1 << 26  # bytes of arena, from which a caller that waits anyway does so step by step
SMALL = 1 << 18  # bytes of input and results, up to which a copy costs less than binding to them


class _Arena:
    """An arena that is as large as the largest schedule so far, and the schedules bound to it."""

    def __init__(self) -> None:
        self.raw: Array = None
        self.bound: BoundedCache[Bound] = BoundedCache(BOUND_KEPT)


class Executor:
    def __init__(self, device: Device) -> None:
        self._memory = CPU if isinstance(device, Host) else device
        self._arenas: BoundedCache[_Arena] = BoundedCache(STREAMS_KEPT)
        self.turn = ForkSafeLock()
        self.fast_paths: BoundedCache[Callable[[Array], Any]] = BoundedCache(BOUND_KEPT)

    def bound(self, schedule: Schedule, like: Array = None) -> Bound:
        """The caller has selected the device, and holds `turn.lock` while it uses the arena."""
        memory = self._memory
        arena = self._arenas.fetch(memory.stream(like), _Arena)
        if arena.raw is None or arena.raw.size < schedule.size:
            arena.bound.clear()
            self.fast_paths.clear()
            arena.raw = None  # so that the old and the new are not both held
            arena.raw = memory.empty((max(schedule.size, 1 << 15),), UINT8.numpy, like)
        return arena.bound.fetch(schedule, lambda: Bound(schedule, memory, arena.raw))

    def offer_fast_path(self, key: Hashable, schedule: Schedule) -> None:
        """For the host's next call with one NumPy array, if that is so small that Python's share of
        the time counts. It has the form of a model's call."""
        program, turn = schedule.program, self.turn
        ends = [*program.inputs.values(), *program.outputs.values()]
        if self._memory is not CPU or sum(tensor.spec.nbytes for tensor in ends) > SMALL:
            return
        with turn.lock:
            bound = self.bound(schedule)
            run, (src, only, *others) = bound.in_place(), ends

            def call(x: np.ndarray) -> Any:
                arrays = bound.arrays  # `run` has only addresses, so this must keep `bound` alive
                with turn.lock:
                    arrays[src][...] = x
                    run()
                    if not others:
                        return arrays[only].copy()
                    return {name: arrays[y].copy() for name, y in program.outputs.items()}

            self.fast_paths.fetch(key, lambda: call)

    def run(
        self, schedule: Schedule, arrays: Mapping[str, Array], tensor: Array
    ) -> dict[str, Array]:
        """The results live where the first array does, and are like `tensor` if that is foreign."""
        memory, program = self._memory, schedule.program
        first = next(iter(arrays.values()), None)
        home = CPU if first is None else discovery.home(first, "an input")
        like = first if home is memory else None
        results, given = {}, {}
        with self.turn.lock, memory.selected():
            bound = self.bound(schedule, like)
            for name, array in arrays.items():
                x, own = program.inputs[name], discovery.home(array, name)
                if own is not memory or not memory.reaches(array, bound.arrays[x]):
                    memory.write(move(array, own, CPU), bound.arrays[x])
                elif memory.suits(array, x.spec):
                    given[x] = array
                else:
                    memory.copy(array, bound.arrays[x])
            for name, y in program.outputs.items():
                if tensor is not None:
                    results[name] = interop.empty(y.shape, dense_strides(y.shape), y.dtype, tensor)
                elif home is memory:
                    results[name] = memory.result(y.shape, y.dtype.numpy, like)
                if home is memory:
                    given[y] = interop.view(results[name], name)
            bound.run(given, paced=home is not memory and schedule.size > LONG)
            memory.submit(like)
            for name, y in program.outputs.items() if home is not memory else ():
                result = move(bound.arrays[y], memory, home, first)
                if tensor is None:
                    results[name] = result
                else:
                    with home.selected():
                        home.copy(result, interop.view(results[name], name))
        return {name: interop.handed_over(y, tensor) for name, y in results.items()}
