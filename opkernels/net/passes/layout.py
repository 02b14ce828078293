"""Keeps NHWC inside.

A transposition costs nothing at first: its output is noted as a view of its input. Each operator
asks for its inputs in the order of axes that it wants, and only then is a view copied, if need be.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from opkernels import transpose
from opkernels._core.device import Shape
from opkernels._core.maps import TO_NHWC
from opkernels._core.param import MapsParam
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
        self._made: dict[tuple[View, np.dtype], Tensor] = {}

    def add(self, step: Step) -> None:
        self.draft.layer, x, rank = step.layer, step.inputs[0], len(step.output.shape)
        if step.operator == "transpose":
            self._views[step.output] = self._view(x, step.param.axes)
            return
        order = tuple(range(rank))
        if step.operator == "reshape":
            y = self.draft.reshape(self._fetch(x, tuple(range(len(x.shape)))), step.output.shape)
        else:
            if not isinstance(step.param, MapsParam):
                order = next(filter(order.__ne__, self._orders(step)), order)
            elif step.param.layout == "NCHW":
                order = TO_NHWC
            inputs = [self._fetch(tensor, order) for tensor in step.inputs]
            y = self.draft.apply(_reordered(step, order), *inputs)
        self._views[step.output] = View(y, _inverse(order))

    def result(self, name: str, x: Tensor) -> Tensor:
        self.draft.layer = name
        return self._copy(self._view(x, tuple(range(len(x.shape)))), x.dtype)

    def _orders(self, step: Step) -> list[Shape]:
        """That its inputs lie in, the largest first."""
        whole = [
            t for t in step.inputs if t in self._views and len(t.shape) == len(step.output.shape)
        ]
        whole.sort(key=lambda tensor: -tensor.operand.nbytes)
        return [_inverse(self._views[tensor].axes) for tensor in whole]

    def _view(self, x: Tensor, order: Shape) -> View:
        source, axes = self._views.get(x) or View(x, tuple(range(len(x.shape))))
        return View(source, tuple(axes[axis] for axis in order))

    def _fetch(self, x: Tensor, order: Shape) -> Tensor:
        """`x.transpose(order)`, dense. Axes of size 1 go in front of one that has too few."""
        if missing := len(order) - len(x.shape):
            plain = self._fetch(x, tuple(range(len(x.shape))))
            x = self.draft.reshape(plain, (*[1] * missing, *x.shape))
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

    def _copy(self, view: View, dtype: np.dtype) -> Tensor:
        cast = None if view.source.dtype == dtype else dtype
        return self.draft.apply(transpose.Param(view.axes, dtype=cast), view.source)


def _inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def _reordered(step: Step, order: Shape) -> Any:
    """The Param that does the same to inputs whose axes are in this order."""
    param = step.param
    if isinstance(param, MapsParam):
        return param._replace(layout="NHWC")
    if hasattr(param, "axis"):
        return param._replace(axis=order.index(param.axis % len(order)))
    if step.operator == "pad":
        return param._replace(widths=tuple(param.widths[axis] for axis in order))
    if step.operator == "slice":
        index = (*param.index, *[(None,)] * len(order))
        return param._replace(index=tuple(index[axis] for axis in order))
    return param
