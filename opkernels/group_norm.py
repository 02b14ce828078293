"""Apply group or instance normalisation to channels-last feature maps.

>>> import numpy as np
>>> op(np.float32([[[1, 30], [3, 10]]]), Param(2, epsilon=0, activation="relu"))
array([[[0., 1.],
        [1., 0.]]], dtype=float32)
>>> plan((1, 8, 8, 64), "float32", Param(32)).out_shape
(1, 8, 8, 64)
"""

from typing import Any

import numpy as np

from opkernels._core import activations
from opkernels._core.activations import Activation
from opkernels._core.integers import whole
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import norm
from opkernels._kernels.norm import problem
from opkernels._kernels.strided import checked_cast
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param describes (x − mean) / √(variance + epsilon) · scale + bias.

    `src` has the batch first and the channels last, with any number of axes between.

    groups: each group of channels has its own mean and variance in each image. With a group for
        each channel, this is instance normalisation.
    scale, bias: a number, or one for each channel.
    activation, slope: as in `conv2d`.
    dtype: the result's dtype, by default that of `src`.

    >>> Param(32, activation="silu").groups
    32
    """

    groups: int
    scale: np.ndarray
    bias: np.ndarray
    epsilon: float
    activation: Activation
    slope: np.ndarray
    dtype: str | None

    def __init__(
        self,
        groups: int,
        scale: Any = 1,
        bias: Any = 0,
        *,
        epsilon: float = 1e-5,
        activation: Activation = None,
        slope: Any = 0.01,
        dtype: Any = None,
    ) -> None:
        self._freeze(
            groups=whole("groups", groups, 1),
            scale=problem.checked_numbers("scale", scale),
            bias=problem.checked_numbers("bias", bias),
            epsilon=problem.checked_epsilon(epsilon),
            activation=activations.checked(activation),
            slope=problem.checked_numbers("slope", slope),
            dtype=checked_cast(dtype),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, src: TensorSpec) -> problem.GroupProblem:
        if len(src.shape) < 2:
            raise ValueError(f"src must have a batch and channels, not shape {src.shape}")
        if (channels := src.shape[-1]) % self.groups:
            raise ValueError(f"the {self.groups} groups must divide the {channels} channels")
        vectors = problem.per_column(
            (channels,), scale=self.scale, bias=self.bias, slope=self.slope
        )
        return problem.GroupProblem(
            src, problem.result_dtype(src, self.dtype), self.epsilon, (channels,), vectors,
            self.groups, self.activation,
        )  # fmt: skip


_OPERATOR = register(Operator(__name__, Param, norm.GROUP_KERNELS))
op, plan = _OPERATOR.entry_points()
