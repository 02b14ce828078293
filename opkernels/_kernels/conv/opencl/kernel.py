"""This module has the base class of the OpenCL convolutions.

It also builds the arguments that kernels_cl/conv/conv.clh and repair.clh expect.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opkernels._backends import scalar_code
from opkernels._backends.opencl.traits import Traits
from opkernels._core import activations, structs
from opkernels._core.dtypes import FLOAT64, FLOATS, UINT8
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.sources import Source
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.opencl.coefficients import COEFFICIENTS
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import Conv, common_defines

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

CPU, GPU = "cpu", "gpu"  # A schedule is a kernel's way of tiling for one kind of device.
DTYPES = (*FLOATS, UINT8)
WRONG_DEVICE_PENALTY = 1e4  # This multiplies a schedule's cost on the other kind of device.
HOST_CALL, HOST_LAUNCH = 3, 17  # host overhead in microseconds, per call and per launch
TAIL_BLOCKS = 0.3  # A CPU's last core finishes this many blocks late, on average.
# The choice of kernel affects rounding, and results must not depend on a CPU's core count.
# So the cost model always assumes this many cores.
NOMINAL_CORES = 4
RESERVED_LOCAL_BYTES = 64  # A driver may take this much local memory for itself.


class OpenClKernel(costs.ModelledKernel):
    """An OpenCL convolution kernel has either the CPU or the GPU schedule.

    Either schedule runs on any device with enough resources, but is fast only on its own kind.
    """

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
    def min_group_size(self) -> int:
        """Return the smallest work-group size that the kernel can run with."""
        return 1

    @property
    def min_local_bytes(self) -> int:
        """Return the fewest bytes of local memory that the kernel can run with."""
        return 0

    @abstractmethod
    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        """Return the size in bytes of the packed weights or the workspace, whichever is larger."""

    def unavailable(self, traits: Traits) -> str | None:
        if self.min_group_size > traits.max_group_size:
            return (
                f"it needs work-groups of {self.min_group_size}, "
                f"and the limit is {traits.max_group_size}"
            )
        if self.min_local_bytes + RESERVED_LOCAL_BYTES > traits.local_bytes:
            return f"it needs {self.min_local_bytes} bytes of local memory, of {traits.local_bytes}"
        return None

    def why_unsupported(self, problem: Any, traits: Traits) -> str | None:
        if reason := super().why_unsupported(problem, traits):
            return reason
        if (size := self.largest_buffer(self.as_run(problem), traits)) > traits.buffer_bytes:
            return f"it needs a buffer of {size} bytes, and the limit is {traits.buffer_bytes}"
        return None

    def launches(self, p: Problem, traits: Traits) -> int:
        return 1

    def device_time(self, p: Problem, traits: Traits) -> float:
        usual = traits._replace(processors=NOMINAL_CORES) if traits.is_cpu else traits
        return self.microseconds(self.cost_features(p, usual))

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Estimate the time in microseconds. On a GPU, the host's overhead may be the limit."""
        time = self.device_time(problem := self.as_run(problem), traits)
        if self.on_gpu:
            time = costs.soft_maximum(
                [time, HOST_CALL + self.launches(problem, traits) * HOST_LAUNCH]
            )
        return time * WRONG_DEVICE_PENALTY if self.on_gpu == traits.is_cpu else time

    def _source(self, file: str, p: Problem, traits: Traits, **defines: object) -> Source:
        aligned = self.on_gpu and not traits.is_cpu
        build = activations.build_of(p.activation)
        epilogue = scalar_code.activation_defines("opencl", build, p.dtype == FLOAT64)
        defines |= scalar_code.prologue_defines("opencl", p.prologue) | common_defines(p)
        return Source.of(file, GPU=self.on_gpu, ALIGNED=aligned, **defines, **epilogue)


def layer(
    p: Problem,
    param: Param,
    device: "OpenClDevice",
    key: object,
    layout: Callable[[], Layout],
    width: int,
) -> tuple[Any, ...]:
    """Return the CONSTANTS of conv.clh, with bias and factor in panels of `width` channels."""

    def upload() -> list[Any]:
        return packing.constants(p, param, device, layout(), width)

    return *param._pack((key, width, p.dtype, device), upload), structs.pack(Conv.of(p))


def repairable_layer(
    p: Problem, param: Param, device: "OpenClDevice", width: int
) -> tuple[Any, ...]:
    """Return the CONSTANTS, with the weights laid out for `sum_directly` in repair.clh."""

    return layer(p, param, device, repairable_layer, lambda: packing.gemm_layout(p, 1), width)


def single(launch: Callable[..., None], device: "OpenClDevice") -> Launch:
    """Wrap a convolution that is a single launch, binding its arrays as conv.clh's OPERANDS."""

    def bind(src: Array, dst: Array, workspace: None, residual: Array = None) -> Callable[[], None]:
        x, *operands = unpacked(src)
        return functools.partial(launch, device.queue(x), (dst,), (x, residual, *operands))

    return Launch(bind)
