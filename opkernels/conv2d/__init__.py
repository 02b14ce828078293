"""Run a 2-D convolution with the algorithm and tile that the tuner or the cost model chooses.

>>> import numpy as np
>>> param = Param(np.ones((8, 3, 3, 3)), padding="same", activation="relu")
>>> op(np.ones((1, 3, 32, 32), np.float32), param).shape
(1, 8, 32, 32)
"""

from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.quant import Quant
from opkernels.conv2d.choice import op, plan, use_tuning
from opkernels.conv2d.tuner import tune

__all__ = ["Param", "Quant", "op", "plan", "tune", "use_tuning"]
