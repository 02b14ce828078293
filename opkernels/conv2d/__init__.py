"""2-D convolution, by whichever kernel is expected to be fastest.

>>> import numpy as np
>>> param = Param(np.ones((8, 3, 3, 3)), padding="same", activation="relu")
>>> op(np.ones((1, 3, 32, 32), np.float32), param).shape
(1, 8, 32, 32)
"""

from opkernels import conv_gemm
from opkernels.conv import reference
from opkernels.conv.operator import entry_points
from opkernels.conv.param import Param

__all__ = ["Param", "op", "plan"]

op, plan = entry_points(__name__, (*conv_gemm._KERNELS, *reference.KERNELS))
