"""OpenCL kernels and constants. A plan serves any context, so each is made there on first use."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from opkernels.runtime.cache import BoundedCache
from opkernels.runtime.device import Array
from opkernels.runtime.errors import DeviceError
from opkernels.runtime.integers import round_up
from opkernels.runtime.sources import Source

CONTEXTS_KEPT = 8
_quiet = threading.Lock()  # `catch_warnings` is for one thread at a time


class Constant:
    """Read-only data, such as packed weights."""

    def __init__(self, host: np.ndarray) -> None:
        self._host = host
        self._buffers: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)

    def buffer(self, context: Any) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return self._buffers.fetch(context, lambda: cl.Buffer(context, flags, hostbuf=self._host))


class Program:
    """One build of one kernel. The driver or PyOpenCL caches it on disk by its whole text."""

    def __init__(self, source: Source, device: Any) -> None:
        self._source, self._device = source, device
        self._kernels: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._builds: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._lock = threading.Lock()  # a kernel object holds its arguments

    def build(self, context: Any) -> Any:
        return self._builds.fetch(context, lambda: self._build(context))

    def bind(
        self,
        queue: Any,
        items: int,
        outputs: Sequence[Array],
        inputs: Sequence[Array],
        *rest: Constant | bytes,
    ) -> Callable[[], None]:
        """A launch of at least `items` work-items that waits for its arrays' events.

        The kernel takes each output and input as a pointer and an offset in elements, then `rest`.
        An input that is None is a null pointer.
        """
        context, arrays = queue.context, [a for a in (*outputs, *inputs) if a is not None]
        arguments: list[Any] = []
        for array in (*outputs, *inputs):
            offset = 0 if array is None else int(array.offset) // array.dtype.itemsize
            arguments += [None if array is None else array.base_data, offset]
        arguments += [r.buffer(context) if isinstance(r, Constant) else r for r in rest]
        with self._lock:
            kernel, group = self._kernels.fetch(context, lambda: self._kernel(context, arguments))

        def run() -> None:
            events = [event for array in arrays for event in array.events]
            with self._lock:
                kernel.set_args(*arguments)
                done = cl.enqueue_nd_range_kernel(
                    queue, kernel, (round_up(items, group),), (group,), wait_for=events
                )
            # Views share the list. `add_event` would block once it is long, and `done` follows all.
            for array in outputs:
                array.events[:] = [done]
            queue.flush()

        return run

    def _build(self, context: Any) -> Any:
        program = cl.Program(context, self._source.text())
        try:
            with _quiet, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build(["-cl-std=CL1.2", "-w"], devices=[self._device])
        except cl.Error as error:
            message = f"{self._device.name} could not build {self._source.file}:\n{error}"
            raise DeviceError(message) from error
        return program

    def _kernel(self, context: Any, arguments: list[Any]) -> tuple[Any, int]:
        """The kernel object, and its work-group size: a power of two."""
        kernel = cl.Kernel(self.build(context), self._source.function)
        # Left to guess the types, PyOpenCL takes 20 µs over each scalar.
        kernel.set_scalar_arg_dtypes(list(map(_scalar_type, arguments)))
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        # One size for all problems, as PoCL compiles again for each new one.
        wanted = 8 if self._device.type & cl.device_type.CPU else 64
        return kernel, min(wanted, 1 << limit.bit_length() - 1)


def _scalar_type(argument: Any) -> Any:
    if isinstance(argument, bytes):
        return np.dtype(f"V{len(argument)}")
    return np.int64 if isinstance(argument, int) else None
