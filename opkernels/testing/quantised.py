"""This module draws the constants of quantised operators."""

import numpy as np
from hypothesis import strategies as st

from opkernels._core.quantised import Arithmetic
from opkernels._core.tensor import Quantisation

ZEROS = st.sampled_from([128, 0, 255]) | st.integers(0, 255)
# Powers of two give many ties.
QUANTISATIONS = st.builds(Quantisation, st.sampled_from([0.0625, 0.03125, 0.09765, 0.0213]), ZEROS)
TABLES = st.integers(0, 99).map(lambda seed: np.random.default_rng(seed).bytes(256))


@st.composite
def arithmetic(draw: st.DrawFn, function: str) -> Arithmetic:
    """Draw the constants of "add" or "multiply", which may clamp."""
    x, y, result = (draw(QUANTISATIONS) for _ in range(3))
    if function == "multiply":
        made = Arithmetic.of_product(x, y, result._replace(scale=8 * result.scale))
    else:
        made = Arithmetic.of_sum(
            x, y._replace(scale=y.scale * draw(st.sampled_from([1, -1]))), result
        )
    ends = draw(st.sampled_from([(0, 255), (result.zero_point, 255), (20, 200)]))
    return made._replace(rounding=made.rounding.clamped(*ends))
