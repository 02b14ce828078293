"""This module has what the two kernels that sum a weight gradient on tensor cores share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from opkernels._backends.cuda.traits import Traits
from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv.cuda.formats import PIECE
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._kernels.conv.stages import MAX_WORKSPACE
from opkernels.conv_gemm.cuda import repack
from opkernels.conv_grad_weight import splits
from opkernels.conv_grad_weight.param import Gradient, Problem, over_result

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

MAX_SLICES = 2048  # in a block's split, which limits the rounding error


class PartialSums(NamedTuple):
    """`bind` takes the addresses of the sums, the source and the gradient, and gives the launch."""

    bind: Callable[[int, int, int], Callable[[], object]]
    splits: int


@dataclass(frozen=True, repr=False)
class OnTensorCores(Gradient):
    height: int  # output channels
    width: int  # taps and input channels
    device = "cuda"

    @abstractmethod
    def microseconds(self, problem: Problem, traits: Traits) -> float:
        """Estimate the time on an H100 for arrays that are read in place."""

    @abstractmethod
    def partial_sums(self, problem: Problem, device: "CudaDevice", dtype: DType) -> PartialSums:
        """Return the launch for channels-last arrays, which writes sums of this dtype."""

    def is_one_launch(self, problem: Problem, traits: Traits) -> bool:
        """Return whether the kernel has one split, and can round its sums."""
        return False

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        p = problem.layer
        if problem.of_bias or not p.batch:
            return "it takes weights, and a batch that is not empty"
        columns = p.taps * round_up(p.group_in, 64)
        blocks = p.groups * ceil_div(p.group_out, self.height) * ceil_div(columns, self.width)
        sizes = p.pixels, p.batch * p.z.size * p.y.size * p.x.size, blocks * p.pixels // 32
        if max(*sizes, columns) >= 2**31 - 2**20:
            return "it takes fewer than 2**31 pixels, columns and blocks"
        return None

    def cost(self, problem: Problem, traits: Traits) -> float:
        repacked = sum(map(_repacked_bytes, operands(problem.layer)))
        return self.microseconds(problem, traits) + repacked / 1.3e6

    def sources(self, problem: Problem) -> Iterator[Source]:
        yield from (splits.source("cuda", problem), *map(repack.source, operands(problem.layer)))

    def prepare(self, problem: Problem, param: Any, device: "CudaDevice") -> Launch:
        """Take the batch in slabs, so that channels-last copies of it have a bounded size."""
        p = problem.layer
        each = [_repacked_bytes(x) for x in operands(replace(p, batch=1))]
        images = even_part(
            p.batch, max(MAX_WORKSPACE // 2 // sum(each), 1) if any(each) else p.batch
        )
        is_final = images == p.batch and self.is_one_launch(problem, device.traits)
        places, slabs, count = (0, round_up(images * each[0], 256)), [], 0
        for first in range(0, p.batch, images):
            slab = replace(p, batch=min(images, p.batch - first))
            dtype = problem.result_dtype if is_final else FLOAT32
            partial = self.partial_sums(replace(problem, layer=slab), device, dtype)
            copies = [
                _repacked_bytes(x) and repack.launch(x, PIECE, device) for x in operands(slab)
            ]
            slabs.append((first, count, partial, copies))
            count += partial.splits

        def bind(src: Any, sums: Array, workspace: Array) -> Callable[[], None]:
            calls: list[Callable[[], object]] = []
            for first, split, partial, copies in slabs:
                starts = []
                for array, copy, place in zip(src, copies, places, strict=True):
                    own = device.part(array, array.nbytes // p.batch * first, TensorSpec.bytes(1))
                    read = device.part(workspace, place, TensorSpec.bytes(1)) if copy else own
                    calls += [copy.bind(own, read, None)] if copy else []
                    starts.append(read.data.ptr)
                calls.append(partial.bind(sums.data.ptr + 4 * split * problem.weights, *starts))
            return in_sequence(*calls)

        launch = Launch(bind, places[1] + images * each[1])
        return launch if is_final else splits.then_added(launch, count, problem, device)


def can_be_final(problem: Problem) -> bool:
    """Return whether sums need only be rounded to be the result."""
    return problem.has_order_of_sums and problem.result_dtype != FLOAT64


def operands(p: Forward) -> tuple[Forward, Forward]:
    return p, over_result(p)


def padded_channels(p: Forward) -> int:
    """Return the channels of a group in the array that a kernel reads."""
    return repack.group_bytes(p, PIECE) // p.dtype.itemsize


def _repacked_bytes(p: Forward) -> int:
    pixels = p.batch * p.z.size * p.y.size * p.x.size
    return (repack.launches(p, PIECE) - 1) * pixels * repack.pixel_bytes(p, PIECE)
