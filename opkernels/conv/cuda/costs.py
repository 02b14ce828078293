"""The cost model: a kernel counts its work, and prices.py turns the counts into microseconds.

Work is sorted by what it waits for. The "serial" counts add to the time. Each other entry is a
resource that runs beside the rest, so the busiest of those sets the pace.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from opkernels.conv.cuda.prices import PRICES
from opkernels.conv.problem import Problem
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.kernel import Kernel

Work = dict[str, dict[str, float]]  # by resource, and then by the name of a price
SHARPNESS = 4  # of the maximum: resources that are nearly as busy get in each other's way
CACHED_BYTES = 24 << 20
HOST_CALL, HOST_LAUNCH = 12, 8  # microseconds, for a call and for each further launch in it


class CudaKernel(Kernel):
    family, device = "conv", "cuda"
    prices: str  # its key in PRICES

    @abstractmethod
    def work(self, p: Problem, traits: Traits) -> Work: ...

    def launches(self, p: Problem) -> int:
        return 1

    def cost(self, problem: Problem, traits: Traits) -> float:
        """NHWC is chosen for graphs. NCHW is for plain calls, which may wait for the host."""
        time = microseconds(self.prices, self.work(problem, traits))
        if problem.channels_last or (further := self.launches(problem) - 1) == 0:
            return time
        return busiest([time, HOST_CALL + further * HOST_LAUNCH])

    def variants(self, p: Problem, traits: Traits) -> Iterator["CudaKernel"]:
        """The ways to run that it chooses among, so that each can be timed."""
        yield self


def microseconds(key: str, work: Work) -> float:
    prices = PRICES[key]
    times = {
        resource: sum(prices[name] * count for name, count in counts.items())
        for resource, counts in work.items()
    }
    return times.pop("serial") + busiest(times.values())


def busiest(times: Iterable[float]) -> float:
    return sum(time**SHARPNESS for time in times) ** (1 / SHARPNESS)


def memory(p: Problem, traits: Traits, weight_bytes: float = 0) -> dict[str, float]:
    read, written = p.sources[0].nbytes + weight_bytes, p.dst.nbytes
    uncached = min(read + written, 2 * max(read + written - CACHED_BYTES, 0))
    counts = {"read": read, "written": written, "uncached": uncached}
    return {name: count * slowness(traits) for name, count in counts.items()}


def slowness(traits: Traits) -> float:
    """Of the whole card beside an H100, for work that is not counted for one processor."""
    return 132 / traits.processors


def tensor_slowness(traits: Traits) -> int:
    """Beside their ordinary cores, data-centre cards have about four times the tensor cores."""
    return 1 if traits.capability in (80, 90, 100, 103) else 4
