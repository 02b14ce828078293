"""The devices and the emulator share this check."""

import numpy as np
import scipy.signal

from opkernels._core import dtypes
from opkernels._kernels.filter import OPERATOR, Param, Pass, Settings, spectra


def check_fft_tile(device, dtype, levels, monkeypatch):
    """A GPU divides each size of tile differently among its launches. The last tile is ragged."""
    rng, size, taps = np.random.default_rng(levels), 1 << levels, 101
    x, weights = rng.standard_normal(2 * size).astype(dtype), rng.standard_normal(taps)
    tiling = spectra.Tiling(levels, (1, 1, size), (1, 1, 3))
    monkeypatch.setattr(spectra, "_cheapest", lambda outs, taps: tiling)
    only = Pass((0,), (taps,), ((50, 50),), "zeros", weights.tobytes())
    param = Param([only], Settings(dtypes.of(dtype), method="fft"))
    result = OPERATOR.plan(x.shape, dtype, param, device, "filter_fft")(x)
    exact = scipy.signal.correlate(x.astype(float), weights, "same", "direct")
    assert np.abs(result - exact).max() <= 8 * np.finfo(dtype).eps * np.abs(exact).max()
