"""The base of OpenCL convolutions, and the host's side of kernels_cl/conv/conv.clh and repair.clh."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opkernels._backends import scalar_code
from opkernels._backends.opencl.traits import Traits
from opkernels._core import activations, structs
from opkernels._core.dtypes import FLOATS, UINT8
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.opencl.coefficients import COEFFICIENTS
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import Conv

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

CPU, GPU = "cpu", "gpu"  # the schedules
DTYPES = (*FLOATS, UINT8)
MISPLACED = 1e4  # times the cost, for a schedule on the other kind of device
HOST_CALL, HOST_LAUNCH = 3, 17  # microseconds, for a call and for each launch in it
STRAGGLING = 0.3  # blocks by which a CPU's last core is late, on average
USUAL_CORES = 4  # of a CPU, for choices that shape the results, which must not depend on them
SPARE_LOCAL = 64  # bytes, that a driver may take for itself


class OpenClKernel(costs.ModelledKernel):
    """Either schedule runs on any device that has room for it, but is fast on one kind alone."""

    device, coefficients = "opencl", COEFFICIENTS
    algorithm: str
    schedule: str

    @property
    def cost_key(self) -> str:  # type: ignore[override]
        return f"{self.algorithm}_{self.schedule}"

    @property
    def on_gpu(self) -> bool:
        return self.schedule == GPU

    @property
    def least_items(self) -> int:
        """In a work-group."""
        return 1

    @property
    def least_local(self) -> int:
        """Bytes."""
        return 0

    @abstractmethod
    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        """The bytes of its packed weights, or of its workspace if that is larger."""

    def unavailable(self, traits: Traits) -> str | None:
        if self.least_items > traits.most_items:
            return (
                f"it needs work-groups of {self.least_items}, and the limit is {traits.most_items}"
            )
        if self.least_local + SPARE_LOCAL > traits.local_bytes:
            return f"it needs {self.least_local} bytes of local memory, of {traits.local_bytes}"
        return None

    def refuses(self, problem: Any, traits: Traits) -> str | None:
        if reason := super().refuses(problem, traits):
            return reason
        if (size := self.largest_buffer(problem, traits)) > traits.buffer_bytes:
            return f"it needs a buffer of {size} bytes, and the limit is {traits.buffer_bytes}"
        return None

    def launches(self, p: Problem, traits: Traits) -> int:
        return 1

    def device_time(self, p: Problem, traits: Traits) -> float:
        usual = traits._replace(processors=USUAL_CORES) if traits.is_cpu else traits
        return self.microseconds(self.cost_features(p, usual))

    def cost(self, problem: Problem, traits: Traits) -> float:
        """A GPU may be left waiting for the host."""
        time = self.device_time(problem, traits)
        if self.on_gpu:
            time = costs.busiest([time, HOST_CALL + self.launches(problem, traits) * HOST_LAUNCH])
        return time * MISPLACED if self.on_gpu == traits.is_cpu else time

    def _source(self, file: str, p: Problem, traits: Traits, **defines: object) -> Source:
        aligned = self.on_gpu and not traits.is_cpu
        epilogue = scalar_code.activation_defines("opencl", activations.build_of(p.activation))
        element = {"ELEMENT": p.dtype, "QUANTISED": p.quantised}
        return Source.of(file, GPU=self.on_gpu, ALIGNED=aligned, **element, **defines, **epilogue)


def layer(
    p: Problem,
    param: Param,
    device: "OpenClDevice",
    key: object,
    weights: Callable[[], np.ndarray],
    width: int,
) -> tuple[Any, ...]:
    """The kernel's CONSTANTS, with the bias and the factor in panels of `width` channels."""

    def upload() -> list[Any]:
        arrays = weights(), *packing.bias_and_factor(p, param, width)
        return [param._constant(device, a) for a in arrays]

    return *param._pack((key, width, p.dtype, device), upload), structs.pack(Conv.of(p))


def repairable_layer(
    p: Problem, param: Param, device: "OpenClDevice", width: int
) -> tuple[Any, ...]:
    """With the weights that `sum_directly` takes."""

    def weights() -> np.ndarray:
        return packing.tap_major(p, param).astype(np.float32)

    return layer(p, param, device, repairable_layer, weights, width)


def single(launch: Callable[..., None], device: "OpenClDevice") -> Launch:
    """One launch, on the kernel's OPERANDS."""

    def bind(src: Array, dst: Array, workspace: None, residual: Array = None) -> Callable[[], None]:
        return functools.partial(launch, device.queue(src), (dst,), (src, residual))

    return Launch(bind)
