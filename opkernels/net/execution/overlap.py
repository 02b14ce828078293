"""This module overlaps the copy of a large batch from the host with the work on it.

The batch is cut into pieces, each with its own stream and memory. A network's later layers have few
pixels, and are slow on a piece. So the pieces run only the first layers, for about as long as the
copy takes, and the rest of the network runs once, on the whole batch.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from opkernels._core.device import Device
from opkernels._core.integers import round_up
from opkernels._core.tensor import Array, TensorSpec
from opkernels.conv2d import choice
from opkernels.net.execution import pieces
from opkernels.net.execution.arena import ALIGNMENT
from opkernels.net.execution.schedule import BoundSchedule, Schedule, Task
from opkernels.net.program import Tensor

# These are the bandwidths of PCIe and of a Hopper card's memory, in bytes per microsecond.
BUS_RATE, MEMORY_RATE = 45e3, 3e6


class Overlap:
    """An overlap has a schedule for each piece, and one for any rest of the network.

    The pieces' last steps then write their parts of the rest's `joint`.
    """

    def __init__(self, pieces: Sequence[Schedule], rest: Schedule | None) -> None:
        self.pieces, self.rest = pieces, rest
        sizes = (round_up(each.size, ALIGNMENT) for each in (*pieces, rest) if each)
        *self.offsets, self.size = itertools.accumulate(sizes, initial=0)

    def bind(
        self, memory: Device, raw: Array, constants: MutableMapping[Tensor, Any]
    ) -> "BoundOverlap":
        return BoundOverlap(self, memory, raw, constants)


def planned(whole: Schedule) -> Overlap | None:
    """Return how to run a schedule's batch in pieces, or None if it should or must run whole."""
    program, device = whole.program, whole.device
    size = sum(x.spec.nbytes for x in program.inputs.values())
    if size < 2 * pieces.MIN_PIECE_BYTES:
        return None
    layers = (task.problem for task in whole.tasks if task.step.operator is choice.OPERATOR)
    if any(choice.tuned(problem, device) for problem in layers):
        return None  # A tuning applies only to the whole batch's problems.
    if any(y.is_empty for y in program.outputs.values()):
        return None  # Only reading the results waits for the streams.
    times = {task.step.outputs[0]: _microseconds(task, device) for task in whole.tasks}
    head, rest = pieces.divided(program, times, size / BUS_RATE)
    if not (sizes := pieces.sizes_of(head, has_rest=rest is not None)):
        return None
    by_size = {n: Schedule(pieces.resized(head, n), device, whole.methods) for n in set(sizes)}
    last = Schedule(rest, device, whole.methods) if rest else None
    return Overlap([by_size[n] for n in sizes], last)


def _microseconds(task: Task, device: Device) -> float:
    if task.step.operator is choice.OPERATOR:
        return task.kernel.cost(task.problem, device.traits)
    return sum(x.spec.nbytes for x in (*task.step.inputs, *task.step.outputs)) / MEMORY_RATE


class BoundOverlap:
    def __init__(
        self, overlap: Overlap, memory: Device, raw: Array, constants: MutableMapping[Tensor, Any]
    ) -> None:
        def bound(schedule: Schedule, offset: int, given: Mapping[Tensor, Array]) -> BoundSchedule:
            own = memory.part(raw, offset, TensorSpec.bytes(schedule.size))
            return BoundSchedule(schedule, memory, own, constants, given)

        self.memory, self._rest = memory, None
        joints: list[dict[Tensor, Array]] = [{} for _ in overlap.pieces]
        if overlap.rest and (joint := overlap.rest.program.joint):
            self._rest = bound(overlap.rest, overlap.offsets[-1], {})
            ends = [piece.program.steps[-1].output for piece in overlap.pieces]
            parts = _cut(self._rest.arrays[joint], ends)
            joints = [{end: part} for end, part in zip(ends, parts, strict=True)]
        self._pieces = list(map(bound, overlap.pieces, overlap.offsets, joints))
        self._streams = [memory.new_stream() for _ in self._pieces]
        self._passes = {
            each: memory.record(functools.partial(each.run, {}))
            for each in (*self._pieces, self._rest) if each
        }  # fmt: skip

    def run(self, arrays: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        """Run on the host's arrays, and return once the results are in the host's too."""
        try:
            self._run(arrays, results)
        except BaseException:
            self.memory.synchronize()  # The next call may use this memory on other streams.
            raise

    def _run(self, arrays: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        memory, programs = self.memory, [piece.schedule.program for piece in self._pieces]
        sources = {n: _cut(x, [p.inputs[n] for p in programs]) for n, x in arrays.items()}
        waits: list[Callable[[], None]] = []
        for piece, on_stream in zip(self._pieces, self._streams, strict=True):
            with on_stream():
                for name, x in piece.schedule.program.inputs.items():
                    memory.write(next(sources[name]), piece.arrays[x])
                self._passes[piece]()
                waits.append(memory.fence())
        if self._rest:
            with self._streams[-1]():
                for wait in waits[:-1]:
                    wait()
                self._passes[self._rest]()
                self._read(self._rest, results)
            return
        targets = {n: _cut(y, [p.outputs[n] for p in programs]) for n, y in results.items()}
        for piece, on_stream in zip(self._pieces, self._streams, strict=True):
            with on_stream():
                self._read(piece, {name: next(parts) for name, parts in targets.items()})

    def _read(self, bound: BoundSchedule, results: Mapping[str, Array]) -> None:
        for name, y in bound.schedule.program.outputs.items():
            self.memory.read(bound.arrays[y], results[name])


def _cut(array: Array, parts: Sequence[Tensor]) -> Iterator[Array]:
    start = 0
    for part in parts:
        yield array[start : (start := start + part.shape[0])]
