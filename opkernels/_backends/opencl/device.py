"""This module implements the OpenCL device.

An array stays in its own context, and a call is enqueued on the queue of its source array.
"""

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from opkernels._backends.opencl import requirements
from opkernels._backends.opencl.arguments import CopyAxis
from opkernels._backends.opencl.program import CONTEXTS_KEPT, Constant, Launcher, Program, build
from opkernels._backends.opencl.traits import Traits
from opkernels._core import exits, structs
from opkernels._core.cache import BoundedCache
from opkernels._core.device import WORKSPACE_BYTES_KEPT, Accelerator, FastPath
from opkernels._core.dtypes import as_storage
from opkernels._core.errors import DeviceError, UnsupportedError
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.tensor import Array, Shape, TensorSpec

ARRAY = cl.array.Array
QUEUES_KEPT, WORKSPACES_KEPT, PROGRAMS_KEPT = 64, 4, 512
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "ulong2"}
_TRIAL = "kernel void empty(void) {}"


class _Workspaces(threading.local):
    def __init__(self) -> None:
        self.by_queue: BoundedCache[Array] = BoundedCache(WORKSPACES_KEPT)


class OpenClDevice(Accelerator):
    kind = "opencl"
    can_cancel_launches = False

    def __init__(self, index: int, handle: Any) -> None:
        self.name, self.handle = f"opencl:{index}", handle
        self._traits = Traits(
            is_cpu=handle.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.CPU,
            processors=handle.max_compute_units,
            lanes=handle.native_vector_width_float,
            max_group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            local_bytes=handle.local_mem_size,
            buffer_bytes=handle.max_mem_alloc_size,
            has_float64=self.computes_float64,
        )
        self.is_cpu = self._traits.is_cpu
        self.refusal = requirements.refusal(handle) or (_trial(handle) if self.is_cpu else None)
        self.alignment = 1 if self._traits.is_cpu else 16
        self.shares_host_memory = _shares_host_memory(handle)
        self._workspaces, self._forked = _Workspaces(), False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))
        self._programs: BoundedCache[Program] = BoundedCache(PROGRAMS_KEPT)
        self._lock = threading.RLock()
        self._context: Any = None  # for arrays that come from the host
        self._own_queues: BoundedCache[Any] = BoundedCache(CONTEXTS_KEPT)
        self._used_queues: dict[Any, None] = {}  # an ordered set of queues that may be busy
        exits.finishers.append(self._drain)

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def description(self) -> str:
        return f"{self.handle.name.strip()}, {self.handle.platform.name.strip()}"

    def queue(self, like: Array = None) -> Any:
        """Return the queue of `like`, or if it has none, the library's own queue in its context."""
        self._check_process()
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

    def _drain(self) -> None:
        """Wait for the queued work. The driver's threads would crash if the exit overtook them."""
        if not self._forked:
            with contextlib.suppress(cl.Error):
                markers = []
                for queue in list(self._used_queues):
                    markers.append(cl.enqueue_marker(queue))
                    queue.flush()
                exits.wait_while(lambda: any(m.command_execution_status > 0 for m in markers))

    def _check_process(self) -> None:
        exits.checkpoint()
        if self._forked:  # The driver's threads are gone, so any wait would hang.
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and its driver does not"
                ' survive that; start the process with multiprocessing\'s "spawn" method'
            )

    def launcher(
        self, source: Source, items: int, *fixed: Any, group: int | None = None, exact: bool = False
    ) -> Launcher:
        """Return a launcher for at least `items` work-items, in work-groups of `group`.

        If the build does not allow that size, the groups shrink, or with `exact` this raises.
        """
        program = self._program(source)
        # The default is the same for all problems, because PoCL recompiles for each group size.
        group = group or (8 if self._traits.is_cpu else 64)
        if exact and group > program.max_group_size:
            self._traits = self._traits._replace(unfit=self._traits.unfit | {source})
            raise UnsupportedError(
                f"{source.file} needs work-groups of {group}, and {self.handle.name} has registers"
                f" for {program.max_group_size}"
            )
        group = self.group_size(source, group)
        return Launcher(program, ceil_div(items, group), group, fixed)

    def constant(self, host: np.ndarray) -> Constant:
        return Constant(host)

    def binder(
        self, source: Source, items: int, group: int, arguments: Any
    ) -> Callable[..., Callable[[], None]]:
        """Prepare a launch that passes the struct's pointers as separate kernel parameters.

        A last parameter points to the struct's other fields.
        """
        constants = [p for p in structs.pointers_of(arguments) if p is not structs.PER_CALL]
        block = Constant(np.frombuffer(structs.pack(arguments), np.uint8))
        launch = self.launcher(source, items, *constants, block, group=group)
        return lambda dst, *inputs: functools.partial(launch, self.queue(dst), (dst,), inputs)

    @property
    def computes_float64(self) -> bool:
        return "cl_khr_fp64" in self.handle.extensions

    def group_size(self, source: Source, wanted: int) -> int:
        """Return `wanted` if the build allows it, or else the greatest power of two that fits."""
        most = min(self._program(source).max_group_size, self._traits.max_group_size)
        return wanted if wanted <= most else 1 << most.bit_length() - 1

    def _program(self, source: Source) -> Program:
        return self._programs.fetch(
            source, lambda: Program(source, self.handle, self.queue().context)
        )

    def fast_path(self, launch: Launch, src: TensorSpec, dst: TensorSpec) -> FastPath:
        handle, bind, used = self.handle, launch.bind, self._used_queues
        holder = cl.MemoryObjectHolder
        src_shape, dtype, shape, dst_dtype = src.shape, src.dtype.numpy, dst.shape, dst.dtype.numpy
        alignment = max(self.alignment, dtype.itemsize, dst_dtype.itemsize)
        parent, patterns = cl.mem_info.ASSOCIATED_MEMOBJECT, BoundedCache[Array](CONTEXTS_KEPT)
        last: tuple[Any, Any] | None = None  # weak references to the last valid `x` and `out`

        def plain(array: Array, shape: Shape, dtype: np.dtype) -> bool:
            return (
                type(array) is ARRAY
                and array.shape == shape
                and array.dtype == dtype
                and array.flags.c_contiguous
                and array.offset % alignment == 0
                and isinstance(data := array.base_data, holder)
                and data.get_info(parent) is None
            )

        def new_result(x: Array) -> Array:
            """Allocate the result by `empty_like`, which is far quicker than the constructor."""

            def pattern() -> Array:
                self._check_size(shape, dst_dtype)
                return ARRAY(x.context, shape, dst_dtype, data=cl.Buffer(x.context, 0, 1))

            return pyopencl.array.empty_like(
                patterns.fetch(x.context, pattern), x.queue, x.allocator
            )

        def arrays_qualify(x: Array, out: Array) -> bool:
            return plain(x, src_shape, dtype) and (
                out is None
                or (
                    plain(out, shape, dst_dtype)
                    and out.base_data != x.base_data
                    and out.context == x.context
                )
            )

        def call(x: Array, out: Array, extras: tuple[None, ...]) -> Array:
            nonlocal last
            pair = last
            if out is None or pair is None or pair[0]() is not x or pair[1]() is not out:
                if not arrays_qualify(x, out):
                    return None
                if out is not None:
                    last = weakref.ref(x), weakref.ref(out)
            if (queue := x.queue) not in used and (queue is None or queue.device != handle):
                return None
            out = new_result(x) if out is None else out
            workspace = self.workspace(launch.workspace, x) if launch.workspace else None
            bind(x, out, workspace, *extras)()
            queue.flush()
            return out

        return call

    def stream(self, like: Array) -> Any:
        return self.queue(like)

    def rewriting_constants(self, run: Callable[[], object], like: Array) -> Callable[[], object]:
        """Put barriers around the launches: constants have no events, and queues may reorder."""
        barrier = functools.partial(cl.enqueue_barrier, self.queue(like))
        return in_sequence(barrier, run, barrier)

    def submit(self, like: Array) -> None:
        self.queue(like).flush()

    def workspace(self, size: int, like: Array) -> Array:
        """Return a workspace, cached per thread and queue because GPU drivers allocate slowly."""
        kept, queue = self._workspaces.by_queue, self.queue(like)
        if (array := kept.get(queue)) is not None and array.size >= size:
            return array
        if size > WORKSPACE_BYTES_KEPT:
            return self._array(queue, (size,), np.dtype(np.uint8), None)
        kept.pop(queue, None)
        return kept.fetch(queue, lambda: self._array(queue, (size,), np.dtype(np.uint8), None))

    def same_context(self, array: Array, like: Array) -> bool:
        return bool(array.context == like.context)

    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> Array:
        return self._array(self.queue(like), shape, dtype, None)

    def result(self, shape: Shape, dtype: np.dtype, like: Array) -> Array:
        """Allocate a result with the allocator of `like`.

        Temporaries avoid that allocator, because a pool would reuse one that is still in use.
        """
        return self._array(self.queue(like), shape, dtype, like.allocator)

    def _array(self, queue: Any, shape: Shape, dtype: np.dtype, allocator: Any) -> Array:
        self._check_size(shape, dtype)
        return ARRAY(queue, shape, dtype, allocator=allocator)

    def _check_size(self, shape: Shape, dtype: np.dtype) -> None:
        if (size := math.prod(shape) * dtype.itemsize) > self._traits.buffer_bytes:
            raise MemoryError(
                f"a {dtype} array of shape {shape} needs {size} bytes, and {self.name} allows"
                f" {self._traits.buffer_bytes} in one buffer"
            )

    def share(self, host: np.ndarray, written: bool) -> Array:
        usable = host.flags.c_contiguous and host.flags.aligned and host.size
        if not usable or host.ctypes.data % self.alignment:
            return self.empty(host.shape, host.dtype) if written else self.upload(host)
        self._check_size(host.shape, host.dtype)
        queue, flags = self.queue(), cl.mem_flags
        access = flags.READ_WRITE if written else flags.READ_ONLY
        data = cl.Buffer(self._context, access | flags.USE_HOST_PTR, hostbuf=as_storage(host))
        return ARRAY(queue, host.shape, host.dtype, data=data)

    def end_sharing(self, arrays: Sequence[Array], hosts: Sequence[np.ndarray]) -> None:
        queue = self.queue()
        try:
            for array, host in zip(arrays, hosts, strict=True):
                if getattr(array.base_data, "hostbuf", None) is None:
                    np.copyto(host, self.download(array))
                    continue
                # Only a mapping is sure to bring the host's memory up to date.
                mapped, _ = cl.enqueue_map_buffer(
                    queue, array.base_data, cl.map_flags.READ, 0, (host.nbytes,), np.uint8,
                    is_blocking=False,
                )  # fmt: skip
                mapped.base.release(queue)
        finally:
            queue.finish()

    def upload(self, host: np.ndarray, like: Array = None) -> Array:
        array = self.empty(host.shape, host.dtype, like)
        self.write(host, array)
        return array

    def write(self, host: np.ndarray, array: Array) -> None:
        if host.size:
            cl.enqueue_copy(
                array.queue, array.base_data, as_storage(np.ascontiguousarray(host)),
                dst_offset=array.offset, wait_for=array.events,
            )  # fmt: skip

    def download(self, array: Array) -> np.ndarray:
        host = np.empty(array.shape, array.dtype)
        if host.size:
            array = array if array.flags.c_contiguous else self.dense_copy(array, array)
            queue, buffer = self.queue(array), array.base_data
            cl.enqueue_copy(
                queue, as_storage(host), buffer, src_offset=array.offset, wait_for=array.events
            )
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
        """Copy with a strided kernel, because PyOpenCL copies only contiguous arrays."""
        if not src.size:
            return
        # Copy in the widest words that divide the element size, the offsets and the strides.
        size = src.dtype.itemsize
        word = math.gcd(size, 16, src.offset, dst.offset, *src.strides, *dst.strides)
        strides = zip(src.shape, src.strides, dst.strides, strict=True)
        axes = [
            *(CopyAxis(n, a // word, b // word) for n, a, b in strides),
            CopyAxis(size // word, 1, 1),
        ]
        items = src.size * size // word
        source = Source.of("common/strided_copy.cl", WORD=_WORDS[word], AXES=len(axes))
        views = [self.view(array, 0, (1,), np.dtype(f"V{word}"), (word,)) for array in (dst, src)]
        layout = b"".join(map(structs.pack, axes))
        self.launcher(source, items, np.int64(items).tobytes(), layout)(
            self.queue(dst), views[:1], views[1:]
        )
        self.submit(dst)

    def synchronize(self) -> None:
        self._check_process()
        for queue in list(self._used_queues):
            queue.finish()


def _trial(handle: Any) -> str | None:
    """Build an empty kernel, and return why that failed and what to install, or None.

    A CPU's driver lists any processor, even one that is newer than its compiler. A GPU's lists
    only the cards that it knows, and a context there would cost time and memory.
    """
    try:
        build(_TRIAL, handle, cl.Context([handle]))
    except cl.Error as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), error)
        return (
            f"its driver cannot build an empty kernel ({cause}), and may be older than this"
            " processor; install the system's PoCL, such as Debian's pocl-opencl-icd"
        )
    return None


def _shares_host_memory(handle: Any) -> bool:
    try:
        return bool(handle.host_unified_memory)
    except cl.Error:  # The query is deprecated.
        return bool(handle.type & cl.device_type.CPU)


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
        except cl.Error:  # This driver's hardware is absent.
            continue
    if not handles:
        raise DeviceError("no OpenCL driver lists a device")
    # A driver that is listed twice gives the same device twice.
    return [OpenClDevice(index, handle) for index, handle in enumerate(dict.fromkeys(handles))]


@functools.cache
def default() -> OpenClDevice:
    """Return the first GPU that works, or failing that the first device that does."""
    return min(devices(), key=lambda d: (bool(d.refusal), not d.handle.type & cl.device_type.GPU))


def home(array: Array) -> OpenClDevice:
    handle = array.context.devices[0] if array.queue is None else array.queue.device
    for device in devices():
        if device.handle == handle:
            return device.checked()
    raise DeviceError(f"the array is on {handle.name}, which is not among opkernels.devices()")
