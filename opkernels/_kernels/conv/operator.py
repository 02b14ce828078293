"""This module makes `op` and `plan` for the convolution packages, which differ only in kernels."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opkernels._core.dtypes import ALL_FLOATS, INT8, UINT8
from opkernels._core.entries import entry
from opkernels._core.kernel import Kernel
from opkernels._core.tensor import Array
from opkernels._kernels.conv import reference
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.signed import ConvOperator
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.plan import Plan

INPUTS = [Input(dtypes=(*ALL_FLOATS, UINT8, INT8)), Input("residual", keyword=True)]


def algorithm(module: str, kernels: Iterable[Kernel]) -> Operator:
    """Return a convolution operator that is restricted to these kernels and the reference."""
    return ConvOperator(module, Param, (*kernels, *reference.KERNELS), inputs=INPUTS)


def entry_points(
    operator: Operator, rank: int | None = None
) -> tuple[Callable[..., Array], Callable[..., Plan]]:
    """Return `op` and `plan`. With a `rank`, they are those of conv1d, conv2d or conv3d."""

    def check_rank(param: Param) -> None:
        if rank and isinstance(param, Param) and (own := len(param.stride)) != rank:
            raise ValueError(
                f"conv{rank}d takes weights with {rank + 2} axes, and those of shape"
                f" {param.weight.shape} are for conv{own}d"
            )

    @entry
    def op(
        src: Array,
        param: Param,
        device: str | None = None,
        *,
        out: Array = None,
        residual: Array = None,
    ) -> Array:
        """Convolve `src` on `device`, or on the device that holds `src` if `device` is None.

        The result is the same kind of array as `src`, lives where it does, and has its dtype and
        layout. It goes into `out` if that is given. `residual`, of the result's shape and dtype,
        is added before the activation.

        >>> import numpy as np
        >>> op(np.ones((1, 1, 3, 3), np.float32), Param(np.ones((1, 1, 2, 2))))[0, 0]
        array([[4., 4.],
               [4., 4.]], dtype=float32)
        """
        check_rank(param)
        found = operator.plan_for(src, param, device)
        if not param.quant or param.quant.residual:
            return found._run(src, out, residual)
        if residual is not None:
            raise TypeError("residual must be None, unless quant has its (scale, zero) as residual")
        return found._run(src, out)

    @entry
    def plan(
        shape: Sequence[int],
        dtype: Any,
        param: Param,
        device: str | None = None,
        *,
        kernel: str | None = None,
    ) -> Plan:
        """Compile a kernel and pack the weights in advance, for sources of this shape and dtype.

        A `device` of None means "cpu". `kernel` names a kernel to use instead of the usual choice.

        >>> import numpy as np
        >>> plan((1, 3, 8, 8), "float32", Param(np.ones((4, 3, 3, 3)))).out_shape
        (1, 4, 6, 6)
        """
        check_rank(param)
        return operator.plan(shape, dtype, param, device, kernel)

    operator.publish(op, plan)
    for function in (op, plan) if rank in (1, 3) else ():  # They take their module's example.
        function.__module__ = module = f"opkernels.conv{rank}d"
        example = (sys.modules[module].__doc__ or "").rpartition("\n\n")[2]
        function.__doc__ = (inspect.getdoc(function) or "").partition(">>>")[0] + example
    return op, plan
