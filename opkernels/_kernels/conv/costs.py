"""This module holds the cost model of the CUDA and OpenCL convolution kernels.

A kernel counts its cost features, and a table gives each feature a cost coefficient. Features are
grouped by the resource that they use. The "serial" group adds directly to the time. The other
resources run concurrently, so the busiest of them determines the rest of the time.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opkernels._core import activations, chains
from opkernels._core.activations import Activation
from opkernels._kernels.conv.kernel import ConvKernel
from opkernels._kernels.conv.problem import Problem

Features = dict[str, dict[str, float]]  # by resource, and then by the name of a cost coefficient
# This is the exponent of the soft maximum: resources that are almost equally busy slow each other.
SHARPNESS = 4
CACHED_BYTES = 24 << 20


class ModelledKernel(ConvKernel):
    coefficients: Mapping[str, Mapping[str, float]]
    cost_key: str  # selects this kernel's row of `coefficients`

    @abstractmethod
    def cost_features(self, p: Problem, traits: Any) -> Features: ...

    def variants(self, p: Problem, traits: Any) -> Iterator["ModelledKernel"]:
        """Yield the configurations that this kernel chooses among, so that each can be timed."""
        yield self

    def microseconds(self, features: Features) -> float:
        coefficients = self.coefficients[self.cost_key]
        times = {
            resource: sum(coefficients[name] * count for name, count in counts.items())
            for resource, counts in features.items()
        }
        return times.pop("serial") + soft_maximum(times.values())


def soft_maximum(times: Iterable[float]) -> float:
    return sum(time**SHARPNESS for time in times) ** (1 / SHARPNESS)


@functools.lru_cache(64)
def activation_size(activation: Activation) -> int:
    """Return the primitives in an activation's formula. The basic ones count as none."""
    calls: list[str] = []
    if activation not in activations.BASIC:
        chains.emit(activations.chain_of(activation), lambda name, *_: calls.append(name), 0, 0)
    return len(calls) - calls.count("constant")


def memory(p: Problem, traits: Any, weight_bytes: float = 0) -> dict[str, float]:
    """Return the cost features of a GPU's global memory traffic."""
    read, written = p.sources[0].nbytes + weight_bytes, p.dst.nbytes
    counts = {"read": read, "written": written, "uncached": uncached(read + written)}
    return {name: count * relative_time(traits) for name, count in counts.items()}


def uncached(size: float) -> float:
    """Return how many of the bytes that a kernel touches miss a GPU's L2 cache."""
    return min(size, 2 * max(size - CACHED_BYTES, 0))


def relative_time(traits: Any) -> float:
    """Return how many times slower than an H100 this GPU is, going by its multiprocessor count.

    This scales the features that are counted for the whole GPU, not for one multiprocessor.
    """
    return 132 / traits.processors
