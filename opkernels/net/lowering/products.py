"""These rules lower ONNX's matrix products."""

import math

import numpy as np

from opkernels import conv2d, elementwise, transpose
from opkernels._core import dtypes
from opkernels._core.errors import ModelError
from opkernels._core.param import BorrowedWeights
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor


@rule("Gemm", "MatMul")
def _dense(context: LoweringContext) -> Tensor:
    """Lower a matrix product to a 1×1 convolution, so that later ops can fuse into its epilogue."""
    x, matrix = context.x, _weight(context)
    if matrix.ndim != 2:
        raise ModelError(f"its second input must be a matrix, not of shape {matrix.shape}")
    weight = matrix if context.attribute("transB") else matrix.T
    if context.attribute("transA") and len(x.shape) > 1:
        x = context.apply(transpose.Param([*range(len(x.shape) - 2), -1, -2]), x)
    *rows, depth = x.shape
    if depth != weight.shape[1]:
        raise ValueError(f"its weights are for {weight.shape[1]} inputs, not {depth}")
    param = conv2d.Param(
        BorrowedWeights(weight[..., None, None]), layout="NHWC", precision=context.precision
    )
    y = context.apply(param, context.reshape(x, (math.prod(rows), 1, 1, depth)))
    y = context.reshape(y, (*rows, len(weight)))
    if (alpha := context.attribute("alpha", 1)) != 1:
        y = context.apply(elementwise.Param(("multiply", alpha)), y)
    if (bias := context.value(2)) is not None and context.attribute("beta", 1):
        if np.broadcast_shapes(bias.shape, y.shape) != y.shape:
            raise ValueError(f"its bias has shape {bias.shape}")
        y = context.apply(
            elementwise.Param("add"), y, y.constant_like(bias * context.attribute("beta", 1))
        )
    return y


def _weight(context: LoweringContext) -> np.ndarray:
    if not dtypes.of((weight := context.value(1)).dtype).is_float:
        raise ModelError(f"its weights must be floats, not {weight.dtype}")
    return weight
