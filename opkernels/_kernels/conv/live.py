"""Live weights are given with each call, and are packed by a kernel just before they are used.

A kernel is prepared as usual, from a Param in which each weight holds its own place in the caller's
array. Each constant that the kernel asks for then gets a packer instead of values.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._core import dtypes
from opkernels._core.device import Accelerator, Device
from opkernels._core.dtypes import FLOAT64, DType
from opkernels._core.kernel import Launch, supporting
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv.cpu import pack
from opkernels._kernels.conv.layout import PADDING, Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

MAX_WEIGHTS = 2**31 - 1  # Their places are int32.
GROUP = 256


def places(spec: TensorSpec) -> np.ndarray:
    """Number an array's elements from 1, so that a zero which is added later stays a zero."""
    return np.arange(1, math.prod(spec.shape) + 1, dtype=np.int32).reshape(spec.shape)


class Packer(NamedTuple):
    name: str  # of what it packs: "weight" or "bias"
    launch: Launch
    packed: Array


class Weights:
    """These live weights have a spec for each name. `used` collects the packers of one launch.

    Its launches share the packed arrays, so they must all run in order, on the stream of `like`.
    """

    def __init__(self, specs: dict[str, TensorSpec], device: Device, like: Array) -> None:
        self._specs, self._device, self.used = specs, device, list[Packer]()
        self._like = device.empty((1,), like.dtype, like)

    def constant(self, name: str, layout: Layout, rounding: DType) -> Array:
        """Return the array that will be packed. The layout's tables hold offsets."""
        packed = self._device.empty(layout.shape, np.dtype(layout.dtype), self._like)
        self.used.append(
            Packer(name, packer(layout, self._specs[name], rounding, self._device), packed)
        )
        return packed


class LiveParam(Param):
    _live: Weights
    _offsets: dict[str, tuple[np.ndarray, np.ndarray]]  # of each row, and within a row
    _packers: dict[Hashable, list[Packer]]

    def __init__(self, numbered: Param, live: Weights) -> None:
        offsets, fields = {}, numbered.__getstate__()
        for name in "weight", "bias":
            if (array := getattr(numbered, name)) is not None:
                first = array.reshape(len(array), -1).min(1).astype(np.int64)
                offsets[name] = first - 1, array[0] - first[0]
                fields[name] = np.broadcast_to(np.float32(0), array.shape)
        self._freeze(**fields, _live=live, _offsets=offsets, _packers={})

    def _constant(self, device: Device, name: str, layout: Layout, p: Problem) -> Array:
        rows, depth = self._offsets[name]
        depth = np.ravel(depth.swapaxes(0, 1) if p.folded and name == "weight" else depth)
        rows, depth = (
            np.where(table == PADDING, table, at[table]).astype(np.int32)
            for table, at in [(layout.rows, rows), (layout.depth, depth)]
        )
        rounding = p.dtype if name == "weight" else dtypes.of(layout.dtype)
        return self._live.constant(name, layout._replace(rows=rows, depth=depth), rounding)

    def _pack(self, key: Hashable, make: Callable[[], Any]) -> Any:
        used = self._live.used
        if key in self._packed:
            used.extend(self._packers[key])
        else:
            first, self._packed[key] = len(used), make()
            self._packers[key] = used[first:]
        return self._packed[key]


def choose(kernels: Iterable[Any], p: Problem, device: Device) -> Any:
    """Return the kernel that is cheapest with its packing."""
    packing = [k for k in kernels if k.packing_cost(p) is not None]
    able: list[Any] = supporting(packing, p, device.kind, device.traits)
    return min(able, key=lambda k: k.cost(p, device.traits) + k.packing_cost(p))


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    rows: Annotated[Array, CType.pointer("const int")]
    depth: Annotated[Array, CType.pointer("const int")]
    items: Index
    steps: Index
    blocks: Index  # A
    width: Index  # B
    lanes: Index  # the work-items that share a block's rows


def source(kind: str, layout: Layout, src: DType, rounding: DType) -> Source:
    (_, halves, run), dst = layout.depth.shape, dtypes.of(layout.dtype)
    return Source.of(
        f"gemm/pack{SUFFIXES[kind]}", SRC=src, DST=dst, ELEMENT=rounding, HALVES=halves, RUN=run,
        TF32_PARTS=layout.tf32_parts, DOUBLES=FLOAT64 in (src, dst),
    )  # fmt: skip


def packer(layout: Layout, src: TensorSpec, rounding: DType, device: Device) -> Launch:
    """Return the launch that packs `src`, for a layout whose tables hold offsets into it."""
    if not isinstance(device, Accelerator):
        return pack.launch(layout, src, rounding)
    panels, steps, _, a, c, b, _ = layout.shape
    lanes = 1 if device.is_cpu else b
    rows, depth = (device.constant(np.ascontiguousarray(t, np.int32)) for t in layout[:2])
    items = panels * steps * a * c * lanes
    arguments = Arguments(PER_CALL, PER_CALL, rows, depth, items, steps, a, b, lanes)
    bind = device.binder(source(device.kind, layout, src.dtype, rounding), items, GROUP, arguments)
    return Launch(lambda src, dst, workspace: bind(dst, src))
