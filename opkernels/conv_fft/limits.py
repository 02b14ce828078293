"""What FFT kernels take, on every device."""

from opkernels._kernels.conv.problem import Problem

USUAL_WEIGHT_BYTES, MOST_WEIGHT_BYTES = 128 << 20, 4 << 30


def refusal(p: Problem, weight_bytes: int) -> str | None:
    if not p.dense:
        return "FFT takes no stride or dilation"
    if weight_bytes > MOST_WEIGHT_BYTES:
        size = weight_bytes / 2**30
        return f"the transformed weights would take {size:.1f} GiB, and the limit is 4"
    return None


def penalty(weight_bytes: int) -> float:
    """Nobody asked for gigabytes of spectra, so they must save time in proportion."""
    return max(weight_bytes / USUAL_WEIGHT_BYTES, 1)
