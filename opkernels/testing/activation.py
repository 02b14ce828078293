"""The activations that the checker draws."""

import zlib

from hypothesis import strategies as st

from opkernels._core import activations, functions
from opkernels._core.activations import Activation
from opkernels._core.kernel import Kernel


def activations_for(kernel: Kernel, dtype: str) -> st.SearchStrategy[Activation]:
    """Draw the basic activations, and in one of the kernel's dtypes, one other.

    Each of the others is a build of its own, so the kernels share them out by their names.
    """
    others = [name for name in functions.names(1) if name not in activations.BASIC]
    floats = [each for each in kernel.dtypes if each.is_float]
    turn, place = divmod(zlib.crc32(f"{kernel.device} {kernel.name}".encode()), len(others))
    own = [others[place]] * 2 * (dtype == floats[turn % len(floats)])
    return st.sampled_from([*activations.BASIC, *own])
