"""Run a 3-D convolution. It shares its `Param`, its kernels and its tuner with `conv2d`.

>>> import numpy as np
>>> param = Param(np.ones((8, 1, 3, 3, 3)), padding="same", activation="relu")
>>> float(op(np.ones((1, 1, 4, 5, 6), np.float32), param).max())
27.0
>>> plan((2, 1, 4, 5, 6), "float32", param).out_shape
(2, 8, 4, 5, 6)
"""

from opkernels._kernels.conv.operator import entry_points
from opkernels.conv2d import Param, Quant, choice, tune, use_tuning

__all__ = ["Param", "Quant", "op", "plan", "tune", "use_tuning"]

op, plan = entry_points(choice.OPERATOR, 3)
