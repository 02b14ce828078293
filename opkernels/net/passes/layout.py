"""This pass propagates layouts, so that tensors stay channels-last (NHWC) inside a network.

Transpositions are lazy: the output is only recorded as a view of the input. Each operator requests
its inputs in the axis order that it prefers, and a view is copied only if its memory order differs.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from opkernels import transpose
from opkernels._core.dtypes import DType
from opkernels._core.tensor import Shape
from opkernels.net.program import Program, Step, StepBuilder, Tensor


class View(NamedTuple):
    """A view stands for `source.transpose(axes)`, which has not been materialised."""

    source: Tensor
    axes: Shape


def channels_last(program: Program) -> Program:
    rewriter = _LayoutRewriter(program)
    for step in program.steps:
        rewriter.add(step)
    outputs = {name: rewriter.result(name, tensor) for name, tensor in program.outputs.items()}
    return dataclasses.replace(program, outputs=outputs).with_steps(rewriter.builder.steps)


class _LayoutRewriter:
    def __init__(self, program: Program) -> None:
        self.builder, self._inputs = StepBuilder(), set(program.inputs.values())
        self._views: dict[Tensor, View] = {}
        self._materialised: dict[tuple[View, DType], Tensor] = {}

    def add(self, step: Step) -> None:
        self.builder.layer, x = step.layer, step.inputs[0]
        if isinstance(step.param, transpose.Param):
            self._views[step.output] = self._view(x, step.param.axes)
            return
        outputs: Sequence[Tensor]
        if step.param is None:
            stored = _inverse(self._view(x, _identity_order(x)).axes)
            order = _order_after_reshape(x.shape, stored, step.output.shape)
            shape = [step.output.shape[axis] for axis in order or _identity_order(step.output)]
            outputs = [self.builder.reshape(self._materialise(x, order and stored), shape)]
        else:
            param, order = step.operator.layout(step.param, self._order(step))
            outputs = self.builder.apply_all(
                param, *(self._materialise(t, order) for t in step.inputs)
            )
        for written, made in zip(step.outputs, outputs, strict=True):
            self._views[written] = View(made, _inverse(order or _identity_order(made)))

    def result(self, name: str, x: Tensor) -> Tensor:
        self.builder.layer = name
        return self._copy(self._view(x, _identity_order(x)), x.dtype)

    def _order(self, step: Step) -> Shape:
        """Return the memory order of the least broadcast transposed input, or else the identity."""
        identity = _identity_order(max(step.inputs, key=lambda tensor: len(tensor.shape)))
        full_rank = [t for t in step.inputs if t in self._views and len(t.shape) == len(identity)]
        full_rank.sort(key=lambda tensor: tensor.shape.count(1))
        orders = (_inverse(self._views[tensor].axes) for tensor in full_rank)
        return next(filter(identity.__ne__, orders), identity)

    def _view(self, x: Tensor, order: Shape) -> View:
        source, axes = self._views.get(x) or View(x, _identity_order(x))
        return View(source, tuple(axes[axis] for axis in order))

    def _materialise(self, x: Tensor, order: Shape | None = None) -> Tensor:
        """Materialise `x.transpose(order)` as a dense tensor.

        If `x` has too few axes, axes of size 1 are prepended, as in broadcasting.
        """
        order = _identity_order(x) if order is None else order
        if missing := len(order) - len(x.shape):
            x = self.builder.reshape(self._materialise(x), (*[1] * missing, *x.shape))
        view = self._view(x, order)
        source, axes = view
        if source.value is not None:
            return x.constant_like(source.value.transpose(axes))
        if (view, x.dtype) not in self._materialised:
            moved = [axis for axis in axes if source.shape[axis] != 1]
            if moved == sorted(moved) and source.dtype == x.dtype and source not in self._inputs:
                made = self.builder.reshape(source, [source.shape[axis] for axis in axes])
            else:
                made = self._copy(view, x.dtype)
            self._materialised[view, x.dtype] = made
        return self._materialised[view, x.dtype]

    def _copy(self, view: View, dtype: DType) -> Tensor:
        cast = None if view.source.dtype == dtype else dtype
        return self.builder.apply(transpose.Param(view.axes, dtype=cast), view.source)


def _order_after_reshape(shape: Shape, stored: Shape, wanted: Shape) -> Shape | None:
    """Return the order that a transposed tensor keeps if it only gains or loses axes of size 1.

    So a 1-D network stays channels-last between its layers, which are 2-D.
    """
    old, new = ([axis for axis, n in enumerate(sizes) if n != 1] for sizes in (shape, wanted))
    moved = [old.index(axis) for axis in stored if axis in old]
    if moved == sorted(moved) or [shape[axis] for axis in old] != [wanted[axis] for axis in new]:
        return None
    # An axis of size 1 stays just before the next axis, unless it is at one end.
    groups = [range(new[i - 1] + 1 if i else new[0], new[i] + 1) for i in moved]
    return (*range(new[0]), *itertools.chain(*groups), *range(new[-1] + 1, len(wanted)))


def _inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def _identity_order(x: Tensor) -> Shape:
    return tuple(range(len(x.shape)))
