"""A fast path runs a repeated call with one NumPy array, in a few lines of Python.

A network evicts the interpreter from the caches, so the general path can take a tenth of a small
network's time. A fast path takes the array and `out`, and returns what the model's call would, or
None to decline.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import address
from opkernels._backends.host import CPU
from opkernels._core.cache import BoundedCache
from opkernels._core.forks import ForkSafeLock
from opkernels._core.kernel import in_sequence
from opkernels._core.limits import LARGE
from opkernels.net.execution.overlap import BoundOverlap
from opkernels.net.execution.schedule import BoundSchedule, Task
from opkernels.net.program import Program, Tensor

FastPath = Callable[[np.ndarray, Any], Any]
# Up to this size of input and results, copying them costs less than binding to their addresses.
COPIED_BYTES = 1 << 18
ADDRESSES_KEPT = 16  # The same buffers tend to recur.


def decline(x: np.ndarray, out: Any) -> None:
    """Stand in for the fast path of a shape that has come only once."""


def fast_path(bound: BoundSchedule, mutex: ForkSafeLock) -> FastPath:
    program = bound.schedule.program
    size = sum(t.spec.nbytes for t in (*program.inputs.values(), *program.outputs.values()))
    if size >= LARGE:
        return lambda x, out: None  # The executor would take `decline` for a first call's mark.
    return (_through_the_arena if size <= COPIED_BYTES else _in_place)(bound, mutex)


def _through_the_arena(bound: BoundSchedule, mutex: ForkSafeLock) -> FastPath:
    program, run = bound.schedule.program, bound.in_place()
    src, only, *others = *program.inputs.values(), *program.outputs.values()

    def call(x: np.ndarray, out: Any) -> Any:
        # `run` holds only raw addresses, so this closure must keep `bound` alive.
        arrays = bound.arrays
        if out is not None and (others or not _is_plain(out, only, x)):
            return None
        with mutex.lock:
            arrays[src][...] = x
            run()
            if out is not None:
                out[...] = arrays[only]
                return out
            if not others:
                return arrays[only].copy()
            return {name: arrays[y].copy() for name, y in program.outputs.items()}

    return call


def _in_place(bound: BoundSchedule, mutex: ForkSafeLock) -> FastPath:
    schedule, outputs = bound.schedule, bound.schedule.program.outputs
    (src,), (only, *others) = schedule.program.inputs.values(), outputs.values()
    callers = {src, *outputs.values()}
    enter, leave = (_binder(bound, tasks, callers) for tasks in (schedule.entries, schedule.exits))

    def call(x: np.ndarray, out: Any) -> Any:
        flags = x.flags
        if not (flags.c_contiguous and flags.aligned and x.dtype == src.dtype.numpy):
            return None
        if out is None:
            results = {y: CPU.empty(y.shape, y.dtype.numpy) for y in outputs.values()}
        elif others or not _is_plain(out, only, x):
            return None
        else:
            results = {only: out}
        given = {src: x, **results}
        with mutex.lock:
            entries, exits = enter(given), leave(given)
            entries(), bound.body(), exits()
        return {name: results[y] for name, y in outputs.items()} if others else results[only]

    return call


def _binder(
    bound: BoundSchedule, tasks: Sequence[Task], callers: set[Tensor]
) -> Callable[..., Any]:
    """Return a function that binds the tasks to the caller's arrays, or recalls having done so."""
    touched = callers & {t for task in tasks for t in (*task.step.inputs, *task.step.outputs)}
    recent: BoundedCache[Callable[[], object]] = BoundedCache(ADDRESSES_KEPT)

    def bind(given: Mapping[Tensor, np.ndarray]) -> Callable[[], object]:
        key = tuple([address(given[tensor]) for tensor in touched])
        return recent.get(key) or recent.fetch(
            key, lambda: in_sequence(*(bound.call(task, given) for task in tasks))
        )

    return bind


def _is_plain(out: Any, result: Tensor, x: np.ndarray) -> bool:
    """Return whether `out` is a contiguous NumPy array that can hold `result`, apart from `x`."""
    return (
        type(out) is np.ndarray
        and (out.shape, out.dtype) == (result.shape, result.dtype.numpy)
        and out.flags.carray
        and not np.may_share_memory(out, x)
    )


def overlapped_fast_path(bound: BoundOverlap, program: Program, mutex: ForkSafeLock) -> FastPath:
    """Return the fast path of a batch that runs in pieces. The GPU is idle until its first copy."""
    (name,), outputs = program.inputs, program.outputs.items()
    if sum(y.spec.nbytes for _, y in outputs) >= LARGE:
        return decline

    def call(x: np.ndarray, out: Any) -> Any:
        if out is not None:
            return None
        results = {key: CPU.empty(y.shape, y.dtype.numpy) for key, y in outputs}
        with mutex.lock, bound.memory.selected():
            bound.run({name: x}, results)
        return results if len(results) > 1 else results.popitem()[1]

    return call
