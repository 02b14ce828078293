"""Apply local response normalisation across channels.

>>> import numpy as np
>>> op(np.float32([[3, 0, 4]]), Param(5, alpha=5, beta=0.5, bias=75))
array([[0.3, 0. , 0.4]], dtype=float32)
>>> plan((1, 8, 5, 5), "float32", Param(3, alpha=0.5)).out_shape
(1, 8, 5, 5)
"""

import math

from opkernels._core import layouts
from opkernels._core.integers import whole
from opkernels._core.param import BaseParam, real
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import normalise
from opkernels._kernels.normalise.problem import Problem
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param describes x / (bias + alpha / size · Σ x²) ^ beta, as in Caffe and ONNX.

    size: the number of channels in the sum. If it is even, the extra channel comes after x.
    axis: the channel axis, which is -1 for NHWC.

    >>> Param(3, alpha=0.5)
    Param(size=3, alpha=0.5, beta=0.75, bias=1.0, axis=1)
    """

    size: int
    alpha: float
    beta: float
    bias: float
    axis: int

    def __init__(
        self,
        size: int = 5,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        bias: float = 1,
        axis: int = 1,
    ) -> None:
        numbers = {"alpha": alpha, "beta": beta, "bias": bias}
        for name, value in numbers.items():
            if not (least := 0 if name == "alpha" else 1e-37) <= real(name, value) < 1e38:
                raise ValueError(f"{name} must be finite and at least {least}, not {value!r}")
        self._freeze(
            size=whole("size", size, 1),
            **{name: float(value) for name, value in numbers.items()},
            axis=whole("axis", axis, -math.inf),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.axis % rank > 0

    def _problem(self, src: TensorSpec) -> Problem:
        return Problem.along(
            "lrn", src.shape, src.dtype, self.axis,
            before=(self.size - 1) // 2, after=self.size // 2,
            bias=self.bias, gain=self.alpha / self.size, power=-self.beta,
        )  # fmt: skip


_OPERATOR = register(Operator(__name__, Param, normalise.KERNELS, layout=layouts.along_axis))
op, plan = _OPERATOR.entry_points()
