"""A program with its kernels compiled and its memory planned, and the same bound to an arena."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.device import Array, Device, TensorSpec
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, Launch, in_turn
from opkernels.net.execution import arena, kernels
from opkernels.net.program import Program, Step, Tensor

BYTE = np.dtype(np.uint8)


class Task(NamedTuple):
    step: Step
    problem: Any
    kernel: Kernel
    launch: Launch


class Schedule:
    """Its tasks are the `entries`, which read the inputs; the `body`; and the `exits`.

    The arena holds the tensors, and then the scratch memory that all the kernels share.
    """

    def __init__(
        self, program: Program, device: Device, methods: Mapping[str, str], limit: int | None = None
    ) -> None:
        self.program, self.device = program, device
        inputs, outputs = set(program.inputs.values()), set(program.outputs.values())

        def phase(step: Step) -> int:
            return 0 if step.inputs[0] in inputs else 2 if step.output in outputs else 1

        steps = sorted(program.steps, key=phase)
        self.arena = arena.planned(program, steps)
        room = math.inf if limit is None else limit - self.arena.size
        self.tasks: list[Task] = []
        for step in (step for step in steps if step.param and step.output.operand.nbytes):
            problem, gap = step.problem(), self.arena.slots[step.output].gap
            problem = dataclasses.replace(problem, gap=gap) if gap else problem
            chosen = kernels.prepared(step, problem, device, methods.get(step.layer), max(room, 0))
            self.tasks.append(Task(step, problem, *chosen))
        self.entries, self.body, self.exits = (
            [t for t in self.tasks if phase(t.step) == i] for i in range(3)
        )
        self.scratch = max((task.launch.workspace for task in self.tasks), default=0)
        self.size = self.arena.size + self.scratch
        if self.scratch > room:
            shapes = ", ".join(str(tensor.shape) for tensor in program.inputs.values())
            raise UnsupportedError(
                f"memory_limit is {limit} bytes, and {shapes} needs {self.size}:"
                f" {self.arena.size} for tensors and {self.scratch} of scratch"
            )


class Bound:
    """A schedule on one arena, which has at least its `size` in bytes."""

    def __init__(self, schedule: Schedule, memory: Device, raw: Array) -> None:
        self.schedule, self._memory = schedule, memory
        self.arrays: dict[Tensor, Array] = {
            tensor: memory.part(raw, slot.offset, tensor.operand, slot.gap)
            for tensor, slot in schedule.arena.slots.items()
        }
        for tensor in {tensor for task in schedule.tasks for tensor in task.step.inputs}:
            if tensor.value is not None:
                with np.errstate(over="ignore"):
                    self.arrays[tensor] = memory.upload(
                        np.array(tensor.value, tensor.dtype, order="C"), raw
                    )
        self._scratch = memory.part(raw, schedule.arena.size, TensorSpec((schedule.scratch,), BYTE))
        self._body = (
            memory.record(in_turn(*map(self.call, schedule.body))) if schedule.body else None
        )

    def call(self, task: Task, given: Mapping[Tensor, Array] | None = None) -> Callable[[], object]:
        """On the arena's arrays, but for those `given`."""
        step, own = task.step, given or {}
        *sources, dst = (
            own[t] if t in own else self.arrays[t] for t in (*step.inputs, step.output)
        )
        extras = [sources.pop() if step.has_residual else None for _ in task.problem.extras]
        src = tuple(sources) if len(sources) > 1 else sources[0]
        return task.launch.bind(src, dst, self._scratch if task.launch.workspace else None, *extras)

    def in_place(self) -> Callable[[], object]:
        """A whole pass, with the inputs and the outputs in their slots."""
        return self._memory.record(in_turn(*map(self.call, self.schedule.tasks)))

    def run(self, given: Mapping[Tensor, Array], paced: bool = False) -> None:
        """An input or an output that is not `given` is in its slot.

        What is queued on OpenCL cannot be taken back, so if `paced`, each step is waited for. Then
        Ctrl-C has only one to sit out.
        """
        if paced and self._memory.kind == "opencl":
            for task in self.schedule.tasks:
                self.call(task, given)()
                self._memory.synchronize()
            return
        for task in self.schedule.entries:
            self.call(task, given)()
        if self._body:
            self._body()
        for task in self.schedule.exits:
            self.call(task, given)()
