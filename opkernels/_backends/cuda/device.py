"""This module implements the CUDA device. Launches are asynchronous, on CuPy's current stream."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any

import cupy
import numpy as np

from opkernels._backends.cuda import compiler, driver, pinned, requirements
from opkernels._backends.cuda.arguments import address, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core import exits
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Accelerator, FastPath, Turn
from opkernels._core.dtypes import as_storage
from opkernels._core.errors import DeviceError
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.tensor import Array, Shape, TensorSpec

ARRAY = cupy.ndarray
STREAMS_KEPT = 64


class _Capture(threading.local):
    active = False


_capture = _Capture()


class CudaDevice(Accelerator):
    kind, is_cpu = "cuda", False
    alignment = 16  # in bytes, as TMA and vector loads require
    streams = 8

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self._properties = properties = cupy.cuda.runtime.getDeviceProperties(index)
        self._traits = Traits(
            capability=10 * properties["major"] + properties["minor"],
            processors=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"],
        )
        self.refusal = requirements.refusal(
            self._traits.capability,
            compiler.version(),
            compiler.capabilities(),
            cupy.cuda.runtime.driverGetVersion(),
        )
        self._functions: dict[Source, c_void_p] = {}
        self._streams: BoundedCache[Any] = BoundedCache(STREAMS_KEPT)
        # This maps an event to its stream's handle and the arrays to keep until it completes.
        self._held: dict[Any, tuple[int, list[object]]] = {}

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def description(self) -> str:
        name, memory = self._properties["name"].decode(), self._properties["totalGlobalMem"] / 2**30
        return f"{name}, {self.traits.architecture}, {memory:.0f} GiB"

    @functools.cached_property
    def _context(self) -> c_void_p:
        return driver.primary_context(self.index)

    # The runtime under CuPy follows the driver's current context, which a new thread lacks.
    def selected(self) -> "CudaDevice":
        return self

    def __enter__(self) -> None:
        driver.push(self._context)

    def __exit__(self, *error: object) -> None:
        driver.pop()

    def on_stream(self, handle: int) -> contextlib.AbstractContextManager[object]:
        """Make another library's stream the current one, unless it already is."""
        if cupy.cuda.get_current_stream(self.index).ptr == handle:
            return contextlib.nullcontext()
        return self._switched(handle)

    def run_on_stream(self, handle: int, run: Callable[..., Any], *arguments: Any) -> Any:
        """Call `run` with this device and that stream current. Mostly they already are."""
        if cupy.cuda.runtime.getDevice() == self.index:
            try:
                if cupy.cuda.get_current_stream(self.index).ptr == handle:
                    return run(*arguments)
            except DeviceError:  # A new thread has no context, and checking first is slow.
                pass
        with self, self.on_stream(handle):
            return run(*arguments)

    @contextlib.contextmanager
    def _switched(self, handle: int) -> Iterator[None]:
        with self:
            wrap, previous = cupy.cuda.Stream.from_external, cupy.cuda.get_current_stream()
            self._streams.fetch(handle, lambda: wrap(_ForeignStream(handle))).use()
            try:
                yield
            finally:
                previous.use()

    @contextlib.contextmanager
    def capturing(self, handle: int, allocate: Callable[[int], Any]) -> Iterator[None]:
        """Launch on a stream that PyTorch is capturing, with temporaries from the graph's own pool.

        `allocate` returns a tensor of so many bytes. CuPy's pool would give the memory to others
        while the graph still points to it.
        """

        def malloc(size: int) -> Any:
            tensor = allocate(size)
            memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, self.index)
            return cupy.cuda.MemoryPointer(memory, 0)

        with self.on_stream(handle), driver.relaxed_capture(), cupy.cuda.using_allocator(malloc):
            outer, _capture.active = _capture.active, True
            try:
                yield
            finally:
                _capture.active = outer

    def new_stream(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return functools.partial(_current, cupy.cuda.Stream(non_blocking=True))

    def fence(self) -> Callable[[], None]:
        (done := cupy.cuda.Event(disable_timing=True)).record()
        return lambda: cupy.cuda.get_current_stream().wait_event(done)

    def is_capturing(self) -> bool:
        return _capture.active

    def can_wait(self) -> bool:
        with self:
            return not _is_captured(cupy.cuda.get_current_stream())

    def upload_constant(self, host: np.ndarray, like: Array) -> Array:
        return self.constant(host) if _capture.active else self.upload(host)

    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> Array:
        return cupy.ndarray(shape, dtype)

    def borrow(
        self, owner: object, address: int, shape: Shape, dtype: np.dtype, strides: Shape
    ) -> Array:
        """Return a view of memory that `owner` keeps alive."""
        size = dtype.itemsize + sum(map(operator.mul, shape, strides)) - sum(strides)
        memory = cupy.cuda.UnownedMemory(address, size if all(shape) else 0, owner, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def from_dlpack(self, array: object) -> Array:
        """Import an array by DLPack, making the current stream wait for pending writes to it."""
        with self:
            return cupy.from_dlpack(array)

    def keep_alive(self, arrays: list[object]) -> None:
        """Keep `arrays` alive until the current stream has finished the work queued so far."""
        with self:
            stream, done = cupy.cuda.get_current_stream(), cupy.cuda.Event(disable_timing=True)
            if _is_captured(stream):
                return
            done.record(stream)
            self._held[done], busy = (stream.ptr, arrays), set()
            for event, (handle, _) in self._held.copy().items():
                if handle not in busy and event.done:
                    self._held.pop(event, None)
                else:
                    busy.add(handle)

    def upload(self, host: np.ndarray, like: Array = None) -> Array:
        if not pinned.is_worthwhile(host := np.asarray(host, order="C")):
            return cupy.asarray(host, blocking=True)
        self._ring.write(host, array := cupy.ndarray(host.shape, host.dtype))
        cupy.cuda.get_current_stream().synchronize()
        return array

    def constant(self, host: np.ndarray) -> Array:
        """Upload read-only data, such as weights, that any stream may read once this returns.

        The memory is not from CuPy's pool, which would reuse it while another stream still reads.
        """
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(host.nbytes), 0)
        array = cupy.ndarray(host.shape, host.dtype, memory)
        stream = cupy.cuda.Stream(non_blocking=True)
        array.set(np.asarray(host, order="C"), stream)
        stream.synchronize()
        return array

    def write(self, host: np.ndarray, array: Array) -> None:
        host, stream = np.asarray(host, order="C"), cupy.cuda.get_current_stream()
        is_like = (host.shape, host.dtype) == (array.shape, array.dtype) and array._c_contiguous
        if is_like and pinned.is_worthwhile(host):
            return self._ring.write(host, array)
        array.set(host, stream)
        stream.synchronize()  # Otherwise the caller could change pinned memory before it is read.

    def download(self, array: Array) -> np.ndarray:
        if array.nbytes < pinned.MIN_BYTES or not array._c_contiguous:
            return array.get()
        self.read(array, host := np.empty(array.shape, array.dtype))
        return host

    def read(self, array: Array, host: np.ndarray) -> None:
        if array.size and array._c_contiguous and host.flags.c_contiguous:
            self._ring.read(array, host)
        else:
            np.copyto(host, array.get())

    @functools.cached_property
    def _ring(self) -> pinned.Ring:
        return pinned.Ring()

    def view(self, raw: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> Array:
        return cupy.ndarray(shape, dtype, raw.data + offset, strides)

    def address(self, array: Array) -> tuple[None, int]:
        return None, array.data.ptr

    def fast_path(self, launch: Launch, src: TensorSpec, dst: TensorSpec) -> FastPath:
        index, ndarray, current = self.index, cupy.ndarray, cupy.cuda.runtime.getDevice
        bind, scratch, byte = launch.bind, (launch.workspace,), np.dtype(np.uint8)
        src_bytes, dst_bytes = src.nbytes, dst.nbytes

        def plain(array: Array, operand: TensorSpec) -> bool:
            return (
                type(array) is ndarray
                and array.shape == operand.shape
                and array.dtype == operand.dtype.numpy
                and array._c_contiguous
                and array.data.device_id == index
                and array.data.ptr % self.alignment == 0
            )

        def run(x: Array, out: Array, extras: tuple[None, ...]) -> Array:
            out = ndarray(dst.shape, dst.dtype.numpy) if out is None else out
            workspace = ndarray(scratch, byte) if launch.workspace else None
            bind(x, out, workspace, *extras)()
            return out

        def call(x: Array, out: Array, extras: tuple[None, ...]) -> Array:
            if not plain(x, src) or not (out is None or plain(out, dst)):
                return None
            if out is not None and -dst_bytes < out.data.ptr - x.data.ptr < src_bytes:
                return None
            if current() == index:
                try:
                    return run(x, out, extras)
                except DeviceError:  # A new thread has no context, and checking first is slow.
                    pass
            with self:
                return run(x, out, extras)

        return call

    def copy(self, src: Array, dst: Array) -> None:
        cupy.copyto(as_storage(dst), as_storage(src))

    def synchronize(self) -> None:
        held = list(self._held)
        with self:
            cupy.cuda.runtime.deviceSynchronize()
        for event in held:
            self._held.pop(event, None)

    def stream(self, like: Array) -> Hashable:
        """Identify the current stream. Per-thread default streams share a handle, so add the id."""
        handle = cupy.cuda.get_current_stream().ptr
        return (handle, threading.get_ident()) if handle == cupy.cuda.Stream.ptds.ptr else handle

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        """Return a function that replays the launches of `run` as one CUDA graph.

        While the caller is capturing a graph, the launches join that graph instead.
        """
        graph = None

        def replay() -> None:
            nonlocal graph
            current = cupy.cuda.get_current_stream()
            if _is_captured(current):
                run()
                return
            if graph is None:
                with _current(cupy.cuda.Stream(non_blocking=True)) as stream:
                    graph = _captured(run, stream)
            graph.launch(current)

        return replay

    def side_by_side(
        self, launches: Sequence[Callable[[], object]], turns: Sequence[Turn]
    ) -> Callable[[], object]:
        """Fork from the current stream and join it again, so that a graph gets the branches."""
        tails = {turn.stream: i for i, turn in enumerate(turns) if turn.stream}
        if not tails:
            return in_sequence(*launches)
        awaited = {*tails.values(), *(i for turn in turns for i in turn.waits)}
        sides = {number: cupy.cuda.Stream(non_blocking=True) for number in tails}
        fork = cupy.cuda.Event(disable_timing=True)
        ends = {i: cupy.cuda.Event(disable_timing=True) for i in awaited}

        def run() -> None:
            main, unforked = cupy.cuda.get_current_stream(), set(sides)
            fork.record(main)
            try:
                for i, (launch, (number, waits)) in enumerate(zip(launches, turns, strict=True)):
                    stream = sides.get(number, main)
                    if number in unforked and not waits:
                        stream.wait_event(fork)
                    unforked.discard(number)
                    for earlier in waits:
                        stream.wait_event(ends[earlier])
                    stream.use()
                    launch()
                    if i in ends:
                        ends[i].record(stream)
            finally:
                main.use()
            for i in tails.values():
                main.wait_event(ends[i])

        return run

    def seconds(self, call: Callable[[], object], times: int) -> float:
        """Time `call` in a CUDA graph, since launch overhead exceeds the time of many kernels."""
        self.synchronize()
        # A private memory pool keeps alive the workspace that the graph points to.
        pool, times = cupy.cuda.MemoryPool(), min(times, 50)
        with (
            self,
            _current(cupy.cuda.Stream(non_blocking=True)) as stream,
            cupy.cuda.using_allocator(pool.malloc),
        ):
            call()
            graph = _captured(in_sequence(*[call] * times), stream)
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            graph.launch()
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            return cupy.cuda.get_elapsed_time(start, end) / 1e3 / times

    def launcher(
        self,
        source: Source,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        dependent: bool = False,
        cluster: int = 1,
    ) -> Callable[[bytes], None]:
        """Return a function that launches the kernel of `source`, given its argument struct.

        `dependent` asks for programmatic dependent launch where the GPU has it. The kernel must
        then follow the rules in kernels_cuda/ptx/dependent.cuh.
        """
        if source not in self._functions:
            exits.checkpoint()
            cubin = compiler.cubin(source, self.traits.architecture)
            most = self.traits.shared_bytes if shared_bytes else 0
            self._functions[source] = driver.load(cubin, source.function, most)
        return driver.launcher(
            self._functions[source], blocks, threads, shared_bytes,
            dependent and self.traits.capability >= 90, cluster, cupy.cuda.get_current_stream,
        )  # fmt: skip

    @property
    def computes_float64(self) -> bool:
        return True

    def group_size(self, source: Source, wanted: int) -> int:
        return wanted

    def binder(
        self, source: Source, items: int, group: int, arguments: Any
    ) -> Callable[..., Callable[[], None]]:
        launch = self.launcher(source, ceil_div(items, group), group, dependent=True)
        pack = packer(arguments)

        def bind(*arrays: Array, kept: object = arguments) -> Callable[[], None]:
            return functools.partial(launch, pack(*map(address, arrays)))

        return bind


@contextlib.contextmanager
def _current(stream: Any) -> Iterator[Any]:
    """Make `stream` current, and afterwards restore the previous stream.

    `with stream` alone would not restore a stream that the caller chose with `use`.
    """
    previous = cupy.cuda.get_current_stream()
    try:
        with stream:
            yield stream
    finally:
        previous.use()


def _is_captured(stream: Any) -> bool:
    """Return whether any library is capturing `stream`. Stream 0 cannot be captured."""
    return bool(stream.ptr and stream.is_capturing())


def _captured(run: Callable[[], object], stream: Any) -> Any:
    stream.begin_capture()
    try:
        run()
    finally:
        graph = stream.end_capture()
    return graph


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@functools.cache
def devices() -> list[CudaDevice]:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
        compiler.version()
    except RuntimeError as error:
        raise DeviceError(str(error)) from error
    if not count:
        raise DeviceError("the driver lists no GPU")
    return [CudaDevice(index) for index in range(count)]


def default() -> CudaDevice:
    """Return CuPy's current device."""
    return devices()[cupy.cuda.runtime.getDevice()]


def home(array: Any) -> CudaDevice:
    return devices()[array.data.device_id].checked()
