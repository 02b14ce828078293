"""This module defines the interface that every device implements."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from opkernels._core.errors import DeviceError
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.tensor import Array, Shape, TensorSpec

# A fast path takes `src`, `out` and a None for each optional input. It returns the result, or None
# to decline the call.
FastPath: TypeAlias = Callable[[Array, Array, tuple[None, ...]], Array]
WORKSPACE_BYTES_KEPT = 256 << 20  # A device keeps no larger workspace between calls.
_NOTHING_TO_SELECT = contextlib.nullcontext()


def no_fast_path(src: Array, out: Array, extras: tuple[None, ...]) -> None:
    """Decline every call."""


class Turn(NamedTuple):
    """A launch runs on one of several streams, after the launches of other streams in `waits`."""

    stream: int
    waits: tuple[int, ...]  # indices of earlier launches


class Device(ABC):
    """A device holds arrays and runs kernels.

    In these methods, `like` is any array of the current call. OpenCL takes its context and queue.
    """

    kind: str  # "cpu", "opencl", "cuda" or "reference"
    name: str  # as users write it, such as "cuda:0"
    alignment = 1  # Kernels expect an operand that is not pitched to be aligned to so many bytes.
    is_cpu = True  # whether its kernels run on the host's cores
    streams = 1  # how many branches of a network `side_by_side` can overlap
    can_cancel_launches = True  # If not, a caller who expects Ctrl-C should queue few at a time.
    shares_host_memory = False  # If so, the device implements `share` and `end_sharing`.
    refusal: str | None = None  # why no kernel can run on it, and what to install

    def checked(self) -> Self:
        """Return this device, or raise an error if it cannot work."""
        if self.refusal:
            raise DeviceError(f"{self.name} ({self.description}) cannot be used: {self.refusal}")
        return self

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    def model(self) -> str:
        """Return a name that identifies the hardware model and is the same in every run."""
        return self.description

    @property
    @abstractmethod
    def traits(self) -> Any:
        """Return a NamedTuple of the properties that a kernel's refusal and cost may depend on."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> Array: ...

    @abstractmethod
    def upload(self, host: np.ndarray, like: Array = None) -> Array: ...

    @abstractmethod
    def write(self, host: np.ndarray, array: Array) -> None:
        """Upload into a contiguous array."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray: ...

    def read(self, array: Array, host: np.ndarray) -> None:
        """Download into an array of the same shape and dtype."""
        np.copyto(host, self.download(array))

    @abstractmethod
    def copy(self, src: Array, dst: Array) -> None:
        """Copy between arrays of one shape and dtype, whatever their strides."""

    @abstractmethod
    def view(self, raw: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> Array:
        """Return a view of the memory of `raw`, from `offset` bytes past its first element."""

    @abstractmethod
    def address(self, array: Array) -> tuple[Hashable, int]:
        """Return the address space of `array`, and the address of its first element."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def seconds(self, call: Callable[[], object], times: int) -> float:
        """Return the mean time of `call` with warm caches. The call count `times` is a hint."""
        call()
        self.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            call()
        self.synchronize()
        return (time.perf_counter() - start) / times

    def compiling_together(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which to prepare many kernels, whose builds may wait for its end."""
        return contextlib.nullcontext()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that makes this device current for allocations and launches."""
        return _NOTHING_TO_SELECT

    def fast_path(self, launch: Launch, src: TensorSpec, dst: TensorSpec) -> FastPath:
        """Return a function that runs a call on contiguous arrays of this device at once.

        The function returns None for any other call, which then takes the general path.
        """
        return no_fast_path

    def stream(self, like: Array) -> Hashable:
        """Identify the stream or queue that a call's launches go to. They run there in order."""
        return None

    def new_stream(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """Return a function whose context makes a new stream current, if `streams` is above 1."""
        return contextlib.nullcontext

    def fence(self) -> Callable[[], None]:
        """Return a function that makes its caller's stream wait for this one's work so far."""
        return self.synchronize

    def is_capturing(self) -> bool:
        """Return whether this thread's launches go into PyTorch's CUDA graph.

        A cache must then keep what they point to, since the graph may be replayed at any time.
        """
        return False

    def can_wait(self) -> bool:
        """Return whether the host can wait for results. It cannot during any stream capture."""
        return True

    @abstractmethod
    def constant(self, host: np.ndarray) -> Any:
        """Upload read-only data, such as packed weights, for use on any stream."""

    def rewriting_constants(self, run: Callable[[], object], like: Array) -> Callable[[], object]:
        """Guard launches that write what the following kernels take as constants."""
        return run

    def upload_constant(self, host: np.ndarray, like: Array) -> Array:
        """Upload an array that the caller keeps and never changes. This works during a capture."""
        return self.upload(host, like)

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        """Record `run`, which only launches kernels, and return a function that replays it.

        A device overrides this if it can replay with less host overhead, as with a CUDA graph."""
        return run

    def side_by_side(
        self, launches: Sequence[Callable[[], object]], turns: Sequence[Turn]
    ) -> Callable[[], object]:
        """Return a function for `record`, which runs the launches in order or as `turns` allow."""
        return in_sequence(*launches)

    def part(
        self, raw: Array, offset: int, spec: TensorSpec, pixel_stride: int | None = None
    ) -> Array:
        """Return a view of the tensor that starts `offset` bytes into `raw`."""
        return self.view(raw, offset, spec.shape, spec.dtype.numpy, spec.strides(pixel_stride))

    def share(self, host: np.ndarray, written: bool) -> Array:
        """Return a zero-copy device view of `host` if possible, or else a staging array."""
        raise NotImplementedError

    def end_sharing(self, arrays: Sequence[Array], hosts: Sequence[np.ndarray]) -> None:
        """Wait until no shared array is in use, and `hosts` hold what was written to `arrays`."""
        raise NotImplementedError

    def submit(self, like: Array) -> None:  # noqa: B027
        """Flush the launches made so far, if the driver would otherwise hold them back."""

    def same_context(self, array: Array, like: Array) -> bool:
        """Return whether one launch can take both of these arrays of this device.

        In OpenCL, they must belong to the same context."""
        return True

    def result(self, shape: Shape, dtype: np.dtype, like: Array) -> Array:
        """Allocate an uninitialised array that will be returned to the user."""
        return self.empty(shape, dtype, like)

    def workspace(self, size: int, like: Array) -> Array:
        """Return at least `size` bytes that the next launch from this thread may overwrite."""
        return self.empty((size,), np.dtype(np.uint8), like)

    def dense_copy(self, array: Array, like: Array) -> Array:
        result = self.empty(array.shape, array.dtype, like)
        self.copy(array, result)
        return result

    @property
    def computes_float64(self) -> bool:
        """Return whether this is an accelerator whose kernels can use float64."""
        return False

    def can_use_directly(self, array: Array, operand: TensorSpec) -> bool:
        """Return whether the alignment and strides of `array` let a kernel use it directly."""
        size = operand.dtype.itemsize
        if self.address(array)[1] % (size if operand.pitched else max(size, self.alignment)):
            return False
        if array.flags.c_contiguous:
            return True
        dense = size
        for axis in reversed(range(array.ndim)):
            step, length = array.strides[axis], array.shape[axis]
            if length > 1 and (step % size if axis < operand.pitched else step != dense):
                return False
            dense *= length
        return True

    def overlap(self, a: Array, b: Array) -> bool:
        (a_space, a_start), (b_space, b_start) = self.address(a), self.address(b)
        if a_space != b_space:
            return False
        if a.flags.c_contiguous and b.flags.c_contiguous:
            return max(a_start, b_start) < min(a_start + a.nbytes, b_start + b.nbytes)
        return np.shares_memory(_address_only_view(a, a_start), _address_only_view(b, b_start))


class Accelerator(Device):
    """An accelerator compiles kernels from a `Source`, and keeps its own copies of constants."""

    @abstractmethod
    def group_size(self, source: Source, wanted: int) -> int:
        """Return `wanted`, or the largest block or work-group below it that a build allows."""

    @abstractmethod
    def binder(
        self, source: Source, items: int, group: int, arguments: Any
    ) -> Callable[..., Callable[[], None]]:
        """Prepare a launch of `items` threads in groups of up to `group`.

        `arguments` is the kernel's struct. The returned function takes an array or None for each
        PER_CALL pointer, the result first, and returns a function that launches the kernel.
        """


def _address_only_view(array: Array, address: int) -> np.ndarray:
    """Return a NumPy array with the same shape and strides, for overlap tests. Never read it."""
    interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    data = (address + (1 << 40), True)  # The offset avoids 0, which NumPy takes for "no data".
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": data}))
