"""A team is the threads of a block that share one reduction. Its size is a power of two."""

from dataclasses import dataclass
from typing import Any

from opkernels._core.device import Accelerator
from opkernels._core.dtypes import DType
from opkernels._core.kernel import Kernel
from opkernels._core.sources import SUFFIXES, Source

GROUP = 256  # threads in a block or a work-group
FULL_GPU = 1 << 17  # This many threads keep a GPU's memory busy.
SCHEDULES = (("cuda", True), ("opencl", True), ("opencl", False))  # the arguments of `Scheduled`


def team_size(wanted: int, most: int = GROUP) -> int:
    """Return the least power of two that is at least `wanted`, but no more than `most`."""
    return min(1 << max(wanted - 1, 0).bit_length(), most)


@dataclass(frozen=True, repr=False)
class Scheduled(Kernel):
    """This launches the file in ops/ that is named for its family.

    With `teams`, threads share a reduction, as suits a GPU. Otherwise each has its own, in wide
    vectors, as suits a CPU.
    """

    device: str
    teams: bool
    tile = (16,)

    @property
    def name(self) -> str:
        return f"{self.family}_{'teams' if self.teams else 'vectors'}"

    def cost(self, problem: Any, traits: Any) -> float:
        """Prefer vectors on a CPU, and teams on any other device."""
        return self.teams == getattr(traits, "is_cpu", False)

    def build(self, **defines: object) -> Source:
        file = f"ops/{self.family}{SUFFIXES[self.device]}"
        return Source.of(file, GROUP=GROUP if self.teams else 1, **defines)

    def run_width(self, dtype: DType, length: int) -> int:
        """Return how many elements a thread loads at once, from dense rows of this length.

        CUDA needs its 16-byte accesses aligned. OpenCL takes any address, and a partial last run.
        """
        if self.device == "opencl":
            return 4 if self.teams else 16
        width = min(16 // dtype.itemsize, 8)
        return 1 if length % width else width

    def group_and_team(self, source: Source, device: Accelerator) -> tuple[int, int]:
        """Return the size of a block, and that of the largest team."""
        group = device.group_size(source, GROUP if self.teams else 8)
        return group, group if self.teams else 1
