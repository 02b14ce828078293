"""Run a 1-D convolution. It shares its `Param`, its kernels and its tuner with `conv2d`.

>>> import numpy as np
>>> op(np.float32([[[1, 2, 3]]]), Param(np.ones((1, 1, 3)), padding=1, padding_mode="reflect"))
array([[[5., 6., 7.]]], dtype=float32)
>>> plan((1, 100, 4), "float32", Param(np.ones((8, 4, 5)), stride=2, layout="NWC")).out_shape
(1, 48, 8)
"""

from opkernels._kernels.conv.operator import entry_points
from opkernels.conv2d import Param, Quant, choice, tune, use_tuning

__all__ = ["Param", "Quant", "op", "plan", "tune", "use_tuning"]

op, plan = entry_points(choice.OPERATOR, 1)
