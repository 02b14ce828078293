"""This module adds up the splits of a weight gradient on a GPU. It launches grad_finish."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT64
from opkernels._core.integers import round_up
from opkernels._core.kernel import Launch, in_sequence
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array, TensorSpec
from opkernels.conv_grad_weight.param import Problem

GROUP = 128


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("DST")]
    sums: Annotated[Array, CType.pointer("const SUM")]
    weights: Index
    splits: int
    taps: int  # With 1, the result keeps the order of the sums.
    ins: int
    team: int  # the threads that share a weight


def source(kind: str, p: Problem) -> Source:
    doubles = FLOAT64 in (p.accumulator, p.result_dtype)
    in_runs = kind == "cuda" and p.has_order_of_sums and p.weights % 4 == 0 and not doubles
    return Source.of(
        f"conv/grad_finish{SUFFIXES[kind]}", DST=p.result_dtype, SUM=p.accumulator, DOUBLES=doubles,
        RUN=4 if in_runs else 1,
    )  # fmt: skip


def then_added(first: Launch, splits: int, p: Problem, device: Accelerator) -> Launch:
    """Follow a launch whose result is the sums of each split, as (splits, out, taps, in)."""
    build, team = source(device.kind, p), 1
    runs = p.weights // build.constant("RUN")
    while device.kind == "cuda" and team < 32 and 8 * team < splits and runs * team < 1 << 17:
        team *= 2
    taps = 1 if p.has_order_of_sums else p.layer.taps
    sums = TensorSpec((max(splits, 1) * p.weights,), p.accumulator)
    arguments = Arguments(PER_CALL, PER_CALL, p.weights, splits, taps, p.layer.group_in, team)
    finish = device.binder(build, runs * team, GROUP, arguments)
    size = round_up(sums.nbytes, 256)

    def bind(src: Any, dst: Array, workspace: Array) -> Callable[[], object]:
        stored = device.part(workspace, 0, sums)
        if not splits:
            return finish(dst, stored)
        rest = (
            device.part(workspace, size, TensorSpec.bytes(first.workspace))
            if first.workspace
            else None
        )
        return in_sequence(first.bind(src, stored, rest), finish(dst, stored))

    return Launch(bind, size + first.workspace)
