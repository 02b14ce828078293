"""This module defines problems, kernels and launches, and chooses a kernel for a problem."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from opkernels._core.dtypes import DType
from opkernels._core.errors import UnsupportedError
from opkernels._core.sources import Source
from opkernels._core.tensor import TensorSpec


class Problem(ABC):
    """A problem is a hashable description of a call: its shapes, dtypes and settings, but no data.

    A problem with a `pixel_stride` field can write directly into its slice of a concatenation.
    Consecutive runs of the result's last axis then start that many elements apart. The stride must
    be a multiple of the device's alignment. None means that the result is dense. Keyword inputs
    share the result's stride. Likewise, `source_strides` let a problem read slices in place.
    """

    @property
    @abstractmethod
    def sources(self) -> tuple[TensorSpec, ...]:
        """Return the spec of each array in `src`, such as each plane of an image."""

    @property
    @abstractmethod
    def dst(self) -> TensorSpec | None:
        """Return the first result, or None if it can only be written as separate planes."""

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Return every result. A problem that has several overrides this."""
        return (dst,) if (dst := self.dst) else ()

    @property
    def dst_planes(self) -> tuple[TensorSpec, ...]:
        """Return the specs of the result's separate planes, if it is a planar image."""
        return ()

    @property
    def extras(self) -> Mapping[str, TensorSpec]:
        """Return the specs of a call's optional inputs, by keyword."""
        return {}

    @property
    def table_bytes(self) -> int:
        """Return the bytes of any tables that grow with the sizes, in the problem and a launch."""
        return 0

    @property
    def takes_pixel_stride(self) -> bool:
        return hasattr(self, "pixel_stride") and len(self.outputs) == 1

    def with_pixel_stride(self, pixel_stride: int | None) -> Self:
        changed: Any = self
        return dataclasses.replace(changed, pixel_stride=pixel_stride) if pixel_stride else self

    def takes_source_stride(self, source: int) -> bool:
        return False

    def with_source_strides(self, strides: tuple[int | None, ...]) -> Self:
        """Return this problem with a pixel stride, or None, for each of its sources."""
        changed: Any = self
        return dataclasses.replace(changed, source_strides=strides) if any(strides) else self


class Launch(NamedTuple):
    """A launch is a compiled kernel, with its packed weights, for one problem.

    `bind(src, dst, workspace, *extras)` returns a function that runs the kernel on these arrays.
    Each must be a device array that passes `Device.can_use_directly`, or None if it is not needed.
    The caller keeps the arrays alive.
    """

    bind: Callable[..., Callable[[], object]]
    workspace: int = 0  # in bytes


def unpacked(arrays: Any) -> tuple[Any, ...]:
    """Return the `src` or the `dst` of `bind` as a tuple. A single array is passed bare."""
    return arrays if isinstance(arrays, tuple) else (arrays,)


def packed(arrays: Sequence[Any]) -> Any:
    """Return arrays in the form that `bind` takes."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def in_sequence(*steps: Callable[[], object]) -> Callable[[], None]:
    return functools.partial(run_each, *steps)


def run_each(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()


AnyDevice = TypeVar("AnyDevice")


class Kernel(ABC, Generic[AnyDevice]):
    """A kernel is one way to compute an operator on one kind of device.

    `refusal` and `cost` are pure functions of the problem and the device's traits, so that a
    GPU's choices can be tested without the GPU.
    """

    family: str  # the group of kernels that take the same problems, such as "conv" or "strided"
    device: str  # a Device.kind
    dtypes: tuple[DType, ...]  # the source dtypes that the kernel accepts

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def tile(self) -> tuple[int, ...]:
        """Return the kernel's tile sizes, in the order that its family defines.

        The checker tests shapes just below, at and above each.
        """
        return ()

    @property
    def needs(self) -> Mapping[str, Any]:
        """Return the settings that the kernel requires of a problem. The family defines the keys.

        The checker uses them to generate test cases that the kernel accepts.
        """
        return {}

    def unavailable(self, traits: Any) -> str | None:
        """Return why the device cannot run this kernel at all, or None if it can."""
        return None

    def refusal(self, problem: Any, traits: Any) -> str | None:
        """Return why this kernel cannot run a problem of a supported dtype, or None if it can.

        Subclasses override this. Callers use `why_unsupported`, which checks more.
        """
        return None

    def why_unsupported(self, problem: Problem, traits: Any) -> str | None:
        """Return why this kernel cannot run the problem, or None if it can."""
        if (dtype := problem.sources[0].dtype) not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)}, not {dtype}"
        return self.unavailable(traits) or self.refusal(problem, traits)

    def cost(self, problem: Any, traits: Any) -> float:
        """Estimate the run time, in a unit shared by the family's kernels on this device."""
        return 0.0

    @property
    def least_cost(self) -> float:
        """Return the part of `cost` that is the same for every problem."""
        return 0.0

    def sources(self, problem: Any) -> Iterable[Source]:
        """Return the builds that `problem` needs, so that tests can compile CUDA without a GPU."""
        return ()

    @abstractmethod
    def prepare(self, problem: Any, param: Any, device: AnyDevice) -> Launch:
        """Compile the kernel and pack the weights.

        The launch must not refer to `param`, because `param` caches it. The caller keeps the
        results of `param._pack` alive.
        """

    def __repr__(self) -> str:
        return self.name


def candidates(kernels: Iterable[Kernel], kind: str, traits: Any) -> list[Kernel]:
    """Return the kernels that are available on a device of this kind and these traits."""
    return [k for k in kernels if k.device == kind and k.unavailable(traits) is None]


def supporting(kernels: Iterable[Kernel], problem: Problem, kind: str, traits: Any) -> list[Kernel]:
    """Return the kernels that can run `problem` on a device. If none can, raise the reasons."""
    present, dtype = candidates(kernels, kind, traits), problem.sources[0].dtype
    if not present:
        raise UnsupportedError(f"this algorithm has no {kind} kernel")
    if dtype not in (dtypes := list(dict.fromkeys(d for k in present for d in k.dtypes))):
        raise UnsupportedError(f"on {kind}, this takes src of {' or '.join(dtypes)}, not {dtype}")
    refusals = {k: k.why_unsupported(problem, traits) for k in present if dtype in k.dtypes}
    if None not in refusals.values():
        reasons = "; ".join(dict.fromkeys(map(str, refusals.values())))
        raise UnsupportedError(f"no {kind} kernel can do this: {reasons}")
    return [kernel for kernel, refusal in refusals.items() if refusal is None]


def choose(kernels: Sequence[Kernel], problem: Problem, kind: str, traits: Any) -> Kernel:
    """Return the kernel with the lowest estimated cost among those that can run `problem`."""
    able = [k for k in kernels if k.device == kind and not k.why_unsupported(problem, traits)]
    if len(able) == 1:
        return able[0]
    able = able or supporting(kernels, problem, kind, traits)  # That raises the reasons.
    return min(able, key=lambda k: k.cost(problem, traits))


def pin(name: str, kernels: Iterable[Kernel], problem: Problem, kind: str, traits: Any) -> Kernel:
    """Return the kernel of this name. Raise an error if there is none or it refuses `problem`."""
    for kernel in kernels:
        if kernel.device == kind and kernel.name == name:
            if reason := kernel.why_unsupported(problem, traits):
                raise UnsupportedError(f"{name} cannot do this: {reason}")
            return kernel
    names = ", ".join(kernel.name for kernel in candidates(kernels, kind, traits))
    raise ValueError(f"kernel must be one of {names} on {kind}, not {name!r}")
