"""This module defines the base class of the CUDA convolution kernels."""

from opkernels._backends.cuda.traits import Traits
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda.coefficients import COEFFICIENTS
from opkernels._kernels.conv.problem import Problem

# The host spends this many microseconds on a call, and on each further launch in the call.
HOST_CALL, HOST_LAUNCH = 12, 8


class CudaKernel(costs.ModelledKernel):
    device, coefficients = "cuda", COEFFICIENTS

    def launches(self, p: Problem) -> int:
        return 1

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Return the estimated microseconds, allowing for the host's launch overhead in NCHW.

        NHWC kernels are chosen for graphs. NCHW kernels are chosen for plain calls, where the GPU
        may have to wait for the host between launches.
        """
        time = self.microseconds(self.cost_features(problem := self.as_run(problem), traits))
        if problem.channels_last or (further := self.launches(problem) - 1) == 0:
            return time
        return costs.soft_maximum([time, HOST_CALL + further * HOST_LAUNCH])


def tensor_slowness(traits: Traits) -> int:
    """Return how much slower this GPU's tensor cores are than a data-centre GPU's.

    Relative to their CUDA cores, data-centre GPUs have about four times the tensor throughput.
    """
    return 1 if traits.capability in (80, 90, 100, 103) else 4
