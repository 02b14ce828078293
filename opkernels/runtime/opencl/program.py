"""OpenCL kernels and constants. A plan serves any context, so each is made there on first use."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from opkernels.runtime.cache import BoundedCache
from opkernels.runtime.device import Array
from opkernels.runtime.errors import DeviceError
from opkernels.runtime.opencl.arguments import Local
from opkernels.runtime.sources import Source

CONTEXTS_KEPT = 8
_quiet = threading.Lock()  # `catch_warnings` is for one thread at a time


class Constant:
    """Read-only data, such as packed weights."""

    def __init__(self, host: np.ndarray) -> None:
        self._host = np.ascontiguousarray(host)
        self._buffers: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)

    def buffer(self, context: Any) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return self._buffers.fetch(context, lambda: cl.Buffer(context, flags, hostbuf=self._host))


class Program:
    """One build of one kernel. The driver or PyOpenCL caches it on disk by its whole text."""

    def __init__(self, source: Source, device: Any, context: Any) -> None:
        """It is built in `context` at once, so that a plan's first call does not compile."""
        self._source, self._device = source, device
        self._kernels: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._builds: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self.lock = threading.Lock()  # a kernel object holds its arguments
        self.most_items: int = self._new_kernel(context).get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, device
        )

    def kernel(self, context: Any, arguments: list[Any]) -> Any:
        def make() -> Any:
            kernel = self._new_kernel(context)
            # Left to guess the types, PyOpenCL takes 20 µs over each scalar.
            kernel.set_scalar_arg_dtypes(list(map(_scalar_type, arguments)))
            return kernel

        with self.lock:
            return self._kernels.fetch(context, make)

    def _new_kernel(self, context: Any) -> Any:
        built = self._builds.fetch(context, lambda: self._build(context))
        return cl.Kernel(built, self._source.function)

    def _build(self, context: Any) -> Any:
        program = cl.Program(context, self._source.text())
        try:
            with _quiet, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build(["-cl-std=CL1.2", "-w"], devices=[self._device])
        except cl.Error as error:
            message = f"{self._device.name} could not build {self._source.file}:\n{error}"
            raise DeviceError(message) from error
        return program


class Launcher:
    """Launches `groups` work-groups of `items`, after their arrays' events.

    The kernel takes each output and input as a pointer and an offset in elements, then `fixed`, and
    then the call's `scalars`. An input that is None is a null pointer, an int is a long, and bytes
    are a struct.
    """

    def __init__(self, program: Program, groups: int, items: int, fixed: Sequence[Any]) -> None:
        self._program, self._fixed = program, fixed
        self._sizes = (groups * items,), (items,)
        self._ready: BoundedCache[tuple[Any, list[Any]]] = BoundedCache(CONTEXTS_KEPT)

    def __call__(
        self, queue: Any, outputs: Sequence[Array], inputs: Sequence[Array], *scalars: int | bytes
    ) -> None:
        arrays: list[Any] = []
        events: list[Any] = []
        for array in (*outputs, *inputs):
            if array is None:
                arrays += None, 0
            else:
                arrays += array.base_data, int(array.offset) // array.dtype.itemsize
                events += array.events
        context = outputs[0].context
        kernel, fixed = self._ready.get(context) or self._prepare(context, arrays, scalars)
        with self._program.lock:
            kernel.set_args(*arrays, *fixed, *scalars)
            done = cl.enqueue_nd_range_kernel(queue, kernel, *self._sizes, None, events)
        # Views share the list. `add_event` would block once it is long, and `done` follows all.
        for array in outputs:
            array.events[:] = [done]
        queue.flush()

    def _prepare(self, context: Any, arrays: list[Any], scalars: Any) -> tuple[Any, list[Any]]:
        fixed = [_argument(value, context) for value in self._fixed]
        kernel = self._program.kernel(context, [*arrays, *fixed, *scalars])
        return self._ready.fetch(context, lambda: (kernel, fixed))


def _argument(value: Any, context: Any) -> Any:
    if isinstance(value, Local):
        return cl.LocalMemory(value.size)
    return value.buffer(context) if isinstance(value, Constant) else value


def _scalar_type(argument: Any) -> Any:
    if isinstance(argument, bytes):
        return np.dtype(f"V{len(argument)}")
    return np.int64 if isinstance(argument, int) else None
