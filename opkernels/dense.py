"""A fully connected layer. It runs as a 1×1 convolution, on the kernels and tuning of `conv2d`.

>>> import numpy as np
>>> op(np.float32([[1, 2]]), Param([[1, 1], [1, -1]], [10, 0], activation="relu"))
array([[13.,  0.]], dtype=float32)
>>> plan((2, 4), "float32", Param(np.ones((10, 4)))).out_shape
(2, 10)
"""

import dataclasses
import math
from typing import Any

import numpy as np

from opkernels import conv2d
from opkernels._core import kernel
from opkernels._core.device import Device, Shape, TensorSpec
from opkernels._core.param import BaseParam, Unchanging, only
from opkernels._kernels.conv import problem
from opkernels._kernels.conv.param import floats
from opkernels._runtime.operator import entry_points
from opkernels._runtime.plan import Plan
from opkernels.conv2d import choice

__all__ = ["Param", "op", "plan"]


@dataclasses.dataclass(frozen=True)
class _Problem(kernel.Problem):
    rows: Shape
    conv: problem.Problem

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (TensorSpec((*self.rows, self.conv.group_in), self.conv.dtype),)

    @property
    def dst(self) -> TensorSpec:
        return TensorSpec((*self.rows, self.conv.group_out), self.conv.dtype)


class Param(BaseParam):
    """`src @ weight.T + bias`, over the last axis of `src`. Immutable.

    weight: (out, in), as in PyTorch. It is copied.
    bias, activation, slope, precision: as in `conv2d`.

    >>> op(np.ones(4, np.float32), Param(np.ones((2, 4)), [0, -9], activation="relu"))
    array([4., 0.], dtype=float32)
    """

    layer: conv2d.Param

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        slope: Any = None,
        precision: str = "exact",
    ) -> None:
        matrix = floats("weight", weight)
        if matrix.ndim != 2 or matrix.size == 0:
            raise ValueError(f"weight must have shape (out, in) with no 0, not {matrix.shape}")
        settings: dict[str, Any] = {
            "activation": activation,
            "slope": slope,
            "precision": precision,
        }
        filters = Unchanging(matrix[..., None, None])
        self._freeze(layer=conv2d.Param(filters, bias, layout="NHWC", **settings))

    def _problem(self, shapes: tuple[Shape, ...], dtype: np.dtype) -> _Problem:
        shape, inputs = only(shapes), self.layer.weight.shape[1]
        if shape[-1:] != (inputs,):
            raise ValueError(f"the last axis of src must have size {inputs}, unlike shape {shape}")
        return _Problem(
            shape[:-1], self.layer._problem(((math.prod(shape[:-1]), 1, 1, inputs),), dtype)
        )


class _Plan(Plan):
    """Of the convolution's kernel, on arrays of the layer's own shapes."""

    def _prepare(
        self, p: _Problem, chosen: kernel.Kernel, param: Any, device: Device
    ) -> kernel.Launch:
        launch, (src,), dst = (
            chosen.prepare(p.conv, param.layer, device),
            p.conv.sources,
            p.conv.dst,
        )
        self._layer = param.layer  # it holds the packed weights
        if device.kind != "reference":  # the other kernels look at no shape
            return launch
        return kernel.Launch(
            lambda x, y, _: launch.bind(x.reshape(src.shape), y.reshape(dst.shape), None)
        )


class _Dense(choice.Tuned):
    def kernel(self, problem: Any, device: Device, name: str | None) -> kernel.Kernel:
        return choice.OPERATOR.kernel(problem.conv, device, name)


op, plan = entry_points(_Dense(__name__, Param, (), _Plan))
