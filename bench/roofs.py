"""This module measures a device's peak arithmetic throughput with PyTorch's BLAS."""

import functools

import torch

import opkernels
from bench import timing


def peak(on_gpu, dtype, precision):
    """Return the GFLOP/s of a large square GEMM, or None if there is no BLAS for this case.

    A CPU's peak is measured anew each time, since a shared machine has slow spells.
    """
    if dtype == "uint8" or not (torch.cuda.is_available() if on_gpu else dtype != "bfloat16"):
        return None
    if on_gpu:
        return _gpu_peak(dtype, precision)
    torch.set_num_threads(opkernels.get_num_threads())
    return _rate(1536, torch.float32, "cpu")  # The CPU has no arithmetic for float16.


@functools.cache
def _gpu_peak(dtype, precision):
    torch.backends.cuda.matmul.allow_tf32 = precision == "fast"
    return _rate(8192, getattr(torch, dtype), "cuda")


def _rate(side, dtype, device):
    a, b, c = torch.randn(3, side, side, dtype=dtype, device=device)
    calls = {"BLAS": lambda: torch.matmul(a, b, out=c)}
    times = timing.replay(calls, repeats=2) if device == "cuda" else timing.race(calls, 1, 0.15)
    return 2 * side**3 / times["BLAS"] / 1e9
