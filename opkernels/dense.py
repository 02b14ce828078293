"""Run a fully connected layer as a 1×1 convolution, with the kernels and tuning of `conv2d`.

>>> import numpy as np
>>> op(np.float32([[1, 2]]), Param([[1, 1], [1, -1]], [10, 0], activation="relu"))
array([[13.,  0.]], dtype=float32)
>>> plan((2, 4), "float32", Param(np.ones((10, 4)))).out_shape
(2, 10)
"""

import dataclasses
import math
from typing import Any

from opkernels import conv2d
from opkernels._core import kernel
from opkernels._core.activations import Activation
from opkernels._core.device import Device
from opkernels._core.param import BaseParam, BorrowedWeights
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels.conv import problem
from opkernels._kernels.conv.param import floats
from opkernels._runtime.registry import register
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
    """This immutable Param describes `src @ weight.T + bias`, over the last axis of `src`.

    weight: (out, in), as in PyTorch. It is copied.
    bias, activation, slope, precision: as in `conv2d`.

    >>> import numpy as np
    >>> op(np.ones(4, np.float32), Param(np.ones((2, 4)), [0, -9], activation="relu"))
    array([4., 0.], dtype=float32)
    """

    layer: conv2d.Param

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        activation: Activation = None,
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
        filters = BorrowedWeights(matrix[..., None, None])
        self._freeze(layer=conv2d.Param(filters, bias, layout="NHWC", **settings))

    def _problem(self, src: TensorSpec) -> _Problem:
        shape, inputs = src.shape, self.layer.weight.shape[1]
        if shape[-1:] != (inputs,):
            raise ValueError(
                f"the last axis of src must have size {inputs}, but its shape is {shape}"
            )
        pixels = src._replace(shape=(math.prod(shape[:-1]), 1, 1, inputs))
        return _Problem(shape[:-1], self.layer._problem(pixels))


class _AsDense(kernel.Kernel):
    """This adapter runs a convolution kernel on arrays that have a dense layer's shapes."""

    def __init__(self, inner: kernel.Kernel) -> None:
        self._inner = inner

    @property
    def name(self) -> str:
        return self._inner.name

    def prepare(self, problem: _Problem, param: Param, device: Device) -> kernel.Launch:
        # The layer owns the packed weights, and `_pack` makes the plan keep it alive.
        conv, layer = problem.conv, param._pack("layer", lambda: param.layer)
        launch, src, dst = self._inner.prepare(conv, layer, device), conv.sources[0], conv.dst
        if device.kind != "reference":  # Only the reference kernel reads the arrays' shapes.
            return launch
        return kernel.Launch(
            lambda x, y, _: launch.bind(x.reshape(src.shape), y.reshape(dst.shape), None)
        )


class _Dense(choice.Tuned):
    def choose(self, problem: Any, device: Device) -> kernel.Kernel:
        return self.kernel(problem, device, None)

    def kernel(self, problem: Any, device: Device, name: str | None) -> kernel.Kernel:
        return _AsDense(choice.OPERATOR.kernel(problem.conv, device, name))


_OPERATOR = register(_Dense(__name__, Param, ()))
op, plan = _OPERATOR.entry_points()
