"""What a kernel is, the registry of them all, and the choice among them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from opkernels._core.device import TensorSpec
from opkernels._core.errors import UnsupportedError
from opkernels._core.sources import Source


class Problem(ABC):
    """All that shapes a call, and no array. Hashable.

    One with a field `gap` can write its part of a concatenation: it leaves that many elements
    untouched after each run of the result's last axis. A run with its gap must be a multiple of
    the device's alignment.
    """

    @property
    @abstractmethod
    def sources(self) -> tuple[TensorSpec, ...]:
        """`src`, or its planes."""

    @property
    @abstractmethod
    def dst(self) -> TensorSpec | None:
        """The result as one array, if one can hold it."""

    @property
    def dst_planes(self) -> tuple[TensorSpec, ...]:
        """The result as planes, if it has them."""
        return ()

    @property
    def extras(self) -> Mapping[str, TensorSpec]:
        """The optional operands of a call, by keyword."""
        return {}

    @property
    def takes_gap(self) -> bool:
        return hasattr(self, "gap")


class Launch(NamedTuple):
    """A compiled kernel, with its packed weights, for one problem.

    `bind(src, dst, workspace, *extras)` takes arrays of the device that suit their operands, or
    None for those not needed, and gives the function that runs on them. The caller keeps the
    arrays alive.
    """

    bind: Callable[..., Callable[[], object]]
    workspace: int = 0  # bytes


def each_source(src: Any) -> tuple[Any, ...]:
    """`bind` gets several as a tuple, and one as it is."""
    return src if isinstance(src, tuple) else (src,)


def in_turn(*steps: Callable[[], object]) -> Callable[[], None]:
    return functools.partial(run_each, *steps)


def run_each(*steps: Callable[[], object]) -> None:
    for step in steps:
        step()


class Kernel(ABC):
    """One way to compute an operator on one kind of device.

    `refusal` and `cost` are pure functions of the problem and the device's traits, so that a
    GPU's choices can be tested without the GPU.
    """

    family: str  # operators that share a Param are a family: "conv", "cvt_color"
    device: str  # a Device.kind
    dtypes: tuple[str, ...]  # of the source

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
        """The first of all the reasons."""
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
    def prepare(self, problem: Any, param: Any, device: Any) -> Launch:
        """Compile, and pack the weights. The result must not refer to `param`, which caches it.

        The caller keeps what `param._pack` made alive.
        """

    def __repr__(self) -> str:
        return self.name


REGISTRY: list[Kernel] = []
AnyKernel = TypeVar("AnyKernel", bound=Kernel)


def register(*kernels: AnyKernel) -> tuple[AnyKernel, ...]:
    REGISTRY.extend(kernels)
    return kernels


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
