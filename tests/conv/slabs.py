"""The card and the emulator share this check."""

import numpy as np

from opkernels import conv3d, testing
from opkernels.conv_gemm.cuda import repack


def check_repacking_in_slabs(device, monkeypatch):
    monkeypatch.setattr(repack, "MAX_WORKSPACE", 20_000)
    param = conv3d.Param(np.random.default_rng(0).standard_normal((9, 12, 3, 3, 3)), padding=1)
    for depth in (17, 3):
        case = testing.Case(param, (3, 12, depth, 6, 9), "float16", extras=("residual",))
        kernels = [
            k
            for k in testing.kernels(device, "conv")
            if k.name in ("gemm_mma_64x32", "gemm_hopper_128x32_halo")
        ]
        assert kernels
        for kernel in kernels:
            testing.Checker().check(kernel, device, case)
