"""A team is the threads of a block that share one reduction. Its size is a power of two."""

from opkernels._core.dtypes import DType

GROUP = 256  # threads in a block or a work-group
FULL_GPU = 1 << 17  # This many threads keep a GPU's memory busy.


def team_size(wanted: int, most: int = GROUP) -> int:
    """Return the least power of two that is at least `wanted`, but no more than `most`."""
    return min(1 << max(wanted - 1, 0).bit_length(), most)


def run_width(device: str, on_cpu: bool, dtype: DType, length: int) -> int:
    """Return how many elements a thread loads at once, from dense rows of this length.

    CUDA needs its 16-byte accesses aligned. OpenCL takes any address, and a partial last run.
    """
    if device == "opencl":
        return 16 if on_cpu else 4
    width = min(16 // dtype.itemsize, 8)
    return 1 if length % width else width
