"""Keeps NHWC inside.

A transposition costs nothing at first: its output is noted as a view of its input. Each operator
asks for its inputs in the order of axes that it wants, and only then is a view copied, if need be.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from opkernels import transpose
from opkernels._core.dtypes import DType
from opkernels._core.tensor import Shape
from opkernels.net.program import Draft, Program, Step, Tensor


class View(NamedTuple):
    """`source.transpose(axes)`."""

    source: Tensor
    axes: Shape


def channels_last(program: Program) -> Program:
    rewriting = _Rewriting(program)
    for step in program.steps:
        rewriting.add(step)
    outputs = {name: rewriting.result(name, tensor) for name, tensor in program.outputs.items()}
    return dataclasses.replace(program, outputs=outputs).with_steps(rewriting.draft.steps)


class _Rewriting:
    def __init__(self, program: Program) -> None:
        self.draft, self._inputs = Draft(), set(program.inputs.values())
        self._views: dict[Tensor, View] = {}
        self._made: dict[tuple[View, DType], Tensor] = {}

    def add(self, step: Step) -> None:
        self.draft.layer, x = step.layer, step.inputs[0]
        if isinstance(step.param, transpose.Param):
            self._views[step.output] = self._view(x, step.param.axes)
            return
        outputs: Sequence[Tensor]
        if step.param is None:
            outputs, order = [self.draft.reshape(self._fetch(x), step.output.shape)], None
        else:
            param, order = step.operator.layout(step.param, self._order(step))
            outputs = self.draft.apply_all(param, *(self._fetch(t, order) for t in step.inputs))
        for written, made in zip(step.outputs, outputs, strict=True):
            self._views[written] = View(made, _inverse(order or _in_order(made)))

    def result(self, name: str, x: Tensor) -> Tensor:
        self.draft.layer = name
        return self._copy(self._view(x, _in_order(x)), x.dtype)

    def _order(self, step: Step) -> Shape:
        """Return the order of axes of the largest input that lies transposed, if there is one."""
        plain = _in_order(max(step.inputs, key=lambda tensor: len(tensor.shape)))
        whole = [t for t in step.inputs if t in self._views and len(t.shape) == len(plain)]
        whole.sort(key=lambda tensor: -tensor.spec.nbytes)
        orders = (_inverse(self._views[tensor].axes) for tensor in whole)
        return next(filter(plain.__ne__, orders), plain)

    def _view(self, x: Tensor, order: Shape) -> View:
        source, axes = self._views.get(x) or View(x, _in_order(x))
        return View(source, tuple(axes[axis] for axis in order))

    def _fetch(self, x: Tensor, order: Shape | None = None) -> Tensor:
        """`x.transpose(order)`, dense. Axes of size 1 go in front of one that has too few."""
        order = _in_order(x) if order is None else order
        if missing := len(order) - len(x.shape):
            x = self.draft.reshape(self._fetch(x), (*[1] * missing, *x.shape))
        view = self._view(x, order)
        source, axes = view
        if source.value is not None:
            return x.holding(source.value.transpose(axes))
        if (view, x.dtype) not in self._made:
            moved = [axis for axis in axes if source.shape[axis] != 1]
            if moved == sorted(moved) and source.dtype == x.dtype and source not in self._inputs:
                made = self.draft.reshape(source, [source.shape[axis] for axis in axes])
            else:
                made = self._copy(view, x.dtype)
            self._made[view, x.dtype] = made
        return self._made[view, x.dtype]

    def _copy(self, view: View, dtype: DType) -> Tensor:
        cast = None if view.source.dtype == dtype else dtype
        return self.draft.apply(transpose.Param(view.axes, dtype=cast), view.source)


def _inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def _in_order(x: Tensor) -> Shape:
    return tuple(range(len(x.shape)))
