"""The base of the CUDA convolutions."""

from opkernels._backends.cuda.traits import Traits
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda.coefficients import COEFFICIENTS
from opkernels._kernels.conv.problem import Problem

HOST_CALL, HOST_LAUNCH = 12, 8  # microseconds, for a call and for each further launch in it


class CudaKernel(costs.ModelledKernel):
    device, coefficients = "cuda", COEFFICIENTS

    def launches(self, p: Problem) -> int:
        return 1

    def cost(self, problem: Problem, traits: Traits) -> float:
        """NHWC is chosen for graphs. NCHW is for plain calls, which may wait for the host."""
        time = self.microseconds(self.cost_features(problem, traits))
        if problem.channels_last or (further := self.launches(problem) - 1) == 0:
            return time
        return costs.busiest([time, HOST_CALL + further * HOST_LAUNCH])


def tensor_slowness(traits: Traits) -> int:
    """Beside their ordinary cores, data-centre cards have about four times the tensor cores."""
    return 1 if traits.capability in (80, 90, 100, 103) else 4
