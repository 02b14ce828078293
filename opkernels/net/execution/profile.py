"""Where a network's time goes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opkernels import conv2d
from opkernels._core.device import Device
from opkernels._core.tensor import Array, Shape
from opkernels.net.execution.schedule import Bound, Task
from opkernels.net.program import Tensor

SECONDS, LEAST_ROUNDS = 0.5, 3


class Row(NamedTuple):
    """One launch. It goes by the first of the layers that were fused into it."""

    layer: str
    operator: str
    kernel: str
    shape: Shape  # of its result, as that lies in memory
    seconds: float
    operations: int  # of the direct algorithm, for those with weights
    bytes: int  # of its inputs and its result

    @property
    def rate(self) -> str:
        amount, unit = (self.operations, "GFLOP/s") if self.operations else (self.bytes, "GB/s")
        return f"{amount / self.seconds / 1e9:.1f} {unit}"


class Memory(NamedTuple):
    """In bytes. The weights are no part of it.

    >>> Memory(tensors=4096, scratch=512, live=3072).total
    4608
    """

    tensors: int
    scratch: int
    live: int  # the largest set of tensors that are needed at once, below which `tensors` cannot go

    @property
    def total(self) -> int:
        """What `memory_limit` bounds."""
        return self.tensors + self.scratch


class Profile(NamedTuple):
    """`print` it for a table.

    >>> from opkernels import net
    >>> model = net.compile(net.zoo.squeezenet_v1_1(), "reference", outputs="conv1")
    >>> [row.operator for row in model.profile((1, 3, 9, 9)).rows]
    ['transpose', 'conv2d', 'transpose']
    """

    rows: tuple[Row, ...]
    seconds: float  # of a whole pass
    memory: Memory

    def __str__(self) -> str:
        total = sum(row.seconds for row in self.rows)
        cells = [("layer", "operator", "kernel", "result", "time, us", "share", "rate")] + [
            (
                *row[:3],
                "x".join(map(str, row.shape)),
                f"{row.seconds * 1e6:.1f}",
                f"{row.seconds / total:.1%}",
                row.rate,
            )
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(line, "<<<<>>>", widths, strict=True)
            )
            for line in cells
        ]
        rate = sum(row.operations for row in self.rows) / self.seconds / 1e9
        whole = f"total: {self.seconds * 1e3:.3f} ms, {rate:.1f} GFLOP/s"
        return "\n".join([*lines, f"{whole}, {self.memory.total / 2**20:.1f} MiB of arena"])


def measured(
    bound: Bound, inputs: Mapping[Tensor, Array], device: Device, memory: Memory
) -> Profile:
    """`inputs` are on the device. Each step meets the data that it would in a real pass."""
    tasks = bound.schedule.tasks
    calls, whole = [bound.call(task, inputs) for task in tasks], [lambda: bound.run(inputs)]
    clock = _in_sequence if device.is_cpu else _one_by_one
    return Profile(tuple(map(_row, tasks, clock(calls, device))), clock(whole, device)[0], memory)


def _in_sequence(calls: Sequence[Callable[[], object]], device: Device) -> list[float]:
    """Medians over whole passes, so that each call finds the caches as the others leave them."""
    rounds, end = list[list[float]](), time.perf_counter() + SECONDS
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < end:
        marks = [time.perf_counter()]
        for call in calls:
            call()
            device.synchronize()
            marks.append(time.perf_counter())
        rounds.append(marks)
    return np.median(np.diff(rounds), axis=0).tolist()


def _one_by_one(calls: Sequence[Callable[[], object]], device: Device) -> list[float]:
    """A GPU's wait would take longer than most layers, so each is repeated, with warm caches."""
    return [device.seconds(call, 20) for call in calls]


def _row(task: Task, seconds: float) -> Row:
    step, operations = task.step, 0
    if (weight := getattr(step.param, "weight", None)) is not None:
        counted = step.output if isinstance(step.param, conv2d.Param) else step.inputs[0]
        operations = 2 * math.prod(counted.shape) * weight[0].size
    size = sum(tensor.spec.nbytes for tensor in (*step.inputs, *step.outputs))
    return Row(
        step.layer,
        step.operator.name,
        task.kernel.name,
        step.outputs[0].shape,
        seconds,
        operations,
        size,
    )
