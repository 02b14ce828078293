"""This module configures kernels_cl/conv/winograd.clh for both OpenCL Winograd schedules."""

from dataclasses import dataclass

from opkernels._backends.opencl.traits import Traits
from opkernels._core.sources import Source
from opkernels._kernels.conv.opencl.kernel import OpenClKernel
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.filtering import Filtering


@dataclass(frozen=True, repr=False)
class OpenClWinograd(Filtering, OpenClKernel):
    algorithm = "winograd"

    @property
    def name(self) -> str:
        return super().name.replace(self.algorithm, self.cost_key)

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if self._tiles(problem) >= 2**30:
            return "it takes fewer than 2**30 tiles"
        return super().refusal(problem, traits)

    def _build(self, file: str, p: Problem, traits: Traits, **defines: object) -> Source:
        for name, inverse in ("B", False), ("A", True):
            defines[f"{name}_DOWN"], defines[f"{name}_ACROSS"] = self._matrices(inverse)
        return self._source(file, p, traits, **self._sizes, **defines)
