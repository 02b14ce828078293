"""Launch kernels_cuda/gemm/conv_gemm_patch.cu, the tensor-core GEMM for few input channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel, tensor_slowness
from opkernels._kernels.conv.layout import padded
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda import tensor_cores
from opkernels.conv_gemm.cuda.tensor_cores import SLICE, Panel

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

# Each entry gives a tile's pixels and output channels, and the blocks per SM that registers allow.
TILES = [(128, 16, 5), (256, 16, 4), (64, 32, 5), (128, 32, 4), (128, 64, 3), (256, 32, 3)]
COLUMNS, THREADS = 16, 128
BATCH, MAX_BATCH = 5, 7  # units that a thread loads together; more, if they are a whole patch


class Arguments(NamedTuple):
    src: launcher.Src
    layer: tensor_cores.TensorLayer
    reads_channels_last: bool
    slices: int  # slices in a window
    height: Divisor  # Each plane of the patch is `height` by `width` pixels.
    width: Divisor
    units: Divisor  # units in a pixel
    across: Divisor  # tiles across an image
    down: Divisor  # tiles down an image


@dataclass(frozen=True, repr=False)
class Gemm(CudaKernel):
    height: int
    width: int
    blocks: int
    cost_key, dtypes = "patch", launcher.DTYPES
    takes_planar_source = takes_volumes = takes_borders = True

    @property
    def name(self) -> str:
        return f"gemm_patch_{self.height}x{self.width}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return COLUMNS, self.width, 4

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem
        if self._shared_bytes(p) > traits.shared_bytes:
            return "its weights and its patch of inputs do not fit in shared memory"
        rows = p.z.padded * (p.y.padded + self._patch(p)[0])
        if rows * p.x.padded * p.src_pixel_stride >= 2**31:
            return "it takes images of fewer than 2**31 elements"
        return tensor_cores.refusal(p, traits, _slices(p))

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        rounds = ceil_div(self._tiles(p) * self._columns(p), traits.processors)
        turns, slices = ceil_div(rounds, self._occupancy(p, traits)), _slices(p)
        area, units = self.height * self.width, self._patch_units(p)
        products = slices * area * tensor_cores.products(p) * tensor_slowness(traits)
        batches, weights = self._batches(p), slices * tensor_cores.slice_bytes(p, self.width)
        # The pixels that a warp reads lie `stride * units` units apart, which can cause bank
        # conflicts.
        conflicts = max(math.gcd(p.x.stride * _units(p), 16) // 4, 1)
        loads = rounds * units * min(p.group_in, _unit_channels(p.dtype.itemsize))
        # In NCHW, this estimates the share of a warp's loads that fall in other planes.
        apart = min(_units(p) - 1, 16) / 16 * (not p.reads_channels_last)
        return {
            "serial": {
                "launch": 1,
                "planes": loads * apart,
                "weights": weights * min(rounds, self._occupancy(p, traits)),
            },
            "issue": {
                "tile": rounds,
                "products": rounds * products,
                "reads": rounds * slices * self.height * conflicts,
                "batches": rounds * batches,
                "loads": loads,
            }
            | tensor_cores.epilogue(p, "issue", rounds * area),
            "chain": {
                "turn": turns,
                "batch": turns * batches,
                "slice": turns * slices,
                "own": turns * products,
            }
            | tensor_cores.epilogue(p, "chain", turns * area),
            "memory": costs.memory(p, traits),
        }

    def sources(self, problem: Problem) -> Iterator[Source]:
        return (self._source(problem, form) for form in tensor_cores.formats(problem))

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, columns = problem, self._columns(problem)
        form, layer = tensor_cores.tensor_layer(p, param, device, self._panel, _by_unit, p.x.out)
        most = max(self._occupancy(p, device.traits) * device.traits.processors // columns, 1)
        blocks = min(self._tiles(p), most) * columns
        launch = device.launcher(
            self._source(p, form), blocks, THREADS, self._shared_bytes(p), dependent=True
        )
        across, down = map(divisor, self._grid(p))
        height, width, units = map(divisor, (*self._patch(p), _units(p)))
        sizes = p.reads_channels_last, _slices(p), height, width, units
        return launcher.single(launch, Arguments(PER_CALL, layer, *sizes, across, down))

    def _grid(self, p: Problem) -> tuple[int, int]:
        """Return the number of tiles across and down an image."""
        return ceil_div(p.x.out, COLUMNS), ceil_div(p.y.out, self.height // COLUMNS)

    def _tiles(self, p: Problem) -> int:
        across, down = self._grid(p)
        return p.planes * across * down

    def _columns(self, p: Problem) -> int:
        return p.groups * ceil_div(p.group_out, self.width)

    def _patch(self, p: Problem) -> tuple[int, int]:
        lines = self.height // COLUMNS
        return (lines - 1) * p.y.stride + p.y.reach, (COLUMNS - 1) * p.x.stride + p.x.reach

    def _patch_units(self, p: Problem) -> int:
        return p.z.taps * math.prod(self._patch(p)) * _units(p)

    def _is_one_batch(self, p: Problem) -> bool:
        """Return whether a thread has the registers to keep its places in the patch."""
        is_picture = p.is_plain and not p.is_volume and p.dtype.itemsize < 4 and p.group_in < 4
        most = MAX_BATCH if self.blocks <= 3 else BATCH if self.blocks == 4 else 0
        return is_picture and not p.adds_bytes and self._patch_units(p) <= most * THREADS

    def _batch(self, p: Problem) -> int:
        """Return the units that a thread holds. An odd number lets more layers share a build."""
        return ceil_div(self._patch_units(p), THREADS) | 1 if self._is_one_batch(p) else BATCH

    def _batches(self, p: Problem) -> int:
        return ceil_div(self._patch_units(p), self._batch(p) * THREADS)

    def _shared_bytes(self, p: Problem) -> int:
        weights = _slices(p) * (tensor_cores.slice_bytes(p, self.width) + 4 * SLICE // _unit(p))
        return weights + self._patch_units(p) * _unit(p)

    def _blocks(self, p: Problem) -> int:
        """Return the blocks per SM that registers allow."""
        needs_more = tensor_cores.is_tf32x3(p) or p.adds_bytes
        return self.blocks - (needs_more and self.height * self.width > 4096)

    def _occupancy(self, p: Problem, traits: Traits) -> int:
        return min(self._blocks(p), (traits.shared_bytes + 1024) // (self._shared_bytes(p) + 1024))

    @property
    def _panel(self) -> Panel:
        return Panel(self.width, self.width)

    def _source(self, p: Problem, form: str) -> Source:
        return self._panel.source(
            "gemm/conv_gemm_patch.cu", p, form, BM=self.height, BLOCKS=self._blocks(p),
            UNIT=_unit(p), BATCH=self._batch(p), ONE_BATCH=self._is_one_batch(p),
            LOADED=min(p.group_in, _unit_channels(p.dtype.itemsize)),
        )  # fmt: skip


def _by_unit(taps: np.ndarray, itemsize: int) -> np.ndarray:
    """Order the depth as the kernel reads its inputs.

    A thread reads 8 bytes, which `mma` treats as four bytes in each half of the slice.
    """
    units = padded(taps, _unit_channels(itemsize))
    slices = padded(units.ravel(), SLICE // itemsize).reshape(-1, 4, 2, 4 // itemsize)
    return slices.swapaxes(1, 2).ravel()


def _unit_channels(itemsize: int) -> int:
    """A pixel's channels are padded to whole units, which have this many."""
    return min(8 // itemsize, 4)


def _unit(p: Problem) -> int:
    return _unit_channels(p.dtype.itemsize) * p.dtype.itemsize


def _units(p: Problem) -> int:
    return ceil_div(p.group_in, _unit_channels(p.dtype.itemsize))


def _slices(p: Problem) -> int:
    return ceil_div(p.taps * _units(p) * _unit(p), SLICE)


KERNELS = tuple(Gemm(*tile) for tile in TILES)
