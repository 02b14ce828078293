"""The card and the emulator share this check."""

import numpy as np

from opkernels import conv2d, testing
from opkernels._runtime import discovery


def check_channels_first_with_even_lines(device, kernel):
    """Tensor cores then load runs of pixels and store pairs, unless a halo makes a line odd."""
    rng, traits, checked = np.random.default_rng(0), discovery.find(device).traits, 0
    for taps, dtype in (3, "float16"), (2, "bfloat16"):
        weight, bias = rng.standard_normal((74, 11, taps, taps)) / 9, rng.random(74)
        param = conv2d.Param(weight, bias, groups=2, padding="same", activation="relu")
        case = testing.Case(param, (3, 22, 10, 18), dtype, extras=("residual",))
        if not kernel.why_unsupported(case.problem, traits):
            testing.Checker().check(kernel, device, case)
            checked += 1
    assert checked
