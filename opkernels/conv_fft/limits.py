"""This module has the limits that the FFT kernels of every device share."""

from opkernels._kernels.conv.problem import Problem
from opkernels.conv_fft import guard

UNPENALISED_WEIGHT_BYTES, MAX_WEIGHT_BYTES = 128 << 20, 4 << 30


def refusal(p: Problem, weight_bytes: int) -> str | None:
    if not p.dense:
        return "FFT takes no stride or dilation"
    if p.guarded and p.activation:
        return "the guard of FFT's accuracy takes no activation"
    if p.guarded and (p.folded or p.group_in > 1):
        return "the guard of FFT's accuracy takes filters of one channel, in one or two dimensions"
    if weight_bytes > MAX_WEIGHT_BYTES:
        size = weight_bytes / 2**30
        return f"the transformed weights would take {size:.1f} GiB, and the limit is 4 GiB"
    return None


def penalty(p: Problem, weight_bytes: int) -> float:
    """Return the factor by which the guard and large weight spectra raise a kernel's cost.

    A caller does not expect gigabytes of spectra, so they must save time in proportion to size.
    """
    return max(weight_bytes / UNPENALISED_WEIGHT_BYTES, 1) * (guard.COST if p.guarded else 1)
