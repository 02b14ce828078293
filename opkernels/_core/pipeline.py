"""A pipeline makes one launch of several, which pass their results on through the workspace."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opkernels._core.device import Device
from opkernels._core.integers import round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.tensor import Array, TensorSpec

ALIGNMENT = 256


class Buffer(NamedTuple):
    """A buffer is a tensor in the workspace. Buffers of one name share their memory."""

    name: str
    spec: TensorSpec
    offset: int = 0  # in bytes


# These two stand for the caller's arrays. With a spec, the first is a part of the source.
SRC, DST = (Buffer(name, TensorSpec.bytes(0)) for name in ("src", "dst"))


class Stage(NamedTuple):
    launch: Launch
    src: Buffer
    dst: Buffer


def pipeline(stages: Sequence[Stage], device: Device) -> Launch:
    sizes: dict[str, int] = {}
    for _, _, (name, spec, _) in stages:
        sizes[name] = max(sizes.get(name, 0), round_up(spec.nbytes, ALIGNMENT))
    *offsets, end = itertools.accumulate(sizes.values(), initial=0)
    starts = dict(zip(sizes, offsets, strict=True))
    scratch = TensorSpec.bytes(max(stage.launch.workspace for stage in stages))

    def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
        def array(buffer: Buffer) -> Array:
            if buffer in (SRC, DST):
                return src if buffer == SRC else dst
            if buffer.name == SRC.name:
                return device.part(src, buffer.offset, buffer.spec)
            return device.part(workspace, starts[buffer.name] + buffer.offset, buffer.spec)

        shared = device.part(workspace, end, scratch) if scratch.nbytes else None
        return in_sequence(*(launch.bind(array(x), array(y), shared) for launch, x, y in stages))

    return Launch(bind, workspace=end + scratch.nbytes)


def chain(launches: Sequence[Launch], between: Sequence[TensorSpec], device: Device) -> Launch:
    """Return the pipeline in which each launch reads the result of the one before."""
    buffers = [SRC, *(Buffer(str(i % 2), spec) for i, spec in enumerate(between)), DST]
    return pipeline(list(map(Stage, launches, buffers, buffers[1:])), device)
