"""This module describes the window that a CUDA or OpenCL direct kernel is specialised for."""

from typing import Any, NamedTuple

from opkernels._kernels.conv.problem import Problem


class Window(NamedTuple):
    """A window is a square filter size and a stride, with no dilation. 0 taps means any window."""

    taps: int = 0
    stride: int = 0

    @property
    def suffix(self) -> str:
        """Return the part of a kernel's name that identifies this window, such as "_3s2"."""
        return f"_{self.taps}s{self.stride}" if self.taps else ""

    @property
    def needs(self) -> dict[str, Any]:
        return dict.fromkeys("yx", (*self, 1)) if self.taps else {}

    def refusal(self, p: Problem) -> str | None:
        if self.taps and any((a.taps, a.stride, a.dilation) != (*self, 1) for a in (p.y, p.x)):
            size = f"{self.taps}×{self.taps}"
            return f"it is for {size} kernels, with stride {self.stride} and no dilation"
        return None
