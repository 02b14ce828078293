"""Launch kernels_cuda/gemm/channels_last.cu on sources that the GEMMs cannot read in place."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple

from opkernels._backends.cuda.arguments import packer
from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index, Unsigned
from opkernels._core.tensor import Array
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda.tensor_cores import PIECE

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

SIDE, THREADS = 32, 256


class Arguments(NamedTuple):
    src: Annotated[Array, CType.pointer("const ELEMENT")]
    dst: Annotated[Array, CType.pointer("ELEMENT")]
    pixels: Index
    image_step: Index
    channel_step: Index
    pixel_step: Index
    groups: Unsigned
    group_in: Unsigned
    padded: Unsigned


def group_bytes(p: Problem, multiple: int) -> int:
    """Return the bytes of one group in a pixel, when groups must be a `multiple` of bytes apart."""
    return round_up(p.group_in * p.dtype.itemsize, multiple if p.groups > 1 else PIECE)


def pixel_bytes(p: Problem, multiple: int) -> int:
    """Return the distance between the pixels that the GEMM reads, whether repacked or in place."""
    size = group_bytes(p, multiple)
    return p.groups * size if _is_needed(p, size) else p.src_pixel_stride * p.dtype.itemsize


def source(p: Problem) -> Source:
    return Source.of("gemm/channels_last.cu", ELEMENT=p.dtype)


def launches(p: Problem, multiple: int) -> int:
    """Return the number of launches, including the GEMM's own."""
    return 1 + _is_needed(p, group_bytes(p, multiple))


def cost_features(p: Problem, traits: Traits, multiple: int) -> dict[str, float]:
    """Return the serial cost features that `before` adds."""
    size = group_bytes(p, multiple)
    needed = _is_needed(p, size)
    return {"repack": needed, "repacked": needed * _blocks(p, size) * costs.relative_time(traits)}


def before(launch: Launch, p: Problem, multiple: int, device: "CudaDevice") -> Launch:
    """Return `launch`, preceded if necessary by a repack to NHWC with groups of `group_bytes`."""
    size = group_bytes(p, multiple)
    if not _is_needed(p, size):
        return launch
    pixels = p.y.size * p.x.size
    steps = (
        pixels * p.src_pixel_stride,
        *((1, p.src_pixel_stride) if p.channels_last else (pixels, 1)),
    )
    padded = size // p.dtype.itemsize
    pack = packer(Arguments(PER_CALL, PER_CALL, pixels, *steps, p.groups, p.group_in, padded))
    repack = device.launcher(source(p), _blocks(p, size), THREADS, dependent=True)

    def bind(
        src: Array, dst: Array, workspace: Array, residual: Array = None
    ) -> Callable[[], None]:
        first = functools.partial(repack, pack(src.data.ptr, workspace.data.ptr))
        return in_sequence(first, launch.bind(workspace, dst, None, residual))

    return Launch(bind, workspace=p.batch * pixels * p.groups * size)


def _is_needed(p: Problem, size: int) -> bool:
    return not p.channels_last or size != p.group_in * p.dtype.itemsize


def _blocks(p: Problem, size: int) -> int:
    channels = p.groups * size // p.dtype.itemsize
    return p.batch * ceil_div(p.y.size * p.x.size, SIDE) * ceil_div(channels, SIDE)
