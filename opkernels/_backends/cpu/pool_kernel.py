"""This is the thread pool's native code: `launch` hands out tasks, and `serve` is a worker's loop.

Each thread starts on its own range of tasks, so that it touches the same data in every call, and
then steals from the other threads' ranges. A worker's slot goes IDLE -> POSTED -> RUNNING -> IDLE.
The launcher withdraws a post that was not accepted in time, so it never waits for a worker to wake.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import call, inline
from opkernels._backends.cpu.threads import LINE_WORDS, System, WorkerSlot

IDLE, POSTED, RUNNING, ASLEEP = range(4)
TAKEN, KERNEL, BUFFERS, ARGUMENTS, THREADS = range(5)  # word offsets in the job's header
STATE, NEXT, END = range(3)  # word offsets in a worker slot
# An idle worker yields every SPINS spins, and sleeps after YIELDS yields: about a millisecond.
SPINS, YIELDS = 32, 500


@intrinsic
def atomic_load(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(
        args[0], "acquire", 8
    )


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, word: Any, value: Any) -> Any:
        return types.int64(word, types.int64), lambda _, builder, __, args: builder.atomic_rmw(
            operation, *args, "seq_cst"
        )

    return update


exchange, fetch_add = _atomic("xchg"), _atomic("add")


@intrinsic
def compare_and_swap(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Atomically set the word to `new` if it is `old`, and return whether it was."""
    return types.boolean(
        word, types.int64, types.int64
    ), lambda _, builder, __, args: builder.extract_value(builder.cmpxchg(*args, "seq_cst"), 1)


@intrinsic(prefer_literal=True)
def pause(_: Any, x86: Any) -> Any:
    """Emit x86's spin-wait hint, which briefly leaves the core to its other hardware thread."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if x86.literal_value:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(
                cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), []
            )

    return types.none(x86), emit


@inline
def slot_of(job: Longs, thread: int) -> Longs:
    return job + (thread + 1) * LINE_WORDS


@inline
def run_tasks(job: Longs, thread: int) -> None:
    kernel, buffers, arguments, threads = job[KERNEL], job[BUFFERS], job[ARGUMENTS], job[THREADS]
    for turn in range(threads):
        slot = slot_of(job, (thread + turn) % threads)
        while atomic_load(slot + NEXT) < slot[END]:
            task = fetch_add(slot + NEXT, 1)
            if task < slot[END]:
                call(kernel, buffers, arguments, task, thread)


def launcher(x86: int) -> Callable[..., None]:
    def launch(
        system: System,
        kernel: int,
        arguments: int,
        first: int,
        tasks: int,
        threads: int,
        buffers: int,
    ) -> None:
        job = system.job
        # While another caller has the workers, this one runs its tasks itself.
        if threads == 1 or not compare_and_swap(job + TAKEN, 0, 1):
            for task in range(first, first + tasks):
                call(kernel, buffers, arguments, task, 0)
            return
        job[KERNEL], job[BUFFERS], job[ARGUMENTS], job[THREADS] = (
            kernel,
            buffers,
            arguments,
            threads,
        )
        for thread in range(threads):
            slot = slot_of(job, thread)
            slot[NEXT] = first + tasks * thread // threads
            slot[END] = first + tasks * (thread + 1) // threads
        for thread in range(1, threads):
            if exchange(slot_of(job, thread) + STATE, POSTED) == ASLEEP:
                call(system.release_lock, system.locks[thread])
        run_tasks(job, 0)
        for thread in range(1, threads):
            state = slot_of(job, thread) + STATE
            compare_and_swap(state, POSTED, IDLE)
            spins = 0
            while atomic_load(state) == RUNNING:
                spins += 1
                pause(x86)
                if spins % (8 * SPINS) == 0:
                    call(system.yield_thread)
        exchange(job + TAKEN, 0)

    return launch


def replayer() -> Callable[..., None]:
    def replay(launch: int, system: int, rows: Longs, count: int, most_threads: int) -> None:
        """Run recorded launches in order. Each row holds the last six arguments of `launch`."""
        for i in range(count):
            row = rows + 6 * i
            call(launch, system, row[0], row[1], row[2], row[3], min(row[4], most_threads), row[5])

    return replay


def server(x86: int) -> Callable[..., None]:
    def serve(slot: WorkerSlot) -> None:
        state = slot_of(slot.job, slot.thread) + STATE
        spins = 0
        while True:
            spins += 1
            pause(x86)
            if atomic_load(state) == POSTED and compare_and_swap(state, POSTED, RUNNING):
                run_tasks(slot.job, slot.thread)
                exchange(state, IDLE)
                spins = 0
            elif spins >= SPINS * YIELDS and compare_and_swap(state, IDLE, ASLEEP):
                call(slot.acquire_lock, slot.lock, 1)
                spins = 0
            elif spins % SPINS == 0:
                call(slot.yield_thread)

    return serve
