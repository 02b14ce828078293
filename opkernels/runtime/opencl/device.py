"""An OpenCL device. An array stays in its own context, and a call goes on its source's queue."""

import functools
import math
import threading
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from opkernels.runtime.cache import BoundedCache
from opkernels.runtime.device import Array, Device, Shape
from opkernels.runtime.errors import DeviceError
from opkernels.runtime.opencl.program import CONTEXTS_KEPT, Constant, Program
from opkernels.runtime.opencl.traits import Traits
from opkernels.runtime.sources import Source

ARRAY = cl.array.Array
QUEUES_KEPT = 64
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "ulong2"}


class OpenClDevice(Device):
    kind = "opencl"
    constant = Constant

    def __init__(self, index: int, handle: Any) -> None:
        self.name, self.handle = f"opencl:{index}", handle
        self._traits = Traits(bool(handle.type & cl.device_type.CPU), handle.max_compute_units)
        self._programs: dict[Source, Program] = {}
        self._lock = threading.RLock()
        self._context: Any = None  # for arrays that come from the host
        self._own_queues: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._used_queues: dict[Any, None] = {}  # that may still have work

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def description(self) -> str:
        return f"{self.handle.name.strip()}, {self.handle.platform.name.strip()}"

    def queue(self, like: Array = None) -> Any:
        """The queue of `like`; or if it has none, one of ours in its context."""
        if like is not None and like.queue in self._used_queues:
            return like.queue
        with self._lock:
            if like is None:
                self._context = self._context or cl.Context([self.handle])
            if like is None or (queue := like.queue) is None:
                context = self._context if like is None else like.context
                queue = self._own_queues.fetch(
                    context, lambda: cl.CommandQueue(context, self.handle)
                )
            if queue not in self._used_queues and len(self._used_queues) == QUEUES_KEPT:
                oldest = next(iter(self._used_queues))
                oldest.finish()
                del self._used_queues[oldest]
            self._used_queues[queue] = None
            return queue

    def program(self, source: Source) -> Program:
        """Built at once, so that a plan's first call does not compile."""
        if source not in self._programs:
            program = Program(source, self.handle)
            program.build(self.queue().context)
            self._programs[source] = program
        return self._programs[source]

    def holds(self, array: Array) -> bool:
        return (
            type(array) is pyopencl.array.Array
            and array.queue is not None
            and array.queue.device == self.handle
        )

    def reaches(self, array: Array, like: Array) -> bool:
        return bool(array.context == like.context)

    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> Array:
        if (size := math.prod(shape) * dtype.itemsize) > self.handle.max_mem_alloc_size:
            raise MemoryError(
                f"a {dtype} array of shape {shape} needs {size} bytes, and {self.name} allows"
                f" {self.handle.max_mem_alloc_size} in one buffer"
            )
        return pyopencl.array.Array(self.queue(like), shape, dtype)

    def upload(self, host: np.ndarray, like: Array = None) -> Array:
        array = self.empty(host.shape, host.dtype, like)
        if host.size:
            cl.enqueue_copy(array.queue, array.base_data, np.ascontiguousarray(host))
        return array

    def download(self, array: Array) -> np.ndarray:
        host = np.empty(array.shape, array.dtype)
        if host.size:
            array = array if array.flags.c_contiguous else self.dense_copy(array, array)
            queue, buffer = self.queue(array), array.base_data
            cl.enqueue_copy(queue, host, buffer, src_offset=array.offset, wait_for=array.events)
        return host

    def view(self, raw: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> Array:
        return pyopencl.array.Array(
            self.queue(raw), shape, dtype, data=raw.base_data, offset=raw.offset + offset,
            strides=strides, events=raw.events,
        )  # fmt: skip

    def address(self, array: Array) -> tuple[int | None, int]:
        if (buffer := array.base_data) is None:
            return None, 0
        if not isinstance(buffer, cl.MemoryObjectHolder):
            raise TypeError("a PyOpenCL array must be in a buffer, not in shared virtual memory")
        if (parent := buffer.associated_memobject) is None:
            return buffer.int_ptr, array.offset
        return parent.int_ptr, buffer.offset + array.offset

    def copy(self, src: Array, dst: Array) -> None:
        """PyOpenCL copies only contiguous arrays, so this has a kernel of its own."""
        if not src.size:
            return
        # In the widest words that every address is a multiple of.
        size = src.dtype.itemsize
        word = math.gcd(size, 16, src.offset, dst.offset, *src.strides, *dst.strides)
        axes = np.array(
            [*zip(src.shape, src.strides, dst.strides, strict=True), (size // word, word, word)]
        )
        axes[:, 1:] //= word
        items = src.size * size // word
        program = self.program(Source.of("strided_copy.cl", WORD=_WORDS[word], AXES=len(axes)))
        views = [self.view(array, 0, (1,), np.dtype(f"V{word}"), (word,)) for array in (dst, src)]
        layout = np.append(axes, items).astype(np.int64).tobytes()
        program.bind(self.queue(dst), items, views[:1], views[1:], layout)()

    def synchronize(self) -> None:
        for queue in list(self._used_queues):
            queue.finish()


@functools.cache
def devices() -> list[OpenClDevice]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed: {error}") from error
    handles = []
    for platform in platforms:
        try:
            handles += [handle for handle in platform.get_devices() if handle.available]
        except cl.Error:  # a driver whose hardware is absent
            continue
    if not handles:
        raise DeviceError("no OpenCL driver lists a device")
    # A driver that is listed twice gives the same device twice.
    return [OpenClDevice(index, handle) for index, handle in enumerate(dict.fromkeys(handles))]


@functools.cache
def default() -> OpenClDevice:
    """The first GPU, or failing that the first device."""
    return min(devices(), key=lambda device: not device.handle.type & cl.device_type.GPU)


def home(array: Array) -> OpenClDevice:
    handle = array.context.devices[0] if array.queue is None else array.queue.device
    for device in devices():
        if device.handle == handle:
            return device
    raise DeviceError(f"the array is on {handle.name}, which is not among opkernels.devices()")
