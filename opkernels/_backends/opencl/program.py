"""OpenCL kernels and constants. A plan serves any context, so each is made there on first use."""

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
_recording = threading.Lock()  # views, which threads may write at once, share a list of events
_quiet = threading.Lock()  # `catch_warnings` is for one thread at a time


class Constant:
    """Read-only data, such as packed weights."""

    def __init__(self, host: np.ndarray) -> None:
        self._host = as_storage(np.ascontiguousarray(host))
        self._buffers: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)

    def buffer(self, context: Any) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return self._buffers.fetch(context, lambda: cl.Buffer(context, flags, hostbuf=self._host))


class Program:
    """One build of one kernel. The driver or PyOpenCL caches it on disk by its whole text."""

    def __init__(self, source: Source, device: Any, context: Any) -> None:
        """It is built in `context` at once, and in any other when first launched there."""
        self._source, self._device = source, device
        self._builds: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._lock = threading.Lock()
        self.most_items: int = self.kernel(context, self).get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, device
        )

    def kernel(self, context: Any, owner: object) -> Any:
        """A kernel object for `owner` alone, and for another once it is gone.

        PyOpenCL leaves some source text behind for each that it makes, for good.
        """
        with self._lock:
            built, idle = self._builds.fetch(context, lambda: (self._build(context), []))
            kernel = idle.pop() if idle else cl.Kernel(built, self._source.function)
        weakref.finalize(owner, idle.append, kernel).atexit = False
        return kernel

    def _build(self, context: Any) -> Any:
        program = cl.Program(context, self._source.text())
        try:
            quiet = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
            with _quiet, quiet, progress.compiling(self._source.function):
                program.build(["-cl-std=CL1.2", "-w"], devices=[self._device])
        except cl.Error as error:
            message = f"{self._device.name} could not build {self._source.file}:\n{error}"
            raise DeviceError(message) from error
        return program


class Launcher:
    """Launches `groups` work-groups of `items`, after their arrays' events.

    The kernel takes each output and input as a pointer and an offset in elements, then the call's
    `scalars`, and then `fixed`. An input that is None is a null pointer, and bytes are a struct.
    """

    def __init__(self, program: Program, groups: int, items: int, fixed: Sequence[Any]) -> None:
        self._program, self._fixed = program, fixed
        self._sizes = (groups * items,), (items,)
        self._kernels: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._lock = threading.Lock()  # a kernel object holds its arguments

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
        # `done` follows all that it waited for. `add_event` would block once the list is long.
        with _recording:
            for array in outputs:
                kept = [e for e in array.events if e not in events or _guards_memory(e)]
                array.events[:] = kept if done in kept else [*kept, done]

    def _new_kernel(self, context: Any) -> tuple[Any, ...]:
        """With `fixed` set once and for all, and kept alive."""
        kernel = self._program.kernel(context, self)
        fixed = [_argument(value, context) for value in self._fixed]
        for index, value in enumerate(fixed, kernel.num_args - len(fixed)):
            kernel.set_arg(index, value)
        # Left to guess its type, PyOpenCL takes 20 µs over each scalar.
        set_bytes = getattr(kernel, "_set_arg_buf", kernel.set_arg)
        return self._kernels.fetch(context, lambda: (kernel, kernel.set_arg, set_bytes, fixed))


def _guards_memory(event: Any) -> bool:
    """The event of an unfinished copy keeps its host array alive, and blocks when it is dropped."""
    return type(event) is not cl.Event and event.command_execution_status > 0


def _argument(value: Any, context: Any) -> Any:
    if isinstance(value, Local):
        return cl.LocalMemory(value.size)
    if isinstance(value, Constant):
        return value.buffer(context)
    return getattr(value, "base_data", value)
