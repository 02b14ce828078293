"""This module gives each step its problem, and merges the steps that one kernel of a device runs.

The passes fuse what every device can run at every size. What is fused here depends on both, so
steps stay apart unless a kernel accepts their joint problem.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from opkernels import conv2d, elementwise, pool, transpose
from opkernels._core import activations
from opkernels._core.chains import ElementwiseOp
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32
from opkernels._core.kernel import candidates
from opkernels._core.maps import TO_NHWC
from opkernels._kernels import strided
from opkernels._kernels.conv import prologue
from opkernels._kernels.conv.problem import Expansion, Problem
from opkernels.conv2d import choice
from opkernels.net.execution import shortlist
from opkernels.net.program import Program, Step, Tensor, operand_orders

MIN_PROLOGUE_OUTPUTS = 8  # With fewer output channels, a GEMM's tile would be mostly empty.
MAX_PLANES = 4
_WINDOW_FIELDS = "kind", "stride", "padding", "dilation", "layout"
_MULTIPLY, _ADD = ElementwiseOp("multiply"), ElementwiseOp("add")
_RECTIFY = ElementwiseOp("maximum", 0)
_PROLOGUE_ACTIVATIONS = {activations.chain_of(name): name for name in prologue.ACTIVATIONS} | {
    (_RECTIFY,): "relu",
    (_RECTIFY, ElementwiseOp("minimum", 6)): "relu6",
}


class Call(NamedTuple):
    """The step's inputs are the problem's sources, and then its keyword inputs."""

    step: Step
    problem: Any  # None if there is nothing to launch, as for a reshape


def calls_of(
    program: Program, device: Device, methods: Mapping[str, str], any_size: bool = False
) -> list[Call]:
    """Return the calls that run a program, in order. A layer with a method hint stays apart."""
    merger = _Merger(program, device, any_size)
    for step in program.steps:
        if step.outputs[0] not in merger.made:
            merger.add(step, is_free=step.layer not in methods)
    return list(merger.calls.values())


class _Merger:
    def __init__(self, program: Program, device: Device, any_size: bool) -> None:
        self._program, self._readers = program, program.readers()
        self._device, self._any_size = (device.kind, device.traits), any_size
        self._views = {*program.places, *(place.whole for place in program.places.values())}
        self._free: set[Tensor] = set()  # outputs whose call may still join their only reader's
        self.calls: dict[Tensor, Call] = {}  # by first output, in order
        self.made: set[Tensor] = set()  # the outputs of later steps that a call has taken on

    def add(self, step: Step, is_free: bool) -> None:
        call, x, y = Call(step, self._problem(step)), step.inputs[0], step.outputs[0]
        if is_free and call.problem and isinstance(step.param, conv2d.Param) and x.dtype.is_float:
            call = self._with_means(call) or call
            rules = (self._with_prologue, self._expanded, self._from_planes) * (x in self._free)
            if merged := next(filter(None, (rule(self.calls[x], call) for rule in rules)), None):
                del self.calls[x]
                call = merged
        elif call.problem and x in self._free and (merged := self._pooled(self.calls[x], call)):
            del self.calls[x]
            call = merged
        if is_free and call.problem and len(self._readers[y]) == 1 and y not in self._views:
            self._free.add(y)
        self.calls[y] = call

    def _problem(self, step: Step) -> Any:
        if not (step.param and any(0 not in y.shape for y in step.outputs)):
            return None
        problem, stride = step.problem(), self._program.pixel_stride
        if self._views.isdisjoint((*step.inputs, *step.outputs)):
            return problem
        if isinstance(problem, strided.Problem):  # It may write a matrix: see passes/concats.py.
            problem = dataclasses.replace(problem, results=tuple(y.spec for y in step.outputs))
        problem = problem.with_pixel_stride(stride(step.outputs[0]))
        return problem.with_source_strides(tuple(map(stride, step.sources)))

    def _with_prologue(self, before: Call, call: Call) -> Call | None:
        """Fuse a scale for each channel, with any shift and activation, into a layer's loads."""
        (step, p), stride = call, self._program.pixel_stride
        if not isinstance(before.step.param, elementwise.Param) or not p.takes_source_stride(0):
            return None
        if p.taps > 1 or p.is_gemv or p.group_out < MIN_PROLOGUE_OUTPUTS:
            return None
        for variant in operand_orders(before.step):
            (x, *operands), chain = variant.inputs, variant.param.chain
            affine = (_MULTIPLY, _ADD)[: len(operands)]
            rest = chain[len(affine) :]
            if not operands or chain[: len(affine)] != affine or rest not in _PROLOGUE_ACTIVATIONS:
                continue
            scale, shifted, function = operands[0], len(operands) > 1, _PROLOGUE_ACTIVATIONS[rest]
            found = prologue.Prologue(scale.dtype, scale.shape[:1] != (1,), shifted, function)
            fused = dataclasses.replace(p, prologue=found, source_strides=(stride(x),))
            fits = fused.sources == tuple(tensor.spec for tensor in variant.inputs)
            is_plain = scale.dtype in (FLOAT32, x.dtype) and not any(map(stride, operands))
            if fits and is_plain and _is_supported(fused, *self._device):
                return Call(step._replace(inputs=(*variant.inputs, *step.extras)), fused)
        return None

    def _pooled(self, before: Call, call: Call) -> Call | None:
        """Move an average pool from after a linear 1×1 layer into its prologue."""
        (first, p), window, y = before, call.step.param, call.step.outputs[0]
        if not (isinstance(window, pool.Param) and window.size and getattr(p, "prologue", None)):
            return None
        tiles = pool.Param("average", window.size, layout="NHWC")
        if any(getattr(window, name) != getattr(tiles, name) for name in _WINDOW_FIELDS):
            return None
        is_linear = p.dense and not p.activation and len(first.inputs) == len(p.sources)
        if not is_linear or p.y.size % window.size[0] or p.x.size % window.size[1]:
            return None
        fused = dataclasses.replace(
            p, y=p.y._replace(stride=window.size[0]), x=p.x._replace(stride=window.size[1]),
            prologue=p.prologue._replace(pooled=True), pixel_stride=self._program.pixel_stride(y),
        )  # fmt: skip
        if fused.dst == y.spec and _is_supported(fused, *self._device):
            return Call(first._replace(outputs=(y,)), fused)
        return None

    def _from_planes(self, before: Call, call: Call) -> Call | None:
        """Let a first layer read the few planes of an NCHW picture, without a pass before it."""
        (first, _), (step, p), x = before, call, before.step.inputs[0]
        if not isinstance(first.param, transpose.Param) or tuple(first.param.axes) != TO_NHWC:
            return None
        if p.src_channels > MAX_PLANES or p.group_in == 1 or step.extras or x in self._views:
            return None
        fused = dataclasses.replace(p, planar_source=x.dtype)
        is_exact = x.dtype in (p.dtype, FLOAT32)
        if is_exact and fused.sources == (x.spec,) and _is_supported(fused, *self._device):
            return Call(step._replace(inputs=(x,)), fused)
        return None

    def _with_means(self, call: Call) -> Call | None:
        """Let a depthwise layer sum its own result for a global average pool."""
        step, p = call
        if p.group_in > 1 or not _takes_neighbours(*self._device):
            return None
        for _, param, _, (means, *_) in self._readers[step.output]:
            is_pool = isinstance(param, pool.Param) and param.layout == "NHWC"
            if is_pool and (param.kind, param.size) == ("average", None):
                fused = dataclasses.replace(p, means=means.dtype)
                if not self._program.pixel_stride(means) and _is_supported(fused, *self._device):
                    self.made.add(means)
                    return Call(step._replace(outputs=(step.output, means)), fused)
        return None

    def _expanded(self, before: Call, call: Call) -> Call | None:
        """Let a depthwise layer compute the 1×1 convolution before it, if that saves time."""
        (first, e), (step, p) = before, call
        if p.group_in > 1 or not isinstance(first.param, conv2d.Param) or len(first.inputs) > 1:
            return None
        is_pointwise = e.taps == e.groups == 1 and e.sources[0].shape[:-1] == e.dst.shape[:-1]
        is_plain = e.dense and e.channels_last and e.activation != "leaky_relu"
        if not (is_pointwise and is_plain and _takes_neighbours(*self._device)):
            return None
        expansion = Expansion(e.group_in, e.activation)
        fused = dataclasses.replace(p, expansion=expansion, source_strides=e.source_strides)
        if self._cost(fused) >= self._cost(e) + self._cost(p):
            return None
        param = step.param._pack(first.param, lambda: step.param._replace(expansion=first.param))
        return Call(Step(first.layer, param, (*first.inputs, *step.extras), step.outputs), fused)

    def _cost(self, p: Problem) -> float:
        kernel = shortlist.cheapest(p, *self._device, self._any_size)
        return kernel.cost(p, self._device[1]) if kernel else math.inf


@functools.lru_cache(64)
def _takes_neighbours(kind: str, traits: Any) -> bool:
    kernels: Any = candidates(choice.OPERATOR.kernels(), kind, traits)
    return any(kernel.takes_neighbours for kernel in kernels)


def _is_supported(p: Problem, kind: str, traits: Any) -> bool:
    return any(not kernel.why_unsupported(p, traits) for kernel in shortlist.kernels(kind, traits))
