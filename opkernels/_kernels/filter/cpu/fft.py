"""This module launches fft_kernel.py, and transforms the weights."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from opkernels._backends.cpu import abi as native
from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import LANES
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu, aligned_empty
from opkernels._core.kernel import Launch
from opkernels._core.pipeline import DST, SRC, Stage, pipeline
from opkernels._kernels.conv.stages import MAX_WORKSPACE
from opkernels._kernels.fft import roots
from opkernels._kernels.filter import spectra
from opkernels._kernels.filter.cpu import abi, launcher
from opkernels._kernels.filter.problem import Problem
from opkernels._kernels.filter.reference import saturation

KERNELS = f"{__package__}.fft_kernel"
_twiddles = functools.lru_cache(4)(roots.for_vectors)


class Fft(spectra.Spectral):
    device, name, level_cost, least_cost = "cpu", "filter_fft", 3, 1e6

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        p, (isa, threads, _) = problem, device.traits
        tiling, dtype, guarded = spectra.Tiling.of(p), spectra.precision(p), spectra.is_guarded(p)
        steps = tuple(side - axis.taps + 1 for side, axis in zip(tiling.sides, p.axes, strict=True))
        source, sides = launcher.source(p, isa, dtype, steps), np.array(tiling.sides, np.int64)
        convolver = compiler.function(f"{KERNELS}:convolver", isa, dtype)
        arguments = abi.Spectra(
            source, sides, tiling.size // 2,
            *_twiddles(tiling.size // 2, 4 * LANES[isa] // dtype.itemsize, dtype.numpy), None,
            np.array([spectra.noise(p), p.settings.delta, *saturation(p)]), p.has_whole_weights,
            convolver, tiling.size * dtype.itemsize + 256,
        )  # fmt: skip
        weights = aligned_empty((tiling.size,), dtype.numpy)
        weights[:] = 0
        box = weights[: math.prod(tiling.sides)].reshape(tiling.sides)
        box[tuple(slice(axis.taps) for axis in p.axes)] = spectra.flipped_weights(p)
        compiler.finish()
        transform = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(arguments.convolve)
        transform(native.pack(arguments), native.address(weights))

        kernel = compiler.function(
            f"{KERNELS}:tiles", isa, dtype, p.result.dtype, p.truncates, guarded
        )
        tasks = p.outer * math.prod(tiling.counts) * p.inner
        threads = min(threads, max(MAX_WORKSPACE * 3 // 4 // arguments.share, 1))
        arguments = arguments._replace(weights=weights)
        parallel = Parallel(kernel, arguments, tasks, threads, loads=tasks * tiling.size // threads)
        launch = Launch(parallel.bind, arguments.share * parallel.threads)
        if not guarded:
            return launch
        repair = launcher.Lines().prepare(p, param, device, repairs=True)
        return pipeline([Stage(launch, SRC, DST), Stage(repair, SRC, DST)], device)
