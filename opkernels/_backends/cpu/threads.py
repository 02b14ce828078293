"""This module manages the pool of native threads that runs a kernel's tasks.

Numba's own threading layers either abort on calls from two threads or kill a forked child. These
workers never enter Python or take the GIL. They sleep on CPython's portable locks, and a forked
child starts its own workers.
"""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import abi, compiler, target
from opkernels._backends.cpu.abi import Longs
from opkernels._core import limits
from opkernels._core.integers import whole
from opkernels._core.kernel import in_sequence, run_each

MAX_THREADS = 1024
# Python sees Ctrl-C only between native calls, so each call is kept short. A batch of recorded
# launches ends once it has BATCH_TASKS tasks. A long launch is cut into slices of SLICE_TASKS tasks
# or SLICE_PRODUCTS multiply-adds for each thread.
BATCH_TASKS, SLICE_TASKS, SLICE_PRODUCTS = 256, 128, 1 << 33
# These limit the slicing, because the threads wait for each other at the end of every slice.
MIN_SLICE_TASKS, MAX_SLICES = 12, 4096
# Other operators count vector loads. One of their tasks can be long enough to be a slice alone.
SLICE_LOADS = 1 << 25
LINE_WORDS = 16  # This spans two cache lines, because processors fetch lines in pairs.
_POOL = "opkernels._backends.cpu.pool_kernel"
_WORD = ctypes.c_void_p
_REPLAYER = ctypes.CFUNCTYPE(None, *[_WORD] * 5)


class System(NamedTuple):
    job: Longs  # LINE_WORDS words for the current job's header, then as many for each thread
    locks: Longs
    release_lock: int
    yield_thread: int


class WorkerSlot(NamedTuple):
    """These arguments tell a worker thread which slot of `job` is its own, and how to wait."""

    job: Longs
    thread: int
    lock: int
    acquire_lock: int
    yield_thread: int


class _Pool:
    def __init__(self) -> None:
        self.size = 1  # The caller is thread 0.
        self._system = System(
            job=_permanent_copy(bytes(8 * LINE_WORDS * (MAX_THREADS + 1))),
            locks=_permanent_copy(bytes(8 * MAX_THREADS)),
            release_lock=_address(ctypes.pythonapi.PyThread_release_lock),
            yield_thread=_address(_yield_thread()),
        )
        self.system = _permanent_copy(abi.pack(self._system))
        self.launcher = compiler.function_now(f"{_POOL}:launcher", _is_x86())
        self.launch = ctypes.CFUNCTYPE(None, *[_WORD] * 7)(self.launcher)

    def grow(self, threads: int) -> None:
        with compiler.lock:
            job, locks, _, yield_thread = self._system
            while self.size < threads:
                serve = compiler.function_now(f"{_POOL}:server", _is_x86())
                lock = _python("PyThread_allocate_lock")
                _python("PyThread_acquire_lock", lock, 1)
                _WORD.from_address(locks + 8 * self.size).value = lock
                acquire = _address(ctypes.pythonapi.PyThread_acquire_lock)
                slot = _permanent_copy(
                    abi.pack(WorkerSlot(job, self.size, lock, acquire, yield_thread))
                )
                # Count the slot first, so that an interrupt cannot put two workers in one slot. A
                # slot whose thread never started is harmless: the other threads steal its tasks.
                self.size += 1
                _python("PyThread_start_new_thread", serve, slot)


def _yield_thread() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _address(function: Any) -> int:
    return ctypes.cast(function, _WORD).value or 0


def _python(name: str, *args: int) -> int:
    return ctypes.PYFUNCTYPE(_WORD, *[_WORD] * len(args))((name, ctypes.pythonapi))(*args)


def _permanent_copy(content: bytes) -> int:
    """Return the address of an aligned copy, never freed since workers outlive the interpreter."""
    line = 8 * LINE_WORDS
    address = -(-_python("PyMem_RawMalloc", len(content) + line) // line) * line
    ctypes.memmove(address, content, len(content))
    return address


_pool: _Pool | None = None
_threads, _set_by_user = 0, False


def _forget_pool() -> None:
    """Drop the pool after a fork, and any default thread count, as the child's cores may differ."""
    global _pool, _threads
    _pool, _threads = None, _threads * _set_by_user


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


def _run(
    kernel: int, arguments: bytes, first: int, tasks: int, threads: int, buffers: bytes
) -> None:
    pool = _pool or _start_pool()
    if threads > _threads:
        threads = _threads
    if threads > pool.size:
        pool.grow(threads)
    pool.launch(pool.system, kernel, arguments, first, tasks, threads, buffers)


def joined(run: Callable[[], object]) -> Callable[[], object]:
    """Record the launches, so that a replay needs only a few native calls."""
    steps: list[Callable[[], object]] = []
    for native, parts in itertools.groupby(
        _leaf_steps(run), lambda s: getattr(s, "func", None) is _run
    ):
        if native:
            steps += map(_replay, _batches(part.args for part in parts))
        else:
            steps += parts
    return steps[0] if len(steps) == 1 else in_sequence(*steps)


def _leaf_steps(run: Any) -> Iterator[Any]:
    if isinstance(run, functools.partial) and run.func is run_each:
        for step in run.args:
            yield from _leaf_steps(step)
    else:
        yield run


def _batches(launches: Iterable[tuple[Any, ...]]) -> list[list[tuple[Any, ...]]]:
    groups: list[list[tuple[Any, ...]]] = [[]]
    tasks = 0
    for launch in launches:
        is_later_slice = launch[2] > 0
        if is_later_slice or tasks >= BATCH_TASKS:
            groups.append([])
            tasks = 0
        groups[-1].append(launch)
        tasks += launch[3]
    return groups


def _replay(launches: list[tuple[Any, ...]]) -> Callable[[], None]:
    words = [abi.address_of_bytes(v) if type(v) is bytes else v for row in launches for v in row]
    rows, most = abi.pack(words), max([row[4] for row in launches])
    replay = _REPLAYER(compiler.function_now(f"{_POOL}:replayer"))

    def run(kept: object = launches) -> None:  # `kept` keeps alive what the rows point to.
        pool, threads = _pool or _start_pool(), min(most, _threads)
        if threads > pool.size:
            pool.grow(threads)
        replay(pool.launcher, pool.system, rows, len(launches), threads)

    return run


def _start_pool() -> _Pool:
    global _pool
    with compiler.lock:
        get_num_threads()
        _pool = _pool or _Pool()
        return _pool


def compile_pool() -> None:
    """Compile all of the pool's native code, even if this process needs no workers."""
    _pool_code(compiler.function_now)


def _pool_code(build: Callable[..., int]) -> None:
    build(f"{_POOL}:launcher", _is_x86())
    build(f"{_POOL}:server", _is_x86())
    build(f"{_POOL}:replayer")


def _is_x86() -> int:
    return int(target.host().triple.startswith("x86"))


class Parallel:
    """This parallel loop calls `kernel(buffers, arguments, task, thread)` once for each task.

    It uses up to `threads` threads. `arguments` is a block that is the same for every call.
    `buffers` is the block of arrays given to `bind`. `thread` tells a task which share of the
    workspace is its own. If tasks may be long, give the total count of multiply-adds as `products`,
    or of vector loads as `loads`, so that the launch is cut into slices short enough for Ctrl-C.
    """

    def __init__(
        self,
        kernel: int,
        arguments: tuple[Any, ...],
        tasks: int,
        threads: int,
        products: int = 0,
        loads: int = 0,
    ) -> None:
        self._keep = arguments
        self.threads = min(threads, tasks, get_num_threads())
        block, share = abi.pack(arguments), max(self.threads, 1)
        wanted = max(
            tasks // SLICE_TASKS,
            min(products // SLICE_PRODUCTS, tasks // MIN_SLICE_TASKS),
            min(loads // SLICE_LOADS, tasks),
        )
        count = min(max(wanted // share, 1), MAX_SLICES)
        edges = itertools.pairwise([tasks * i // count for i in range(count + 1)])
        self._slices = [(kernel, block, first, end - first, self.threads) for first, end in edges]
        if _pool is None or _pool.size < self.threads:  # The first call should not compile.
            if compiler.deferring.get():
                _pool_code(compiler.function)
            else:
                _start_pool().grow(self.threads)

    def bind(self, *buffers: np.ndarray | None) -> Callable[[], None]:
        """Return the launch on these arrays. One optional array may be omitted from the end."""
        return self.bind_words(abi.pack((*buffers, None)))

    def bind_words(self, buffers: bytes) -> Callable[[], None]:
        compiler.finish()
        runs = [functools.partial(_run, *fixed, buffers) for fixed in self._slices]
        return runs[0] if len(runs) == 1 else in_sequence(*runs)


def get_num_threads() -> int:
    """Return how many threads a CPU call may use.

    >>> get_num_threads() >= 1
    True
    """
    global _threads
    if not _threads:
        _threads = _default_threads()
    return _threads


def set_num_threads(n: int) -> None:
    """Let CPU calls use up to `n` threads, in the whole process. Results do not depend on it.

    The default is the OPKERNELS_NUM_THREADS variable, or else every core that the process may use.
    Set it before making plans: a plan is sized for the count at that time.

    >>> set_num_threads(get_num_threads())
    """
    global _threads, _set_by_user
    if whole("the number of threads", n, 1) > MAX_THREADS:
        raise ValueError(f"the number of threads must be at most {MAX_THREADS}, not {n}")
    _threads, _set_by_user = int(n), True


def _default_threads() -> int:
    if text := os.environ.get("OPKERNELS_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise ValueError(f"OPKERNELS_NUM_THREADS must be from 1 to {MAX_THREADS}, not {text!r}")
        return int(text)
    return min(limits.cores(), MAX_THREADS)
