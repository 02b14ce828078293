"""This module plans layers whose weights are sources of each call, and are packed as it runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels import conv_transpose
from opkernels._core import kernel
from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, Launch, in_sequence
from opkernels._core.maps import to_channels_first
from opkernels._core.param import PLANS_KEPT, Usage
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv import live
from opkernels._kernels.conv.param import Param
from opkernels._runtime.operator import Operator
from opkernels._runtime.plan import Plan
from opkernels.conv2d import choice

# Comparing a weight with its copy takes this many more cycles than packing it. Packing is also
# worth a small loss, since it keeps no copy, and costs no more when the weights change.
COMPARE_CYCLES, TOLERATED_LOSS = 0.5, 1.1


@dataclass(frozen=True)
class Problem(kernel.Problem):
    layer: Any
    operands: tuple[TensorSpec, ...]  # the weight, and any bias

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return *self.layer.sources, *self.operands

    @property
    def dst(self) -> TensorSpec:
        return self.layer.dst


@dataclass(frozen=True, repr=False)
class PackedFirst(Kernel):
    """This kernel runs the packers of another kernel's constants, and then that kernel."""

    inner: Kernel

    @property
    def name(self) -> str:
        return self.inner.name

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        param._live.used.clear()
        launch = self.inner.prepare(problem.layer, param, device)
        packers = list({id(packer): packer for packer in param._live.used}.values())

        def bind(src: Sequence[Array], dst: Array, workspace: Array) -> Callable[[], object]:
            given = dict(zip(("weight", "bias"), src[1:], strict=False))
            packs = (each.launch.bind(given[each.name], each.packed, workspace) for each in packers)
            packing = device.rewriting_constants(in_sequence(*packs), dst)
            return in_sequence(packing, launch.bind(src[0], dst, workspace))

        return Launch(bind, max([launch.workspace, *(each.launch.workspace for each in packers)]))


class Layer:
    """A layer's plans share their packed weights, so it serves one thread and one stream.

    make: gives the operator's Param for a weight and a bias.
    inputs_last: whether the weight is given with its second axis last.
    """

    def __init__(
        self, make: Callable[..., Any], operands: Sequence[TensorSpec], inputs_last: bool,
        device: Device, like: Array,
    ) -> None:  # fmt: skip
        if math.prod(operands[0].shape) > live.MAX_WEIGHTS:
            raise UnsupportedError(f"there must be at most {live.MAX_WEIGHTS} weights")
        self._operands, self._device, self._make = tuple(operands), device, make
        self._order = to_channels_first(len(operands[0].shape)) if inputs_last else None
        self._weights = live.Weights(
            dict(zip(("weight", "bias"), operands, strict=False)), device, like
        )
        self._blank = self._with(lambda spec: np.broadcast_to(0.0, spec.shape))
        self._param: Any = None  # Numbering the weights waits until a plan needs it.
        self._plans: BoundedCache[Any] = BoundedCache(PLANS_KEPT)
        self._usage = Usage()

    def plan(
        self, x: TensorSpec, method: str | None, must: bool, kernel: str | None = None
    ) -> Plan | None:
        """Return the plan. Unless it `must`, return None if comparing the weights is quicker."""
        key = x, method, must, kernel, Operator.epoch, choice.Tuned.epoch, self._device.traits
        return (
            self._plans.fetch(key, lambda: self._planned(x, method, must, kernel) or False) or None
        )

    def _with(self, values: Callable[[TensorSpec], np.ndarray]) -> Any:
        weight, *bias = map(values, self._operands)
        weight = weight.transpose(self._order) if self._order else weight
        return self._make(weight, bias[0] if bias else None)

    def _planned(
        self, x: TensorSpec, method: str | None, must: bool, name: str | None
    ) -> Plan | None:
        device, is_forward = self._device, isinstance(self._blank, Param)
        operator = choice.BY_METHOD[method] if is_forward else conv_transpose._OPERATOR
        p = operator.problem(self._blank, [x])
        if name or not is_forward:
            chosen = operator.kernel(p, device, name)
        elif not (chosen := self._chosen(p, method, must)):
            return None
        if self._param is None:
            numbered = self._with(live.places)
            self._param = (
                live.LiveParam(numbered, self._weights)
                if is_forward
                else numbered._replace(_live=self._weights)
            )
        plan = Plan(Problem(p, self._operands), PackedFirst(chosen), self._param, device)
        self._usage.add((plan._launch, plan._packed, self._param.weight))
        return plan

    def _chosen(self, p: Any, method: str | None, must: bool) -> Any:
        device = self._device
        usual: Any = choice.BY_METHOD[method].choose(p, device)
        is_named = usual in choice.kernels(method) if method else usual is choice.tuned(p, device)
        if (packing := usual.packing_cost(p)) == 0 or (is_named and packing and must):
            return usual
        if is_named and (method or not must):
            return None
        best = live.choose(choice.kernels(), p, device)
        comparing = COMPARE_CYCLES * p.groups * p.group_out * p.depth
        limit = TOLERATED_LOSS * usual.cost(p, device.traits) + comparing
        return best if must or best.cost(p, device.traits) + best.packing_cost(p) <= limit else None
