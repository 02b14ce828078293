"""This module measures where a network spends its time."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opkernels import conv2d, matmul
from opkernels._core.device import Device
from opkernels._core.tensor import Array, Shape
from opkernels._kernels.strided import bytewise
from opkernels.net.execution.schedule import BoundSchedule, Task
from opkernels.net.program import Step, Tensor

MIN_SECONDS, MIN_ROUNDS = 0.5, 3


class Row(NamedTuple):
    """A row describes one launch, and is named after the first layer that was fused into it."""

    layer: str
    operator: str
    kernel: str
    shape: Shape  # the result's shape, in memory order
    seconds: float
    operations: int  # FLOPs by the direct algorithm for a convolution or a product, or else 0
    bytes: int  # total size of the inputs and the result

    @property
    def rate(self) -> str:
        amount, unit = (self.operations, "GFLOP/s") if self.operations else (self.bytes, "GB/s")
        return f"{amount / self.seconds / 1e9:.1f} {unit}"


class Memory(NamedTuple):
    """This reports the memory that a call needs, in bytes, excluding the weights.

    >>> Memory(tensors=4096, scratch=512, live=3072).total
    4608
    """

    tensors: int
    scratch: int
    live: int  # peak size of the tensors that are live at once: a lower bound on `tensors`

    @property
    def total(self) -> int:
        """Return tensors plus scratch, which is the amount that `memory_limit` bounds."""
        return self.tensors + self.scratch


class Profile(NamedTuple):
    """A profile holds the time of each launch. `print` it to see a table.

    >>> from opkernels import net
    >>> model = net.compile(net.zoo.squeezenet_v1_1(), "reference", outputs="conv1")
    >>> [row.operator for row in model.profile((1, 3, 9, 9)).rows]
    ['transpose', 'conv2d', 'transpose']
    """

    rows: tuple[Row, ...]
    seconds: float  # for a whole forward pass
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


def measure(
    bound: BoundSchedule, inputs: Mapping[Tensor, Array], device: Device, memory: Memory
) -> Profile:
    """Time each step on the data that it sees in a real pass. `inputs` are on the device."""
    tasks = bound.schedule.tasks
    calls, whole = [bound.call(task, inputs) for task in tasks], [lambda: bound.run(inputs)]
    clock = _in_sequence if device.is_cpu else _one_by_one
    return Profile(tuple(map(_row, tasks, clock(calls, device))), clock(whole, device)[0], memory)


def _in_sequence(calls: Sequence[Callable[[], object]], device: Device) -> list[float]:
    """Return each call's median time over whole passes, so that cache state is realistic."""
    rounds, end = list[list[float]](), time.perf_counter() + MIN_SECONDS
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < end:
        marks = [time.perf_counter()]
        for call in calls:
            call()
            device.synchronize()
            marks.append(time.perf_counter())
        rounds.append(marks)
    return np.median(np.diff(rounds), axis=0).tolist()


def _one_by_one(calls: Sequence[Callable[[], object]], device: Device) -> list[float]:
    """Time each call by repeating it, with warm caches.

    Synchronising a GPU after every call would take longer than most layers do.
    """
    return [device.seconds(call, 20) for call in calls]


def _operator(step: Step) -> str:
    """Name the operator so that a quantised network's float steps stand out."""
    if step.operator.name == "conv2d":  # One operator serves every rank.
        name = f"conv{step.param.weight.ndim - 2}d"
        return f"quantised {name}" if step.param.quant else name
    name = bytewise.function_of(step.param) or step.operator.name
    is_quantised = getattr(step.param, "quant", None) or getattr(step.param, "arithmetic", None)
    return (
        f"quantised {name}"
        if is_quantised or (name != step.operator.name and step.inputs[1:])
        else name
    )


def _row(task: Task, seconds: float) -> Row:
    step, operations = task.step, 0
    if (weight := getattr(step.param, "weight", None)) is not None:
        counted = step.outputs[0] if isinstance(step.param, conv2d.Param) else step.inputs[0]
        operations = 2 * math.prod(counted.shape) * weight[0].size
        if getattr(step.param, "expansion", None):
            operations += 2 * math.prod(step.inputs[0].shape) * len(weight)
    elif isinstance(step.param, matmul.Param):
        operations = 2 * math.prod(step.output.shape) * task.problem.batch.product.depth
    size = sum(tensor.spec.nbytes for tensor in (*step.inputs, *step.outputs))
    return Row(
        step.layer,
        _operator(step),
        task.kernel.name,
        step.outputs[0].shape,
        seconds,
        operations,
        size,
    )
