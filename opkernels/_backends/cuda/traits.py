"""What a kernel may know of a CUDA device."""

from typing import NamedTuple


class Traits(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    processors: int
    shared_bytes: int  # the most that one block may have

    @property
    def architecture(self) -> str:
        """NVRTC's name for it. Hopper's own instructions need the "a"."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"
