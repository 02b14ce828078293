"""A `Schedule` compiles a program and plans its memory. A `BoundSchedule` ties it to an arena."""

import itertools
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.device import Device, Turn
from opkernels._core.errors import UnsupportedError
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel, Launch, in_sequence, packed
from opkernels._core.tensor import Array, TensorSpec
from opkernels.net.execution import arena, kernels
from opkernels.net.execution.branches import plan_branches
from opkernels.net.execution.calls import calls_of
from opkernels.net.execution.sharing import Prepared
from opkernels.net.program import Program, Step, Tensor


class Task(NamedTuple):
    step: Step
    problem: Any
    kernel: Kernel
    launch: Launch
    sources: tuple[Tensor, ...]  # This and `extras` are cached from the step for fast binding.
    extras: tuple[Tensor, ...]
    turn: Turn


class Schedule:
    """A schedule is a program with its kernels compiled and its memory planned.

    Its tasks are the `entries`, which read the inputs, then the `body`, then the `exits`, which
    write the outputs. The arena holds the tensors, and then scratch memory for each stream.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        methods: Mapping[str, str],
        limit: int | None = None,
        any_size: bool = False,
    ) -> None:
        self.program, self.device, self.methods = program, device, methods
        self.has_streams = device.streams > 1 and limit is None
        inputs, outputs = set(program.inputs.values()), set(program.outputs.values())

        def phase(step: Step) -> int:
            return 0 if step.inputs[0] in inputs else 2 if step.outputs[0] in outputs else 1

        calls = calls_of(program, device, methods, any_size)
        calls.sort(key=lambda call: phase(call.step))
        steps = [call.step for call in calls]
        owners = arena.buffer_owners(program, steps)
        turns, overlaps = [Turn(0, ())] * len(steps), list(range(len(steps)))
        if self.has_streams:  # Branches that run together need more memory.
            body = [i for i, call in enumerate(calls) if call.problem and phase(call.step) == 1]
            branches = plan_branches([steps[i] for i in body], owners, device.streams)
            for i, turn, last in zip(body, *branches, strict=True):
                turns[i], overlaps[i] = turn, body[last]
        self.arena = arena.plan_arena(program, steps, owners, overlaps)
        budget = math.inf if limit is None else limit - self.arena.size
        self.tasks: list[Task] = []
        solved = [(*call, turn) for call, turn in zip(calls, turns, strict=True) if call.problem]
        with device.compiling_together():
            self.prepared: list[Prepared] = [  # These keep the tasks' packed weights alive.
                kernels.prepare_kernel(
                    step, problem, device, methods.get(step.layer), max(budget, 0), any_size
                )
                for step, problem, _ in solved
            ]
        workspaces = [0] * device.streams
        for (step, problem, turn), ready in zip(solved, self.prepared, strict=True):
            count = len(problem.sources)
            operands = step.inputs[:count], step.inputs[count:]
            self.tasks.append(Task(step, problem, ready.kernel, ready.launch, *operands, turn))
            workspaces[turn.stream] = max(workspaces[turn.stream], ready.launch.workspace)
        self.entries, self.body, self.exits = (
            [t for t in self.tasks if phase(t.step) == i] for i in range(3)
        )
        sizes = (round_up(size, arena.ALIGNMENT) for size in workspaces[:0:-1])
        # The first stream's scratch comes last, so that it needs no padding.
        self.scratch_offsets = list(itertools.accumulate(sizes, initial=self.arena.size))[::-1]
        self.scratch = self.scratch_offsets[0] - self.arena.size + workspaces[0]
        self.size = self.arena.size + self.scratch
        if self.scratch > budget:
            shapes = ", ".join(str(tensor.shape) for tensor in program.inputs.values())
            raise UnsupportedError(
                f"memory_limit is {limit} bytes, and {shapes} needs {self.size}:"
                f" {self.arena.size} for tensors and {self.scratch} of scratch"
            )

    def bind(
        self, memory: Device, raw: Array, constants: MutableMapping[Tensor, Any]
    ) -> "BoundSchedule":
        return BoundSchedule(self, memory, raw, constants, {})


class BoundSchedule:
    """This is a schedule bound to the addresses of an arena of at least `schedule.size` bytes.

    `constants` holds the device's copies of constant tensors, which an arena's schedules share.
    The tensors in `elsewhere` use those arrays instead of their slots.
    """

    def __init__(
        self,
        schedule: Schedule,
        memory: Device,
        raw: Array,
        constants: MutableMapping[Tensor, Any],
        elsewhere: Mapping[Tensor, Array],
    ) -> None:
        self.schedule, self._memory = schedule, memory
        self.arrays: dict[Tensor, Array] = {
            tensor: memory.part(raw, slot.offset, tensor.spec, slot.pixel_stride)
            for tensor, slot in schedule.arena.slots.items()
        } | dict(elsewhere)
        for tensor in {tensor for task in schedule.tasks for tensor in task.step.inputs}:
            if tensor.value is not None:
                if tensor not in constants:
                    with np.errstate(over="ignore"):
                        host = np.array(tensor.value, tensor.dtype, order="C")
                    constants[tensor] = memory.upload_constant(host, raw)
                self.arrays[tensor] = constants[tensor]
        self._scratch = [
            memory.part(raw, offset, TensorSpec.bytes(schedule.size - offset))
            for offset in schedule.scratch_offsets
        ]
        launches, turns = list(map(self.call, schedule.body)), [t.turn for t in schedule.body]
        self.body = (
            memory.record(memory.side_by_side(launches, turns)) if launches else in_sequence()
        )

    def call(self, task: Task, given: Mapping[Tensor, Array] | None = None) -> Callable[[], object]:
        """Bind a task to the arena's arrays, or to those in `given` where it has them."""
        own = given or {}
        sources, extras, outputs = (
            [own[t] if t in own else self.arrays[t] for t in tensors]
            for tensors in (task.sources, task.extras, task.step.outputs)
        )
        extras += [None] * (len(task.problem.extras) - len(extras))
        scratch = self._scratch[task.turn.stream] if task.launch.workspace else None
        return task.launch.bind(packed(sources), packed(outputs), scratch, *extras)

    def in_place(self) -> Callable[[], object]:
        """Record a whole pass that reads its inputs and writes its outputs in their arena slots."""
        return self._memory.record(in_sequence(*map(self.call, self.schedule.tasks)))

    def run(self, given: Mapping[Tensor, Array], stepwise: bool = False) -> None:
        """Run a pass. An input or output that is not in `given` uses its arena slot.

        Launches queued on OpenCL cannot be cancelled, so with `stepwise` this waits for each step
        there. Ctrl-C then has to wait for only one step.
        """
        if stepwise and not self._memory.can_cancel_launches:
            for task in self.schedule.tasks:
                self.call(task, given)()
                self._memory.synchronize()
            return
        for task in self.schedule.entries:
            self.call(task, given)()
        self.body()
        for task in self.schedule.exits:
            self.call(task, given)()
