"""The window that a direct kernel may be built for, on CUDA and OpenCL."""

from typing import Any, NamedTuple

from opkernels._kernels.conv.problem import Problem


class Window(NamedTuple):
    """A square one without dilation, or with 0 taps, any."""

    taps: int = 0
    stride: int = 0

    @property
    def suffix(self) -> str:
        """For a kernel's name."""
        return f"_{self.taps}s{self.stride}" if self.taps else ""

    @property
    def needs(self) -> dict[str, Any]:
        return dict.fromkeys("yx", (*self, 1)) if self.taps else {}

    def refusal(self, p: Problem) -> str | None:
        if self.taps and any((a.taps, a.stride, a.dilation) != (*self, 1) for a in (p.y, p.x)):
            size = f"{self.taps}×{self.taps}"
            return f"it is for {size} kernels, with stride {self.stride} and no dilation"
        return None
