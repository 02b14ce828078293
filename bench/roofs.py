"""What a device can do at best, as measured with other people's code."""

import functools

import torch

import opkernels
from bench import timing


@functools.cache
def peak(on_gpu, dtype, precision):
    """The GFLOP/s of BLAS on a large square product, where it has one for this work."""
    if dtype == "uint8" or (on_gpu and not torch.cuda.is_available()):
        return None
    side = 8192 if on_gpu else 2048
    torch.set_num_threads(opkernels.get_num_threads())
    torch.backends.cuda.matmul.allow_tf32 = precision == "fast"
    kind = getattr(torch, dtype) if on_gpu else torch.float32  # the CPU multiplies halves as floats
    a, b, c = torch.randn(3, side, side, dtype=kind, device="cuda" if on_gpu else "cpu")
    calls = {"BLAS": lambda: torch.matmul(a, b, out=c)}
    times = timing.replay(calls, repeats=2) if on_gpu else timing.race(calls, 10, 0.3)
    return 2 * side**3 / times["BLAS"] / 1e9
