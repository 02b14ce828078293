"""The cost model of CUDA and OpenCL: a kernel counts its work, and a table prices the counts.

Work is sorted by what it waits for. The "serial" counts add to the time. Each other entry is a
resource that runs beside the rest, so the busiest of those sets the pace.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opkernels._core.kernel import Kernel
from opkernels._kernels.conv.problem import Problem

Features = dict[str, dict[str, float]]  # by resource, and then by the name of a price
SHARPNESS = 4  # of the maximum: resources that are nearly as busy get in each other's way
CACHED_BYTES = 24 << 20


class ModelledKernel(Kernel):
    family = "conv"
    coefficients: Mapping[str, Mapping[str, float]]
    cost_key: str  # selects this kernel's row of `coefficients`

    @abstractmethod
    def cost_features(self, p: Problem, traits: Any) -> Features: ...

    def variants(self, p: Problem, traits: Any) -> Iterator["ModelledKernel"]:
        """The ways to run that it chooses among, so that each can be timed."""
        yield self

    def microseconds(self, features: Features) -> float:
        coefficients = self.coefficients[self.cost_key]
        times = {
            resource: sum(coefficients[name] * count for name, count in counts.items())
            for resource, counts in features.items()
        }
        return times.pop("serial") + busiest(times.values())


def busiest(times: Iterable[float]) -> float:
    return sum(time**SHARPNESS for time in times) ** (1 / SHARPNESS)


def memory(p: Problem, traits: Any, weight_bytes: float = 0) -> dict[str, float]:
    """A GPU's traffic."""
    read, written = p.sources[0].nbytes + weight_bytes, p.dst.nbytes
    uncached = min(read + written, 2 * max(read + written - CACHED_BYTES, 0))
    counts = {"read": read, "written": written, "uncached": uncached}
    return {name: count * slowness(traits) for name, count in counts.items()}


def slowness(traits: Any) -> float:
    """Of the whole card beside an H100, for work that is not counted for one processor."""
    return 132 / traits.processors
