"""Implicit GEMM on Hopper's tensor cores: the launcher of kernels_cuda/conv_gemm_hopper.cu."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels.conv import packing
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.runtime.cuda import driver
from opkernels.runtime.cuda.traits import Traits
from opkernels.runtime.device import Array
from opkernels.runtime.integers import ceil_div, round_up
from opkernels.runtime.kernel import Kernel, Launch, register
from opkernels.runtime.sources import Source

# Pixels by output channels, and how many blocks may share a processor
TILES = [
    (64, 32, 2), (64, 64, 2), (64, 128, 2), (64, 256, 1), (128, 32, 2),
    (128, 64, 1), (128, 96, 1), (128, 128, 1), (192, 128, 1), (256, 64, 1),
]  # fmt: skip
STEP = 64  # input channels in a stage: one 128-byte row of the swizzle
PACK = 8  # channels in 16 bytes, which TMA strides and a thread's stores are multiples of
MAX_STAGES = 16
REPACK = Source.of("channels_last.cu")


@dataclass(frozen=True, repr=False)
class Gemm(Kernel):
    height: int
    width: int
    resident: int
    family, device = "conv", "cuda"
    dtypes = ("float16",)

    @property
    def name(self) -> str:
        return f"gemm_hopper_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.height, self.width, STEP

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.capability == 90 else f"it needs Hopper, not {traits.architecture}"

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if p.groups > 1 and p.group_in % STEP:
            return f"it takes groups only of a multiple of {STEP} input channels"
        if max(p.y.stride, p.x.stride) > 8:
            return "TMA takes strides up to 8"
        lower, upper = _corners(p)
        if not all(-128 <= c <= 127 for c in (*lower, *upper)) or max(p.y.reach, p.x.reach) > 256:
            return "TMA takes windows and padding that reach about 128 pixels at most"
        if max(p.pixels, self._tiles(p), p.batch * p.y.size * p.x.size) >= 2**31 - 2**16:
            return "it takes fewer than 2**31 pixels"
        return None

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Microseconds, fitted to an H100. A step waits for the tensor cores, L2 or latency."""
        tiles, resident = self._tiles(problem), self._resident(problem, traits)
        rounds = max(ceil_div(tiles, traits.processors), 1)
        busy = tiles / rounds / traits.processors
        loading = (self.height + 0.93 * self.width) * (1 + 1.6 * busy) / 1620
        step = max(self.height * self.width / 61000, loading, 0.11 / resident)
        writing = 0.48 + self.height * min(self.width, problem.group_out) / 19000
        return (
            1.3
            + rounds * (_steps(problem) * step + writing / resident)
            + 2 * _needs_repacking(problem)
        )

    def sources(self, problem: Problem) -> Iterable[Source]:
        return self._source, REPACK

    def prepare(self, problem: Problem, param: Param, device: Any) -> Launch:
        p, traits = problem, device.traits
        resident = self._resident(p, traits)
        blocks = min(self._tiles(p), resident * traits.processors)
        stage_bytes = (self.height + self.width) * STEP * 2 + 16  # with its two barriers
        room = (traits.shared_bytes + 1024) // resident - 2048  # less the system's, and alignment
        stages = min(
            room // stage_bytes, MAX_STAGES, max(2, _steps(p) * ceil_div(self._tiles(p), blocks))
        )
        launch = device.launcher(
            self._source, blocks, 2 * self.height + 32, 1024 + stages * stage_bytes, dependent=True
        )

        def upload() -> list[Array]:
            bias, slope = (packing.per_channel(p, v, self.width) for v in (param.bias, param.slope))
            return [device.constant(a) for a in (bias, slope, pack(p, param, self.width))]

        constants = param._pack((Gemm, self.width, device), upload)
        rest = np.append(p.geometry(), np.int32(stages)).tobytes().ljust(88, b"\0")
        channels = round_up(p.groups * p.group_in, PACK)
        shape = (channels, p.x.size, p.y.size, p.batch)

        @functools.lru_cache(16)
        def tensor_map(address: int) -> bytes:
            strides = (p.x.stride, p.y.stride)
            return driver.im2col_map(address, shape, *_corners(p), strides, STEP, self.height)

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            pointers = device.pointers(dst, residual, *constants)
            return functools.partial(launch, tensor_map(src.data.ptr) + pointers + rest)

        return _after_repacking(p, device, bind) if _needs_repacking(p) else Launch(bind)

    def _tiles(self, p: Problem) -> int:
        return ceil_div(p.pixels, self.height) * p.groups * ceil_div(p.group_out, self.width)

    def _resident(self, p: Problem, traits: Traits) -> int:
        """A block that has a processor to itself takes all its shared memory, for a longer ring."""
        return self.resident if self._tiles(p) > traits.processors else 1

    @property
    def _source(self) -> Source:
        return Source.of("conv_gemm_hopper.cu", BM=self.height, BN=self.width, BLOCKS=self.resident)


def pack(p: Problem, param: Param, width: int) -> np.ndarray:
    """(groups, panels, steps, width, STEP): each stage's weights just as they lie in shared memory.

    Rows are ordered so that a thread's sums are neighbouring channels, and swizzled for wgmma.
    """
    weight = packing.rounded_weight(p, param)
    spare_out, spare_in = -p.group_out % width, -p.group_in % STEP
    weight = np.pad(weight.transpose(0, 1, 3, 2), ((0, 0), (0, spare_out), (0, 0), (0, spare_in)))
    weight = weight.reshape(p.groups, -1, width, _steps(p), STEP // PACK, PACK).swapaxes(2, 3)
    row, piece = np.ogrid[:width, : STEP // PACK]
    channel = row // 32 * 32 + row % 8 // 2 * 8 + row % 32 // 8 * 2 + row % 2
    return np.ascontiguousarray(weight[:, :, :, channel, piece ^ row % 8])


def _steps(p: Problem) -> int:
    return p.taps * ceil_div(p.group_in, STEP)


def _corners(p: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How far the first and last windows' corners lie from the image's, as TMA wants them."""
    axes = (p.x, p.y)
    return tuple(-a.before for a in axes), tuple(a.after - a.reach + 1 for a in axes)


def _needs_repacking(p: Problem) -> bool:
    return not p.channels_last or p.groups * p.group_in % PACK > 0


def _after_repacking(p: Problem, device: Any, bind: Callable[..., Callable[[], None]]) -> Launch:
    """A launch that first rewrites the source into the workspace, in the form that TMA takes."""
    pixels, channels = p.y.size * p.x.size, p.groups * p.group_in
    padded = round_up(channels, PACK)
    steps = (1, channels) if p.channels_last else (pixels, 1)
    sizes = np.array([pixels, channels, padded, *steps], np.int64).tobytes()
    repack = device.launcher(REPACK, p.batch * ceil_div(pixels, 32) * ceil_div(padded, 32), 256)

    def bind_both(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
        argument = device.pointers(src, workspace) + sizes
        convolve = bind(workspace, dst, None, residual)

        def run() -> None:
            repack(argument)
            convolve()

        return run

    return Launch(bind_both, workspace=2 * p.batch * pixels * padded)


KERNELS = register(*(Gemm(*tile) for tile in TILES))
