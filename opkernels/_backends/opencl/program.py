"""This module builds and launches OpenCL kernels, and holds their constants.

A plan may run in any context, so kernels and constants are created in each context on first use.
"""

import struct
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from opkernels._backends.opencl.arguments import Local
from opkernels._core import progress
from opkernels._core.cache import BoundedCache
from opkernels._core.dtypes import as_storage
from opkernels._core.errors import DeviceError
from opkernels._core.sources import Source
from opkernels._core.tensor import Array

CONTEXTS_KEPT = 8
_long, _NO_OFFSET = struct.Struct("q").pack, bytes(8)
# Views of one array share a list of events, and several threads may write those views at once.
_events_lock = threading.Lock()
_warnings_lock = threading.Lock()  # `catch_warnings` is not thread-safe.


class Constant:
    """A constant is read-only data, such as packed weights, with a buffer in each context."""

    def __init__(self, host: np.ndarray) -> None:
        self._host = as_storage(np.ascontiguousarray(host))
        self._buffers: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)

    def buffer(self, context: Any) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return self._buffers.fetch(context, lambda: cl.Buffer(context, flags, hostbuf=self._host))


class Program:
    """A program is one build of a kernel. The driver or PyOpenCL caches it on disk by its text."""

    def __init__(self, source: Source, device: Any, context: Any) -> None:
        """Build in `context` at once. Any other context gets its build at its first launch."""
        self._source, self._device = source, device
        self._builds: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._lock = threading.Lock()
        self.max_group_size: int = self.kernel(context, self).get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, device
        )

    def kernel(self, context: Any, owner: object) -> Any:
        """Return a kernel object for the sole use of `owner`, to be recycled when `owner` dies.

        Recycling matters because PyOpenCL leaks some source text for each kernel object.
        """
        with self._lock:
            built, idle = self._builds.fetch(context, lambda: (self._build(context), []))
            kernel = idle.pop() if idle else cl.Kernel(built, self._source.function)
        weakref.finalize(owner, idle.append, kernel).atexit = False
        return kernel

    def _build(self, context: Any) -> Any:
        try:
            with progress.compiling(self._source.function):
                return build(self._source.text(), self._device, context)
        except cl.Error as error:
            message = f"{self._device.name} could not build {self._source.file}:\n{error}"
            raise DeviceError(message) from error


def build(text: str, device: Any, context: Any) -> Any:
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        return cl.Program(context, text).build(["-cl-std=CL1.2", "-w"], devices=[device])


class Launcher:
    """A launcher enqueues `groups` work-groups of `items`, to run after the arrays' events.

    The kernel takes each output and input as a pointer and an offset in elements, then the call's
    `scalars`, and then `fixed`. An input that is None is a null pointer, and bytes are a struct.
    """

    def __init__(self, program: Program, groups: int, items: int, fixed: Sequence[Any]) -> None:
        self._program, self._fixed = program, fixed
        self._sizes = (groups * items,), (items,)
        self._kernels: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._lock = threading.Lock()  # A kernel object stores its arguments, so calls take turns.

    def __call__(
        self, queue: Any, outputs: Sequence[Array], inputs: Sequence[Array], *scalars: bytes
    ) -> None:
        context, events, index = outputs[0].context, list[Any](), 0
        kernel, set_buffer, set_bytes, _ = self._kernels.get(context) or self._new_kernel(context)
        with self._lock:
            for array in (*outputs, *inputs):
                if array is None:
                    set_buffer(index, None)
                    set_bytes(index + 1, _NO_OFFSET)
                else:
                    set_buffer(index, array.base_data)
                    offset = array.offset
                    set_bytes(
                        index + 1, _long(offset // array.dtype.itemsize) if offset else _NO_OFFSET
                    )
                    events += array.events
                index += 2
            for scalar in scalars:
                set_bytes(index, scalar)
                index += 1
            done = cl.enqueue_nd_range_kernel(queue, kernel, *self._sizes, None, events)
        # `done` supersedes the events that it waited for. `add_event` would block on a long list.
        with _events_lock:
            for array in outputs:
                kept = [e for e in array.events if e not in events or _guards_memory(e)]
                array.events[:] = kept if done in kept else [*kept, done]

    def _new_kernel(self, context: Any) -> tuple[Any, ...]:
        """Create and cache this context's kernel object, with `fixed` set once and kept alive."""
        kernel = self._program.kernel(context, self)
        fixed = [_argument(value, context) for value in self._fixed]
        for index, value in enumerate(fixed, kernel.num_args - len(fixed)):
            kernel.set_arg(index, value)
        # `set_arg` has to guess an argument's type, which takes 20 µs for each scalar.
        set_bytes = getattr(kernel, "_set_arg_buf", kernel.set_arg)
        return self._kernels.fetch(context, lambda: (kernel, kernel.set_arg, set_bytes, fixed))


def _guards_memory(event: Any) -> bool:
    """Return whether `event` belongs to an unfinished copy.

    Such an event keeps the copy's host array alive, and dropping the event would block.
    """
    return type(event) is not cl.Event and event.command_execution_status > 0


def _argument(value: Any, context: Any) -> Any:
    if isinstance(value, Local):
        return cl.LocalMemory(value.size)
    if isinstance(value, Constant):
        return value.buffer(context)
    return getattr(value, "base_data", value)
