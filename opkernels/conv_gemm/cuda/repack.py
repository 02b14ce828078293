"""Launch kernels_cuda/gemm/channels_last.cu on sources that the GEMMs cannot read in place."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NamedTuple

from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index, Unsigned
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv import costs
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.stages import MAX_WORKSPACE
from opkernels.conv_gemm.cuda.tensor_cores import PIECE

if TYPE_CHECKING:
    from opkernels._backends.cuda.device import CudaDevice

PIXELS, THREADS, RUN = 64, 128, 4


class Arguments(NamedTuple):
    src: Annotated[Array, CType.pointer("const ELEMENT")]
    dst: Annotated[Array, CType.pointer("ELEMENT")]
    images: Index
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
    in_runs = not p.channels_last and p.y.size * p.x.size % RUN == 0
    return Source.of("gemm/channels_last.cu", ELEMENT=p.dtype, RUN=RUN if in_runs else 1)


def launches(p: Problem, multiple: int) -> int:
    """Return the number of launches, including the GEMM's own."""
    return 1 + _is_needed(p, group_bytes(p, multiple))


def cost_features(p: Problem, traits: Traits, multiple: int) -> dict[str, float]:
    """Return the serial cost features that `before` adds."""
    size = group_bytes(p, multiple)
    needed = _is_needed(p, size)
    return {"repack": needed, "repacked": needed * _blocks(p, size) * costs.relative_time(traits)}


def refusal(p: Problem, multiple: int) -> str | None:
    """Return why a volume cannot be repacked in slabs that fit the workspace, or None."""
    size = group_bytes(p, multiple)
    if not (p.is_volume and _is_needed(p, size)) or p.z.size <= (room := _planes_held(p, size)):
        return None
    if p.border != "zeros" or room < p.z.reach or max(p.z.before, p.z.after) >= p.z.reach:
        return "a copy of its source as channels-last would take too much memory"
    return None


def before(
    prepare: Callable[[Problem], Launch], p: Problem, multiple: int, device: "CudaDevice"
) -> Launch:
    """Return the launch, preceded if necessary by a repack to NHWC with groups of `group_bytes`.

    Volumes are repacked and multiplied in slabs, which bounds the workspace.
    """
    size = group_bytes(p, multiple)
    if not _is_needed(p, size):
        return prepare(p)
    area, out_area, steps = p.y.size * p.x.size, p.y.out * p.x.out, _steps(p)
    out_steps = (
        p.z.out * out_area * p.out_pixel_stride,
        p.out_pixel_stride if p.channels_last else 1,
    )
    slabs, launch_for = [], functools.cache(prepare)
    for part, image, plane, out_plane in _slabs(p, size):
        start = image * steps[0] + plane * area * steps[2]
        out_start = image * out_steps[0] + out_plane * out_area * out_steps[1]
        repack = _repacker(p, part, size, device)
        slabs.append((repack, launch_for(part), start, out_start, part))

    def bind(
        src: Array, dst: Array, workspace: Array, residual: Array = None
    ) -> Callable[[], None]:
        calls: list[Callable[[], object]] = []
        for repack, launch, start, out_start, _ in slabs:
            at, spec = out_start * p.dtype.itemsize, TensorSpec((1,), p.dtype)
            own, added = (
                a if a is None or not at else device.part(a, at, spec) for a in (dst, residual)
            )
            first = device.part(src, start * p.dtype.itemsize, spec) if start else src
            calls += repack.bind(first, workspace, None), launch.bind(workspace, own, None, added)
        return in_sequence(*calls)

    planes = max(part.batch * part.z.size for *_, part in slabs)
    return Launch(bind, workspace=planes * area * p.groups * size)


def launch(p: Problem, multiple: int, device: "CudaDevice") -> Launch:
    """Return the launch that repacks a problem's whole source."""
    return _repacker(p, p, group_bytes(p, multiple), device)


def _steps(p: Problem) -> tuple[int, int, int]:
    """Return the source's strides between images, channels and pixels."""
    volume, stride = p.z.size * p.y.size * p.x.size, p.src_pixel_stride
    return (volume * stride, 1, stride) if p.channels_last else (volume * stride, volume, 1)


def _repacker(p: Problem, part: Problem, size: int, device: "CudaDevice") -> Launch:
    pixels, (image, channel, pixel) = part.z.size * p.y.size * p.x.size, _steps(p)
    arguments = Arguments(
        PER_CALL, PER_CALL, part.batch, pixels, image, channel, pixel, p.groups, p.group_in,
        size // p.dtype.itemsize,
    )  # fmt: skip
    bind = device.binder(source(p), _blocks(part, size) * THREADS, THREADS, arguments)
    return Launch(lambda src, dst, workspace: bind(src, dst))


def _slabs(p: Problem, size: int) -> Iterator[tuple[Problem, int, int, int]]:
    """Yield each slab's problem, its first image, and its first plane of the source and result."""
    z, room = p.z, _planes_held(p, size)
    if not p.is_volume or z.size <= room:
        images = room // z.size if p.is_volume else p.batch
        for image in range(0, p.batch, images):
            yield replace(p, batch=min(images, p.batch - image)), image, 0, 0
        return
    count = ceil_div(z.out, ceil_div(z.out, (room - z.reach) // z.stride + 1))
    for image, first in itertools.product(range(p.batch), range(0, z.out, count)):
        start = first * z.stride - z.before
        end = start + (min(count, z.out - first) - 1) * z.stride + z.reach
        inside = range(max(start, 0), min(end, z.size))
        own = z._replace(size=len(inside), before=inside.start - start, after=end - inside.stop)
        yield replace(p, batch=1, z=own, result_planes=z.out), image, inside.start, first


def _planes_held(p: Problem, size: int) -> int:
    return MAX_WORKSPACE // 2 // (p.y.size * p.x.size * p.groups * size)


def _is_needed(p: Problem, size: int) -> bool:
    return not p.channels_last or size != p.group_in * p.dtype.itemsize


def _blocks(p: Problem, size: int) -> int:
    warps = ceil_div(p.z.size * p.y.size * p.x.size, PIXELS) * ceil_div(p.groups * size, 2 * PIECE)
    return ceil_div(32 * p.batch * warps, THREADS)
