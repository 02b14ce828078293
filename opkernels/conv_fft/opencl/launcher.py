"""Launch the FFT convolution for OpenCL, which is kernels_cl/conv/conv_fft*.cl."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opkernels._backends.opencl.arguments import Local, Region, scalar
from opkernels._backends.opencl.traits import Traits
from opkernels._core import structs
from opkernels._core.dtypes import FLOAT32
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.structs import Index, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, stages
from opkernels._kernels.conv.opencl import kernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.fft import roots
from opkernels.conv_fft import guard, limits
from opkernels.conv_fft.tiling import Side, Tiling

if TYPE_CHECKING:
    from opkernels._backends.opencl.device import OpenClDevice

# An FFT has 2^levels complex points.
LEVELS = {kernel.CPU: (8, 11, 13, 15), kernel.GPU: (9, 11, 12)}
BAND_POINTS = 32  # See spectra.clh.
BOX_BYTES = 16  # This is the size of the kernel's Box, an int4.
# On a CPU, a batch's workspace is limited to CACHE_BYTES, or to MIN_TILES tiles if that is more.
CACHE_BYTES, MIN_TILES = 3 << 20, 8


class Tiles(NamedTuple):
    y: Side
    x: Side
    cell_bits: int  # A tile has 2^cell_bits cells.
    column_bits: int  # A tile is 2^column_bits pixels wide.
    direct: bool  # This says whether to recompute every output by direct convolution.
    inputs_start: Index


class Survey(NamedTuple):
    """A survey describes the magnitudes in a tile, for the guard.

    The inverse transforms' surveys come first, and the forward ones' start at `inputs_start`.
    """

    mean: float
    peak: float
    is_whole: bool


class GuardSizes(NamedTuple):
    y: Side
    x: Side
    segments: guard.Segments
    inputs_start: Index
    work_groups: Unsigned  # for each tile


class Sizes(NamedTuple):
    """These are the dimensions of the complex GEMMs in conv_fft_product.cl."""

    tiles: Unsigned
    groups: Unsigned
    terms: Unsigned
    outs: Unsigned
    bands: Unsigned


@dataclass(frozen=True, repr=False)
class OverlapSave(kernel.OpenClKernel):
    schedule: str
    levels: int
    algorithm, dtypes = "fft", (FLOAT32,)
    takes_volumes = takes_borders = folds_volumes = True

    @property
    def name(self) -> str:
        return f"fft_{self.schedule}_{2 * self.points}"

    @property
    def points(self) -> int:
        return 1 << self.levels

    @property
    def lanes(self) -> int:
        return 1 if self.on_gpu else 8

    @property
    def register_tile(self) -> tuple[int, int]:
        """Return how many tiles and output channels a work-item of the product accumulates."""
        return (4, 4) if self.on_gpu else (2, 2)

    @property
    def tile(self) -> tuple[int, int, int]:
        return 1 << (self.levels + 1) // 2, self.register_tile[1], 2

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (None, 1, 1), "x": (None, 1, 1)}

    @property
    def min_local_bytes(self) -> int:
        return 8 * self.points + 2 * BOX_BYTES  # The survey's scratch is no larger than a box.

    def largest_buffer(self, p: Problem, traits: Traits) -> int:
        tiling = self._tiling(p)
        return max(tiling.weight_bytes(p), self._tile_bytes(p, tiling))

    def packing_cost(self, problem: Problem) -> None:
        return None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p, tiling = problem, self._tiling(problem)
        if p.batch * tiling.tiles * p.groups * p.group_out >= 2**31:
            return "the result has too many tiles for 32-bit indices"
        if problem.guarded and not problem.is_plain:
            return "the guard of FFT's accuracy takes only zeros as padding"
        return limits.refusal(p, tiling.weight_bytes(p))

    def launches(self, p: Problem, traits: Traits) -> int:
        tiling = self._tiling(p)
        batches = ceil_div(p.batch * tiling.tiles, self._batch(p, tiling, traits))
        return (1 if p.group_in * tiling.pieces == 1 else 3 * batches) + p.guarded

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        tiling = self._tiling(p)
        tiles, terms = p.batch * p.groups * tiling.tiles, p.group_in * tiling.pieces
        forward, inverse = tiles * (p.group_out if terms == 1 else terms), tiles * p.group_out
        batches = self.launches(p, traits) // 3
        squares = ceil_div(tiles, self.register_tile[0]) * ceil_div(
            p.group_out, self.register_tile[1]
        )
        apart_in, apart_out = (
            min(p.groups * n - 1, 16) ** 0.5 * p.channels_last for n in (p.group_in, p.group_out)
        )
        each = {
            "spectra": (forward + inverse) * (terms > 1),
            "products": squares * terms * (terms > 1),
            "filters": tiling.filters(p) * max(batches, 1),
            "apart": forward * apart_in + inverse * apart_out,
        }
        if not self.on_gpu:
            each |= {"forward": forward, "levels": (forward + inverse) * self.levels}
            each["beyond"] = (forward + inverse) * max(self.levels - 11, 0)
            fixed = {"launch": 1, "launches": batches, "written": p.dst.nbytes}
            return {"serial": fixed | {name: n * self.points for name, n in each.items()}}
        rounds = ceil_div(forward, traits.processors) + ceil_div(inverse, traits.processors)
        fixed = {"launch": 1, "launches": batches, "latency": terms * batches, "tile": self.points}
        counts = {name: n * self.points * costs.relative_time(traits) for name, n in each.items()}
        return {
            "serial": fixed | counts | {"transforms": rounds * self.points, "rounds": rounds},
            "memory": costs.memory(p, traits),
        }

    def cost(self, problem: Problem, traits: Traits) -> float:
        weight_bytes = self._tiling(p := problem.as_planes()).weight_bytes(p)
        return super().cost(problem, traits) * limits.penalty(problem, weight_bytes)

    def prepare(self, problem: Problem, param: Param, device: "OpenClDevice") -> Launch:
        p, tiling = problem.as_planes(), self._tiling(problem.as_planes())
        transforms = self._transforms(p, param, device)
        if not p.guarded:
            return transforms
        tables = param._pack(
            ("guard", device), lambda: list(map(device.constant, guard.tables(p, param)))
        )
        width, (outputs, inputs) = 1 if self.on_gpu else 16, tiling.surveys(p)
        source = self._source("conv/conv_fft_guard.cl", p, device.traits, WIDTH=width)
        group = device.group_size(source, 128 if self.on_gpu else 1)
        strips = ceil_div(tiling.y.step, guard.STRIP_ROWS) * ceil_div(tiling.x.step, width)
        groups = ceil_div(strips, group)
        sizes = GuardSizes(tiling.y, tiling.x, guard.Segments.of(p), outputs, groups)
        fixed = *kernel.repairable_layer(p, param, device, 1), *tables, structs.pack(sizes)
        launch = device.launcher(source, outputs * groups * group, *fixed, group=group)

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            surveys = Region.within(workspace, transforms.workspace)
            return in_sequence(
                transforms.bind(src, dst, workspace, None, surveys),
                functools.partial(launch, device.queue(src), (dst,), (src, residual, surveys)),
            )

        each = len(structs.pack(Survey(0, 0, False)))
        return Launch(bind, transforms.workspace + each * (outputs + inputs))

    def _transforms(self, p: Problem, param: Param, device: "OpenClDevice") -> Launch:
        """Prepare the convolution itself. If it is guarded, `bind` also takes the surveys."""
        tiling, traits = self._tiling(p), device.traits
        factors, filters = param._pack(
            (self, *tiling.key, device),
            lambda: [device.constant(a) for a in (self._roots(), self._filters(p, param, tiling))],
        )
        layer = kernel.repairable_layer(p, param, device, 1)
        cell_bits = self.levels - self.lanes.bit_length() + 1
        sides, inputs_start = (tiling.y, tiling.x), tiling.surveys(p)[0]
        shape = structs.pack(
            Tiles(*sides, cell_bits, tiling.column_bits, p.few_products, inputs_start)
        )
        tiles, terms = p.batch * tiling.tiles, p.group_in * tiling.pieces

        def transform(forward: bool, inverse: bool, count: int, *fused: Any) -> Callable[..., None]:
            flags = {"FORWARD": forward, "INVERSE": inverse, "GUARDED": p.guarded}
            source = self._source("conv/conv_fft.cl", p, traits, WIDTH=self.lanes, **flags)
            group = device.group_size(source, min(self.points // 8, 256) if self.on_gpu else 1)
            fixed = *layer, *fused, factors, shape, Local(8 * self.points)
            return device.launcher(source, count * p.groups * group, *fixed, group=group)

        if terms == 1:
            launch = transform(True, True, tiles * p.group_out, filters)
            return Launch(
                lambda src, dst, workspace, residual, *surveys: functools.partial(
                    launch, device.queue(src), (*surveys, dst), (src, residual), scalar(0)
                )
            )

        @functools.cache
        def launches(count: int) -> tuple[Callable[..., None], ...]:
            return (
                transform(True, False, count * terms),
                self._product(p, count, terms, filters, device),
                transform(False, True, count * p.group_out),
            )

        most, spectrum = self._batch(p, tiling, traits), 8 * self.points * p.groups
        batches = [
            (scalar(first), launches(min(most, tiles - first))) for first in range(0, tiles, most)
        ]
        starts = 0, most * spectrum * terms, most * spectrum * (terms + p.group_out)

        def bind(
            src: Array, dst: Array, workspace: Array, residual: Array, *surveys: Region
        ) -> Callable[[], None]:
            inputs, outputs, boxes = (Region.within(workspace, start) for start in starts)
            queue = device.queue(src)

            def run() -> None:
                for first, (forward, product, inverse) in batches:
                    forward(queue, (inputs, boxes, *surveys, dst), (src, None), first)
                    product(queue, (outputs,), (inputs,))
                    inverse(queue, (outputs, boxes, *surveys, dst), (src, residual), first)

            return run

        return Launch(bind, workspace=most * self._tile_bytes(p, tiling))

    def _product(
        self, p: Problem, tiles: int, terms: int, filters: Any, device: "OpenClDevice"
    ) -> Callable[..., None]:
        (down, across), bands = self.register_tile, self.points // BAND_POINTS
        run = 1 if self.on_gpu else BAND_POINTS // self.lanes
        source = Source.of(
            "conv/conv_fft_product.cl", WIDTH=self.lanes, TILES=down, OUTS=across, RUN=run
        )
        squares = p.groups * ceil_div(tiles, down) * ceil_div(p.group_out, across)
        items, sizes = squares * self.points // self.lanes // run, (p.groups, terms, p.group_out)
        return device.launcher(
            source,
            items,
            filters,
            structs.pack(Sizes(tiles, *sizes, bands)),
            group=128 if self.on_gpu else 1,
        )

    def _tiling(self, p: Problem) -> Tiling:
        return Tiling.of(p, self.levels, self.lanes.bit_length() - 1)

    def _tile_bytes(self, p: Problem, tiling: Tiling) -> int:
        """Return the bytes of workspace that one tile needs."""
        terms = p.group_in * tiling.pieces
        return (
            p.groups * (8 * self.points * (terms + p.group_out) + BOX_BYTES * terms) * (terms > 1)
        )

    def _batch(self, p: Problem, tiling: Tiling, traits: Traits) -> int:
        size, room = self._tile_bytes(p, tiling) or 1, traits.buffer_bytes // 4
        if not self.on_gpu:
            room = min(room, max(CACHE_BYTES, MIN_TILES * size))
        return stages.batch_of(p.batch * tiling.tiles, size, room)

    def _roots(self) -> np.ndarray:
        """Return the twiddle factors in the layout that kernels_cl/conv/fft.clh describes."""
        w = roots.factors(self.points)
        nodes = np.stack([w[: self.points // 4], w[: self.points // 2 : 2], w[::4], w[2::4]])
        return np.stack([nodes.real, nodes.imag], 1).astype(np.float32)

    def _filters(self, p: Problem, param: Param, tiling: Tiling) -> np.ndarray:
        """Pack the filters' spectra in the layout that kernels_cl/conv/spectra.clh describes.

        For the CPU schedule, each 8×8 block of points is transposed, as the FFT leaves it.
        """
        lanes, bands = self.lanes, self.points // BAND_POINTS
        packed = np.empty((bands, tiling.filters(p), BAND_POINTS // lanes, 2, lanes), np.float32)
        for part, leaves in tiling.spectra(p, param):
            squares = leaves.reshape(-1, lanes, lanes).swapaxes(1, 2)
            cells = squares.reshape(len(leaves), bands, -1, lanes).swapaxes(0, 1)
            packed[:, part, :, 0], packed[:, part, :, 1] = cells.real, cells.imag
        return packed


KERNELS = tuple(OverlapSave(s, levels) for s, each in LEVELS.items() for levels in each)
