"""Launch the overlap-save kernels, which are kernels_cuda/conv/conv_fft*.cu."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from opkernels._backends.cuda.arguments import Divisor, address, divisor, packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import FLOAT32
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs, packing, stages
from opkernels._kernels.conv.cuda import launcher
from opkernels._kernels.conv.cuda.kernel import CudaKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.fft import roots
from opkernels.conv_fft import guard, limits
from opkernels.conv_fft.tiling import Side, Tiling

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

LEVELS = (9, 11, 12, 13, 14)
HELD = 16  # points that each thread holds in registers
PRODUCT, PRODUCT_THREADS, PRODUCT_SIDE = Source.of("conv/conv_fft_product.cu"), 128, 4


GUARD_WARPS = 8

Spectra = Annotated[Array, CType.pointer("float2")]
Surveys = Annotated[Array, CType.pointer("Survey")]


class Survey(NamedTuple):
    """A survey describes one warp's part of a tile, for the guard.

    The inverse transforms' surveys come first, and the forward ones' start at `inputs_start`.
    """

    total: float  # Σ |y| for outputs, and Σ |x - rint(x)| for inputs
    peak: float


class Arguments(NamedTuple):
    spectra: Spectra
    surveys: Surveys
    src: launcher.Src
    layer: launcher.Layer
    twiddles: Annotated[Array, CType.pointer("const float2")]
    y: Side
    x: Side
    column_bits: int  # A tile is 2^column_bits pixels wide.
    direct: bool  # whether to sum every output directly
    first: Index  # the launch's first tile
    inputs_start: Index


class GuardArguments(NamedTuple):
    surveys: Surveys
    src: launcher.Src
    layer: launcher.Layer
    filters: Annotated[Array, CType.pointer("const float")]  # See `guard.tables`.
    starts: Annotated[Array, CType.pointer("const int")]
    weights: Annotated[Array, CType.pointer("const float")]  # See `_guard_constants`.
    segments: guard.Segments
    y: Side
    x: Side
    inputs_start: Index
    area: int  # pixels in a tile
    warps: int  # surveys for each tile
    transforms: Unsigned  # tiles times output channels
    strip_warps: Divisor  # The guard has this many warps for each transform.
    channels: Divisor
    group_out: Divisor
    step: Divisor  # outputs across a tile
    across: Divisor  # tiles across an image
    down: Divisor


class ProductArguments(NamedTuple):
    inputs: Annotated[Array, CType.pointer("const float2")]
    outputs: Spectra
    filters: Annotated[Array, CType.pointer("const float2")]
    tiles: int
    groups: int
    terms: int
    outs: int
    points: int


@dataclass(frozen=True, repr=False)
class OverlapSave(CudaKernel):
    levels: int
    cost_key, dtypes = "fft", (FLOAT32,)
    takes_volumes = takes_borders = folds_volumes = True

    @property
    def name(self) -> str:
        return f"fft_{2 * self.points}"

    @property
    def points(self) -> int:
        return 1 << self.levels

    @property
    def warps(self) -> int:
        return self.points // HELD // 32

    @property
    def tile(self) -> tuple[int, int, int]:
        return 1 << (self.levels + 1) // 2, PRODUCT_SIDE, 2

    @property
    def needs(self) -> dict[str, Any]:
        return {"y": (None, 1, 1), "x": (None, 1, 1)}

    def unavailable(self, traits: Traits) -> str | None:
        return (
            "its tile does not fit in shared memory"
            if 8 * self.points > traits.shared_bytes
            else None
        )

    def packing_cost(self, problem: Problem) -> None:
        return None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if (
            problem.batch * self._tiling(problem).tiles * problem.groups * problem.group_out
            >= 2**31
        ):
            return "the result has more tiles than a grid has blocks"
        if self.levels > 12 and not problem.is_plain:
            return "its largest tiles have no registers to spare for a border or a third axis"
        if problem.guarded and not problem.is_plain:
            return "the guard of FFT's accuracy takes only zeros as padding"
        if problem.guarded and self._tiling(problem).surveys(problem)[0] * self.points >= 2**34:
            return "the result has more strips than the guard can number"
        return limits.refusal(problem, self._weight_bytes(problem))

    def launches(self, p: Problem) -> int:
        return len(list(self.sources(p)))

    def cost_features(self, p: Problem, traits: Traits) -> costs.Features:
        tiling = self._tiling(p)
        tiles, terms = p.batch * p.groups * tiling.tiles, p.group_in * tiling.pieces
        counts = [tiles * p.group_out, tiles * (p.group_out if terms == 1 else terms)]
        rounds = sum(ceil_div(blocks, traits.processors) for blocks in counts)
        points = self.points * costs.relative_time(traits)
        staged = (terms > 1) * points
        squares = ceil_div(tiles, PRODUCT_SIDE) * ceil_div(p.group_out, PRODUCT_SIDE)
        strides = [min(p.groups * n, 8) * p.channels_last for n in (p.group_out, p.group_in)]
        return {
            "serial": {
                "launch": 1,
                "launches": terms > 1,
                "latency": terms * (terms > 1),
                "tile": self.points,
                "transforms": rounds * self.points,
                "alone": rounds * self.points * (self.levels == 14),
                "spectra": sum(counts) * staged,
                "products": squares * terms * staged,
                "strided": points * (counts[0] * strides[0] + counts[1] * strides[1]),
            },
            "memory": costs.memory(p, traits, self._weight_bytes(p)),
        }

    def cost(self, problem: Problem, traits: Traits) -> float:
        penalty = limits.penalty(problem, self._weight_bytes(problem.as_planes()))
        return super().cost(problem, traits) * penalty

    def sources(self, problem: Problem) -> Iterator[Source]:
        problem = problem.as_planes()
        if problem.group_in * self._tiling(problem).pieces == 1:
            yield self._source(problem, forward=True, inverse=True)
        else:
            yield self._source(problem, forward=True, inverse=False)
            yield PRODUCT
            yield self._source(problem, forward=False, inverse=True)
        if problem.guarded:
            yield launcher.source("conv/conv_fft_guard.cu", problem)

    def prepare(self, problem: Problem, param: Param, device: "CudaDevice") -> Launch:
        p, tiling = problem.as_planes(), self._tiling(problem.as_planes())
        transforms = self._transforms(p, param, device)
        if not p.guarded:
            return transforms
        filters, starts, weights = param._pack(
            ("guard", device), lambda: list(map(device.constant, _guard_constants(p, param)))
        )
        (y, x, *_), (outputs, inputs) = tiling, tiling.surveys(p)
        warps = ceil_div(ceil_div(y.step, guard.STRIP_ROWS) * x.step, 32)
        blocks, source = ceil_div(outputs * warps, GUARD_WARPS), list(self.sources(p))[-1]
        launch = device.launcher(source, blocks, 32 * GUARD_WARPS, dependent=True)
        arguments = GuardArguments(
            PER_CALL, PER_CALL, launcher.repairable_layer(p, param, device), filters, starts,
            weights, guard.Segments.of(p), y, x, outputs * self.warps, 2 * self.points, self.warps,
            outputs,
            *map(divisor, (warps, p.groups * p.group_out, p.group_out, x.step, x.tiles, y.tiles)),
        )  # fmt: skip
        pack = packer(arguments)

        def bind(src: Array, dst: Array, workspace: Array, residual: Array) -> Callable[[], None]:
            surveys = workspace.data.ptr + transforms.workspace
            return in_sequence(
                transforms.bind(src, dst, workspace, None, surveys),
                functools.partial(launch, pack(surveys, *map(address, (src, dst, residual)))),
            )

        return Launch(bind, transforms.workspace + 8 * self.warps * (outputs + inputs))

    def _transforms(self, p: Problem, param: Param, device: "CudaDevice") -> Launch:
        """Prepare the convolution itself. Its `bind` also takes the address of the surveys."""
        y, x, bits, _ = tiling = self._tiling(p)

        def upload() -> list[Array]:
            twiddles = roots.factors(self.points).astype(np.complex64)
            return [device.constant(a) for a in (twiddles, self._filters(p, param, tiling))]

        twiddles, filters = param._pack((self, *tiling.key, device), upload)
        layer = launcher.repairable_layer(p, param, device)

        def arguments(first: int) -> Arguments:
            return Arguments(
                PER_CALL, PER_CALL, PER_CALL, layer, twiddles, y, x, bits, p.few_products, first,
                inputs_start=tiling.surveys(p)[0] * self.warps,
            )  # fmt: skip

        tiles, terms = p.batch * tiling.tiles, p.group_in * tiling.pieces

        def transform(source: Source, blocks: int) -> Callable[[bytes], None]:
            threads = self.points // HELD
            return device.launcher(source, blocks, threads, 8 * self.points, dependent=True)

        if terms == 1:
            launch = transform(next(self.sources(p)), tiles * p.groups * p.group_out)
            pack = packer(arguments(0))

            def bind_fused(
                src: Array, dst: Array, workspace: Array, residual: Array, surveys: int = 0
            ) -> Callable[[], None]:
                arrays = map(address, (src, dst, residual))
                return functools.partial(launch, pack(address(filters), surveys, *arrays))

            return Launch(bind_fused)

        spectrum = 8 * self.points * p.groups
        most = stages.batch_of(tiles, spectrum * (terms + p.group_out))
        first, _, last, *_ = self.sources(p)

        @functools.cache
        def launches(count: int) -> list[Callable[[bytes], None]]:
            squares = ceil_div(count, PRODUCT_SIDE) * ceil_div(p.group_out, PRODUCT_SIDE)
            blocks = squares * p.groups * self.points // PRODUCT_THREADS
            return [
                transform(first, count * p.groups * terms),
                device.launcher(PRODUCT, blocks, PRODUCT_THREADS, dependent=True),
                transform(last, count * p.groups * p.group_out),
            ]

        counts = {start: min(most, tiles - start) for start in range(0, tiles, most)}
        sizes = p.groups, terms, p.group_out, self.points
        batches = [
            (
                launches(count),
                packer(arguments(start)),
                packer(ProductArguments(PER_CALL, PER_CALL, filters, count, *sizes)),
            )
            for start, count in counts.items()
        ]

        def bind(
            src: Array, dst: Array, workspace: Array, residual: Array, surveys: int = 0
        ) -> Callable[[], None]:
            inputs, outputs = workspace.data.ptr, workspace.data.ptr + most * spectrum * terms
            arrays, steps = (surveys, *map(address, (src, dst, residual))), []
            for (forward, product, inverse), pack, pack_product in batches:
                steps += [
                    functools.partial(forward, pack(inputs, *arrays)),
                    functools.partial(product, pack_product(inputs, outputs)),
                    functools.partial(inverse, pack(outputs, *arrays)),
                ]
            return in_sequence(*steps)

        return Launch(bind, workspace=most * spectrum * (terms + p.group_out))

    def _source(self, p: Problem, forward: bool, inverse: bool) -> Source:
        p = p if inverse else replace(p, activation=None)
        flags = {"FORWARD": forward, "INVERSE": inverse, "GUARDED": p.guarded}
        return launcher.source("conv/conv_fft.cu", p, LEVELS=self.levels, **flags)

    def _tiling(self, p: Problem) -> Tiling:
        return Tiling.of(p, self.levels)

    def _weight_bytes(self, p: Problem) -> int:
        return self._tiling(p).weight_bytes(p)

    def _filters(self, p: Problem, param: Param, tiling: Tiling) -> np.ndarray:
        """Return the filters' spectra, ordered by a point's place in its thread, then by thread."""
        packed = np.empty((tiling.filters(p), HELD, self.points // HELD), np.complex64)
        for part, leaves in tiling.spectra(p, param):
            packed[part] = leaves.reshape(len(leaves), -1, HELD).swapaxes(1, 2)
        return packed


def _guard_constants(p: Problem, param: Param) -> tuple[np.ndarray, ...]:
    """Return the guard's tables, and each segment's weights, padded to SEGMENT_TAPS."""
    filters, starts = guard.tables(p, param)
    weight = packing.rounded_weight(p, param).reshape(-1, p.y.taps, p.x.taps)
    rows = np.minimum(starts[..., :1] + np.arange(guard.SEGMENT_TAPS), p.y.taps - 1)
    return filters, starts, weight[np.arange(len(weight))[:, None, None], rows, starts[..., 1:]]


KERNELS = tuple(map(OverlapSave, LEVELS))
