"""Traits are the properties of a CUDA device that a kernel's support and cost may depend on."""

from typing import NamedTuple


class Traits(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most shared memory that one block may have

    @property
    def architecture(self) -> str:
        """Return NVRTC's name for the architecture. Hopper-only instructions need the "a"."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"
