"""An int8 convolution is a uint8 one whose inputs first have their signs flipped.

Its epilogue's table flips the result back.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from opkernels._core.device import Device
from opkernels._core.dtypes import INT8, UINT8
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel, Launch, in_sequence
from opkernels._core.pipeline import ALIGNMENT
from opkernels._core.quantised import FLIP_SIGN
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._runtime.operator import Operator


class ConvOperator(Operator):
    def kernel(self, problem: Any, device: Device, name: str | None) -> Kernel:
        if problem.dtype == INT8:
            return Signed(super().kernel(unsigned(problem), device, name))
        return super().kernel(problem, device, name)


def unsigned(p: Problem) -> Problem:
    return dataclasses.replace(p, dtype=UINT8) if p.dtype == INT8 else p


@dataclasses.dataclass(frozen=True, repr=False)
class Signed(Kernel):
    inner: Kernel

    @property
    def name(self) -> str:
        return self.inner.name

    def prepare(self, problem: Problem, param: Param, device: Device) -> Launch:
        from opkernels._kernels.strided import bytewise  # Few programs need this slow import.

        p, flip = unsigned(problem), bytewise.lookup(FLIP_SIGN)
        layer = self.inner.prepare(p, param._unsigned(), device)
        specs = [p.sources[0], *p.extras.values()]
        flips = [flip._problem(TensorSpec(x.shape, INT8)) for x in specs]
        launches = [bytewise.OPERATOR.choose(f, device).prepare(f, flip, device) for f in flips]
        scratch = TensorSpec.bytes(max(each.workspace for each in (layer, *launches)))
        starts = [0]
        for spec in (scratch, *specs):
            starts.append(starts[-1] + round_up(spec.nbytes, ALIGNMENT))

        def bind(src: Array, dst: Array, workspace: Array, *extras: Array) -> Callable[[], None]:
            shared, steps = device.part(workspace, 0, scratch) if scratch.nbytes else None, []
            flipped: list[Array] = [None] * len(specs)
            for i, x in enumerate((src, *extras)):
                if x is not None:
                    flipped[i] = device.part(workspace, starts[i + 1], specs[i])
                    steps.append(launches[i].bind(x, flipped[i], shared))
            result = device.part(dst, 0, p.dst)
            return in_sequence(*steps, layer.bind(flipped[0], result, shared, *flipped[1:]))

        return Launch(bind, starts[-1])
