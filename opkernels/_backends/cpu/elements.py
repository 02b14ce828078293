"""Reading and writing vectors of float32, in arrays of any dtype."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.numbers import convert, halves

CARRIERS = {"float32": np.float32, "float16": np.uint16, "uint8": np.uint8}


def widening(isa: str, dtype: str) -> Any:
    """A helper from a vector of the dtype's carrier to one of float32."""
    return halves(isa)[0] if dtype == "float16" else inline(lambda raw: convert(raw, np.float32))


def narrowing(isa: str, dtype: str) -> Any:
    """And back, for floats."""
    return halves(isa)[1] if dtype == "float16" else inline(lambda values: values)
