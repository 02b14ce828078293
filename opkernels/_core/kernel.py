"""What a problem, a kernel and a launch are, and the choice among kernels."""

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
    """All that shapes a call, and no array. Hashable.

    A problem with a field `pixel_stride` can write its part of a concatenation. Runs of the result's
    last axis then start that many elements apart, which must be a multiple of the device's
    alignment. None means that the result is dense.
    """

    @property
    @abstractmethod
    def sources(self) -> tuple[TensorSpec, ...]:
        """`src`, or its planes."""

    @property
    @abstractmethod
    def dst(self) -> TensorSpec | None:
        """Return the first result, or None if only planes can hold it."""

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Return every result. A problem that has several overrides this."""
        return (self.dst,) if self.dst else ()

    @property
    def dst_planes(self) -> tuple[TensorSpec, ...]:
        """The result as planes, if it has them."""
        return ()

    @property
    def extras(self) -> Mapping[str, TensorSpec]:
        """The optional operands of a call, by keyword."""
        return {}

    @property
    def takes_pixel_stride(self) -> bool:
        return hasattr(self, "pixel_stride") and len(self.outputs) == 1

    def with_pixel_stride(self, pixel_stride: int | None) -> Self:
        changed: Any = self
        return dataclasses.replace(changed, pixel_stride=pixel_stride) if pixel_stride else self


class Launch(NamedTuple):
    """A compiled kernel, with its packed weights, for one problem.

    `bind(src, dst, workspace, *extras)` takes arrays of the device that suit their operands, or
    None for those not needed, and gives the function that runs on them. The caller keeps the
    arrays alive.
    """

    bind: Callable[..., Callable[[], object]]
    workspace: int = 0  # bytes


def unpacked(arrays: Any) -> tuple[Any, ...]:
    """Return the `src` or the `dst` of `bind` as a tuple. A lone array comes without one."""
    return arrays if isinstance(arrays, tuple) else (arrays,)


def packed(arrays: Sequence[Any]) -> Any:
    """Return arrays in the form that `bind` takes."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def in_turn(*steps: Callable[[], object]) -> Callable[[], None]:
    return functools.partial(run_each, *steps)


def run_each(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()


AnyDevice = TypeVar("AnyDevice")


class Kernel(ABC, Generic[AnyDevice]):
    """One way to compute an operator on one kind of device.

    `refusal` and `cost` are pure functions of the problem and the device's traits, so that a
    GPU's choices can be tested without the GPU.
    """

    family: str  # operators that share a Param are a family: "conv", "cvt_color"
    device: str  # a Device.kind
    dtypes: tuple[DType, ...]  # of the source

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def tile(self) -> tuple[int, ...]:
        """Block sizes, in the order that the family defines. The checker draws sizes round them."""
        return ()

    @property
    def needs(self) -> Mapping[str, Any]:
        """What it insists on in a problem, in the family's words, so that the checker draws it."""
        return {}

    def unavailable(self, traits: Any) -> str | None:
        """Why the device cannot run this kernel at all, or None."""
        return None

    def refusal(self, problem: Any, traits: Any) -> str | None:
        """Why this kernel cannot do `problem`, though it takes its dtype, or None."""
        return None

    def refuses(self, problem: Problem, traits: Any) -> str | None:
        """Return why this kernel cannot run the problem, or None if it can."""
        if (dtype := problem.sources[0].dtype) not in self.dtypes:
            return f"it takes {' or '.join(self.dtypes)}, not {dtype}"
        return self.unavailable(traits) or self.refusal(problem, traits)

    def cost(self, problem: Any, traits: Any) -> float:
        """An estimate of the time, in a unit shared by the family's kernels on this device."""
        return 0.0

    def sources(self, problem: Any) -> Iterable[Source]:
        """What a CUDA kernel compiles for `problem`, so that this can be checked without a GPU."""
        return ()

    @abstractmethod
    def prepare(self, problem: Any, param: Any, device: AnyDevice) -> Launch:
        """Compile, and pack the weights. The result must not refer to `param`, which caches it.

        The caller keeps what `param._pack` made alive.
        """

    def __repr__(self) -> str:
        return self.name


def candidates(kernels: Iterable[Kernel], kind: str, traits: Any) -> list[Kernel]:
    """Those of `kernels` that a device can run."""
    return [k for k in kernels if k.device == kind and k.unavailable(traits) is None]


def able(kernels: Iterable[Kernel], problem: Problem, kind: str, traits: Any) -> list[Kernel]:
    """Those of `kernels` that can do `problem` on a device. If none can, the error says why."""
    present, dtype = candidates(kernels, kind, traits), problem.sources[0].dtype
    if not present:
        raise UnsupportedError(f"this algorithm has no {kind} kernel")
    if dtype not in (dtypes := list(dict.fromkeys(d for k in present for d in k.dtypes))):
        raise UnsupportedError(f"on {kind}, this takes src of {' or '.join(dtypes)}, not {dtype}")
    refusals = {k: k.refuses(problem, traits) for k in present if dtype in k.dtypes}
    if None not in refusals.values():
        reasons = "; ".join(dict.fromkeys(map(str, refusals.values())))
        raise UnsupportedError(f"no {kind} kernel can do this: {reasons}")
    return [kernel for kernel, refusal in refusals.items() if refusal is None]


def choose(kernels: Iterable[Kernel], problem: Problem, kind: str, traits: Any) -> Kernel:
    """The cheapest of them."""
    return min(able(kernels, problem, kind, traits), key=lambda k: k.cost(problem, traits))


def pin(name: str, kernels: Iterable[Kernel], problem: Problem, kind: str, traits: Any) -> Kernel:
    """The one of `kernels` that has this name, if it can do `problem` on a device."""
    for kernel in kernels:
        if kernel.device == kind and kernel.name == name:
            if reason := kernel.refuses(problem, traits):
                raise UnsupportedError(f"{name} cannot do this: {reason}")
            return kernel
    names = ", ".join(kernel.name for kernel in candidates(kernels, kind, traits))
    raise ValueError(f"kernel must be one of {names} on {kind}, not {name!r}")
