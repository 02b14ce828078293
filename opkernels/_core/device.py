"""What every device offers: a description, and arrays in its own memory."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array, Shape, TensorSpec

# It takes `src`, `out` and the absent extras, and gives the result or None.
FastPath: TypeAlias = Callable[[Array, Array, tuple[None, ...]], Array]
_NOTHING_TO_SELECT = contextlib.nullcontext()


def no_fast_path(src: Array, out: Array, extras: tuple[None, ...]) -> None:
    """Decline every call."""


class Device(ABC):
    """A place that holds arrays and runs kernels.

    `like` is an array of the call at hand. OpenCL takes the context and the queue from it.
    """

    kind: str  # "cpu", "opencl", "cuda" or "reference"
    name: str  # as users write it, such as "cuda:0"
    alignment = 1  # in bytes, that kernels expect of an operand with no pitch
    is_cpu = True  # whether its kernels run on the host's cores
    can_cancel_launches = True  # If not, a caller who expects Ctrl-C should queue few at a time.
    shares_host_memory = False  # if so, it can `share`

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    def model(self) -> str:
        """What tells this hardware from other kinds, and stays the same from run to run."""
        return self.description

    @property
    @abstractmethod
    def traits(self) -> Any:
        """A NamedTuple of all that a kernel's refusal and cost may depend on."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype, like: Array = None) -> Array: ...

    @abstractmethod
    def upload(self, host: np.ndarray, like: Array = None) -> Array: ...

    @abstractmethod
    def write(self, host: np.ndarray, array: Array) -> None:
        """Upload into a contiguous array."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def copy(self, src: Array, dst: Array) -> None:
        """Copy between arrays of one shape and dtype, whatever their strides."""

    @abstractmethod
    def view(self, raw: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape) -> Array:
        """An array over the memory of `raw`, from `offset` bytes past its first element."""

    @abstractmethod
    def address(self, array: Array) -> tuple[Hashable, int]:
        """The address space that `array` lies in, and where its first element is."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def seconds(self, call: Callable[[], object], times: int) -> float:
        """That `call` takes on average, with warm caches. It may run more than `times` times."""
        call()
        self.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            call()
        self.synchronize()
        return (time.perf_counter() - start) / times

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """The context in which this device's arrays are made and its kernels launched."""
        return _NOTHING_TO_SELECT

    def fast_path(self, launch: Launch, src: TensorSpec, dst: TensorSpec) -> FastPath:
        """Return a function that runs a call on contiguous arrays of this device at once.

        It gives None for any other call, which then takes the general path.
        """
        return no_fast_path

    def stream(self, like: Array) -> Hashable:
        """Identify the stream or queue that a call's launches go to. They run there in order."""
        return None

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        """`run`, which only launches, in the form that costs the host least."""
        return run

    def part(
        self, raw: Array, offset: int, spec: TensorSpec, pixel_stride: int | None = None
    ) -> Array:
        """Return a view of the tensor that starts `offset` bytes into `raw`."""
        return self.view(raw, offset, spec.shape, spec.dtype.numpy, spec.strides(pixel_stride))

    def share(self, host: np.ndarray, written: bool) -> Array:
        """An array over the memory of `host` if that can be, or else one that stands in for it."""
        raise NotImplementedError

    def end_sharing(self, arrays: Sequence[Array], hosts: Sequence[np.ndarray]) -> None:
        """Wait until no shared array is in use, and `hosts` hold what was written to `arrays`."""
        raise NotImplementedError

    def submit(self, like: Array) -> None:  # noqa: B027
        """Have the launches so far start, where a driver would hold them back."""

    def reaches(self, array: Array, like: Array) -> bool:
        """Whether a kernel that takes `like` can take `array`, which is on this device too."""
        return True

    def result(self, shape: Shape, dtype: np.dtype, like: Array) -> Array:
        """An empty array that the caller gets."""
        return self.empty(shape, dtype, like)

    def workspace(self, size: int, like: Array) -> Array:
        """At least `size` bytes that the next launch from this thread may overwrite."""
        return self.empty((size,), np.dtype(np.uint8), like)

    def dense_copy(self, array: Array, like: Array) -> Array:
        result = self.empty(array.shape, array.dtype, like)
        self.copy(array, result)
        return result

    def suits(self, array: Array, operand: TensorSpec) -> bool:
        """Whether a kernel can take `array` as it lies."""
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
        return np.shares_memory(_outline(a, a_start), _outline(b, b_start))


class Accelerator(Device):
    """A device that compiles kernels from a `Source`, and has constants of its own."""

    @abstractmethod
    def constant(self, host: np.ndarray) -> Any:
        """Upload read-only data, such as packed weights, for use on any stream."""

    @abstractmethod
    def group_size(self, source: Source, wanted: int) -> int:
        """Return `wanted`, or the largest block or work-group below it that a build allows."""

    @abstractmethod
    def binder(
        self, source: Source, items: int, group: int, arguments: Any
    ) -> Callable[..., Callable[[], None]]:
        """Prepare a launch of `items` threads in groups of up to `group`.

        `arguments` is the kernel's struct. The function that this returns takes an array or None
        for each of its PER_CALL pointers, the result first, and gives the launch.
        """

    @abstractmethod
    def rewriting_constants(self, like: Array) -> contextlib.AbstractContextManager[object]:
        """Return the context for launches that write what other kernels take as constants."""


def _outline(array: Array, address: int) -> np.ndarray:
    """A NumPy array with the same strides, to reason about and never to read."""
    interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    data = (address + (1 << 40), True)  # shifted, since NumPy takes 0 for "no data"
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": data}))
