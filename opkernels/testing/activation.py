"""This module chooses the activations that the checker tests with each kernel."""

import zlib

from hypothesis import strategies as st

from opkernels._core import activations, dtypes, functions
from opkernels._core.activations import Activation
from opkernels._core.kernel import Kernel


def activations_for(kernel: Kernel, dtype: str) -> st.SearchStrategy[Activation]:
    """Draw the basic activations and, for one of the kernel's float dtypes, one further activation.

    Each further activation needs its own build, so a hash of the kernel's name picks just one.
    """
    others = [name for name in functions.names(1) if name not in activations.BASIC]
    floats = [each for each in kernel.dtypes if dtypes.of(each).is_float]
    turn, place = divmod(zlib.crc32(f"{kernel.device} {kernel.name}".encode()), len(others))
    own = [others[place]] * 2 if floats and dtype == floats[turn % len(floats)] else []
    return st.sampled_from([*activations.BASIC, *own])
